"""Text to ids, for texts that share their beginnings and for text that must follow given ids."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from trunkline.data.chat.tokens import Ids, encode
from trunkline.types import shared_prefix

_GUARDS = ("\n", "0", "|", "a")  # one of these is likely to end a token whatever follows it
_NEIGHBOURS = ("a", " a ", "\n", ".\n\n")
_NEAR = 16  # tokens beside a difference that may change how it is decoded


def cuts(tokenizer: Any, candidates: Iterable[int]) -> re.Pattern[str] | None:
    """Matches the added tokens before which text can be cut with no effect on its ids."""
    added = tokenizer.added_tokens_decoder
    safe = []
    for token in (added[at] for at in candidates if at in added):
        text = token.content
        if token.lstrip or token.single_word or sum(text in other.content for other in added.values()) > 1:
            continue
        halves = [(side, text + side) for side in _NEIGHBOURS]
        if all(_joins(encode(tokenizer, a), encode(tokenizer, b), encode(tokenizer, a + b)) for a, b in halves):
            safe.append(re.escape(text))
    return re.compile("|".join(safe)) if safe else None


def _joins(first: Ids, second: Ids, whole: Ids) -> bool:
    return np.array_equal(np.concatenate([first, second]), whole)


class Encoder:
    """Serves one row. It remembers the pieces between cuts, so a dialogue's history is tokenised once."""

    def __init__(self, tokenizer: Any, cuts: re.Pattern[str] | None = None) -> None:
        self._tokenizer, self._cuts = tokenizer, cuts
        # With no cuts, each piece is a whole prompt, and only the latest come again.
        self._encode = lru_cache(maxsize=None if cuts else 4)(partial(encode, tokenizer))

    def __call__(self, text: str) -> Ids:
        return np.concatenate([np.zeros(0, np.int32), *(self._encode(piece) for piece in self._pieces(text) if piece)])

    def after(self, context: str, text: str) -> Ids:
        """The ids that spell `text` when they follow those of `context`, which stay as they are."""
        context = self._pieces(context)[-1]
        before, joined = self(context), self(context + text)
        if np.array_equal(joined[: len(before)], before):
            return joined[len(before) :]
        # A token straddles the seam. Alone, `text` may gain a leading space, which it does not behind a guard.
        for guard in ("", *_GUARDS):
            lead, ids = self(guard), self(guard + text)
            rest = ids[len(lead) :]
            if np.array_equal(ids[: len(lead)], lead) and self._spell_alike(np.concatenate([before, rest]), joined):
                return rest
        return self(text)

    def _spell_alike(self, a: Ids, b: Ids) -> bool:
        """Decodes only where the two differ, since decoding a huge row takes as much memory as encoding it."""
        start = max(shared_prefix(a, b) - _NEAR, 0)
        end = max(shared_prefix(a[start:][::-1], b[start:][::-1]) - 2 * _NEAR, 0)
        first, second = (self._tokenizer.decode(ids[start : len(ids) - end].tolist()) for ids in (a, b))
        return bool(first == second)

    def _pieces(self, text: str) -> list[str]:
        starts = [match.start() for match in self._cuts.finditer(text)] if self._cuts else []
        return [text[start:end] for start, end in pairwise([0, *starts, len(text)])]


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
            encode(tokenizer, " Déjà  vu,\tＡ 12\n").tolist(),  # shows the options of a normaliser written in Python
        ]
    parts.append(getattr(tokenizer, "split_special_tokens", False))
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())
