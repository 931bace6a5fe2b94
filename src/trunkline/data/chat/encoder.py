"""Text to ids, for texts that share their beginnings and for text that must follow given ids."""

import json
import re
from collections.abc import Iterable
from typing import Any

import xxhash

from trunkline.errors import TrunklineError

_GUARDS = ("\n", "0", "|", "a")  # one of these is likely to end a token whatever follows it
_NEIGHBOURS = ("a", " a ", "\n", ".\n\n")


def encode(tokenizer: Any, text: str) -> list[int]:
    try:
        return list(tokenizer(text, add_special_tokens=False, verbose=False, return_attention_mask=False)["input_ids"])
    except (TypeError, UnicodeError) as error:
        raise TrunklineError("the text is not valid Unicode: it holds half of a surrogate pair") from error


def cuts(tokenizer: Any, candidates: Iterable[int]) -> re.Pattern[str] | None:
    """Matches the places where text can be cut with no effect on its ids: before certain added tokens."""
    added = tokenizer.added_tokens_decoder
    safe = []
    for token in (added[at] for at in candidates if at in added):
        text = token.content
        if token.lstrip or token.single_word or sum(text in other.content for other in added.values()) > 1:
            continue
        halves = [(side, text + side) for side in _NEIGHBOURS]
        if all(encode(tokenizer, a + b) == encode(tokenizer, a) + encode(tokenizer, b) for a, b in halves):
            safe.append(re.escape(text))
    return re.compile(f"(?={'|'.join(safe)})") if safe else None


class Encoder:
    """Serves one row. It remembers the pieces between cuts, so a dialogue's history is tokenised once."""

    def __init__(self, tokenizer: Any, cuts: re.Pattern[str] | None = None) -> None:
        self._tokenizer, self._cuts = tokenizer, cuts
        self._known: dict[str, list[int]] = {"": []}

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in self._pieces(text):
            if piece not in self._known:
                self._known[piece] = encode(self._tokenizer, piece)
            ids += self._known[piece]
        return ids

    def after(self, context: str, text: str) -> list[int]:
        """The ids that spell `text` when they follow those of `context`, which stay as they are."""
        context = self._pieces(context)[-1]
        before, joined = self(context), self(context + text)
        if joined[: len(before)] == before:
            return joined[len(before) :]
        # A token straddles the seam. Alone, `text` may gain a leading space, which it does not behind a guard.
        wanted = self._tokenizer.decode(joined)
        for guard in ("", *_GUARDS):
            lead, ids = self(guard), self(guard + text)
            if ids[: len(lead)] == lead and self._tokenizer.decode(before + ids[len(lead) :]) == wanted:
                return ids[len(lead) :]
        return self(text)

    def _pieces(self, text: str) -> list[str]:
        return self._cuts.split(text) if self._cuts else [text]


def content_hash(tokenizer: Any) -> str:
    """Covers all that decides the ids of a text, apart from the special tokens put around it."""
    if hasattr(tokenizer, "backend_tokenizer"):
        state = json.loads(tokenizer.backend_tokenizer.to_str())
        parts = [state.get(name) for name in ("model", "normalizer", "pre_tokenizer", "added_tokens")]
    else:
        pieces = getattr(tokenizer, "sp_model", None)
        parts = [
            type(tokenizer).__name__,
            tokenizer.get_vocab(),
            {at: repr(token) for at, token in tokenizer.added_tokens_decoder.items()},
            list(getattr(tokenizer, "bpe_ranks", ())),
            xxhash.xxh3_128_hexdigest(pieces.serialized_model_proto()) if pieces else None,
            encode(tokenizer, " Déjà  vu,\tＡ 12\n"),  # shows the options of a normaliser written in Python
        ]
    parts.append(getattr(tokenizer, "split_special_tokens", False))
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
