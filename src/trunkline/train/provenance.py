"""What a run was given beside its options and its training rows, so that a resume can say what has changed."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from trunkline.data.corpus import Corpus


@dataclass(frozen=True)
class Provenance:
    items: int = 0  # to train on. The same rows give fewer if an option drops some
    columns: str = ""  # a checksum of the training rows' columns that only rewards read
    held_out: dict[str, str] = field(default_factory=dict)  # a checksum for each metric prefix
    rewards: dict[str, str] = field(default_factory=dict)  # of each one's source code, by name
    tools: dict[str, str] = field(default_factory=dict)  # the same, of the tools and environments
    reference: dict[str, Any] = field(default_factory=dict)  # the config of a ref_model

    @classmethod
    def of(
        cls, train: Corpus[Any] | None, held_out: Mapping[str, Corpus[Any]], rewards: Mapping[str, Any] | None = None
    ) -> "Provenance":
        def unseen(corpus: Corpus[Any]) -> str:
            return corpus.survey.other_columns if rewards else ""

        return cls(
            len(train.items) if train else 0,
            unseen(train) if train else "",
            {prefix: corpus.survey.fingerprint + unseen(corpus) for prefix, corpus in held_out.items()},
            {name: _source_checksum(function) for name, function in (rewards or {}).items()},
        )

    def with_tools(self, tools: Iterable[Any]) -> "Provenance":
        names = ((getattr(tool, "__name__", type(tool).__name__), tool) for tool in tools)
        return replace(self, tools={name: _source_checksum(tool) for name, tool in names})


def _source_checksum(function: Any) -> str:
    """Empty for built-in rewards, whose options are compared, and where Python keeps no source."""
    function = getattr(function, "func", function)
    code = function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
    if str(getattr(code, "__module__", "")).startswith("trunkline."):
        return ""
    try:
        return xxhash.xxh3_64_hexdigest(inspect.getsource(code).encode())
    except (OSError, TypeError):
        return ""
