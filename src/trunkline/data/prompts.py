"""One row to a prompt for the online methods."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trunkline.data.render import Chat, Renderer
from trunkline.data.rows import Row
from trunkline.data.supervised import check_vocabulary
from trunkline.data.tally import Encoded
from trunkline.errors import TrunklineError

RENDERED = ("prompt", "tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Prompt:
    content: str | Chat
    ids: tuple[int, ...]
    columns: dict[str, Any]  # the rest of the row, for the rewards
    where: str


@dataclass(frozen=True)
class PromptEncoder:
    renderer: Renderer
    new_tokens: int
    context: int | None
    vocabulary: int | None = None
    columns: Sequence[str] | None = None  # every prompt gets these; None gives each those of its row

    def __post_init__(self) -> None:
        if self.context is not None and self.new_tokens >= self.context:
            raise TrunklineError(
                f"max_completion_length={self.new_tokens} leaves no room for a prompt in the model's context of "
                f"{self.context} tokens. Lower it."
            )

    def __call__(self, row: Row) -> Encoded[Prompt]:
        values = row.values
        ids = self.renderer.prompt(values["prompt"], values.get("tools"), values.get("chat_template_kwargs"))
        if self.context and len(ids) + (self.new_tokens if self.renderer.decoder_start is None else 0) > self.context:
            raise TrunklineError(
                f"a prompt of {len(ids)} tokens with max_completion_length={self.new_tokens} is beyond the model's "
                f"context of {self.context} tokens. Lower max_completion_length"
            )
        check_vocabulary(max(ids), self.vocabulary)
        columns = {name: values.get(name) for name in (values if self.columns is None else self.columns)}
        columns.pop("prompt", None)
        return Encoded([Prompt(values["prompt"], tuple(ids), columns, row.where)], len(ids))
