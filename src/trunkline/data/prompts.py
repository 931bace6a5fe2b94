"""Rows as prompts for the online methods, all checked before any weights load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from trunkline.data.render import Chat, Renderer
from trunkline.data.rows import Row
from trunkline.errors import TrunklineError


@dataclass(frozen=True)
class Prompt:
    content: str | Chat
    ids: tuple[int, ...]
    columns: dict[str, Any]  # the rest of the row, for the rewards
    where: str


class Prompts(Sequence[Prompt]):
    def __init__(self, rows: Sequence[Row], renderer: Renderer, new_tokens: int, context: int | None) -> None:
        self._rows, self._renderer = rows, renderer
        self.columns = list(dict.fromkeys(name for row in rows for name in row.values if name != "prompt"))
        digest, lengths = xxhash.xxh3_64(), []
        for index in range(len(rows)):
            ids = self[index].ids
            digest.update(np.array([len(ids), *ids]).tobytes())
            lengths.append(len(ids))
        self.fingerprint, self.longest = digest.hexdigest(), max(lengths)

        if context is not None and new_tokens >= context:
            raise TrunklineError(
                f"max_completion_length={new_tokens} leaves no room for a prompt in the model's context of {context} "
                "tokens (max_position_embeddings). Lower it."
            )
        room = None if context is None else context - (new_tokens if renderer.decoder_start is None else 0)
        if room is not None and self.longest > room:
            over = sum(length > room for length in lengths)
            raise TrunklineError(
                f"{rows[lengths.index(self.longest)].where}: a prompt of {self.longest} tokens with "
                f"max_completion_length={new_tokens} is beyond the model's context of {context} tokens "
                f"(max_position_embeddings). {over} of {len(rows)} rows are too long. Lower max_completion_length, "
                "or shorten them."
            )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        row = self._rows[index]
        try:
            content = _content(row.values)
            ids = self._renderer.prompt(content)
        except TrunklineError as error:
            raise TrunklineError(f"{row.where}: {error}.") from error
        return Prompt(content, tuple(ids), {name: row.values.get(name) for name in self.columns}, row.where)


def _content(values: dict[str, Any]) -> str | Chat:
    if "prompt" not in values:
        raise TrunklineError(f"there is no 'prompt' column, only {list(values)}")
    prompt = values["prompt"]
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt, list) or not prompt:
        raise TrunklineError(f"'prompt' must be text or a list of messages, and is {prompt!r:.60}")
    for message in prompt:
        if not isinstance(message, Mapping) or "role" not in message or not isinstance(message.get("content"), str):
            raise TrunklineError(f"each message needs a 'role' and a text 'content', and one is {message!r:.80}")
    return prompt
