"""Every scored completion so far, in a few flat arrays that are never written to, so a checkpoint takes them as is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from trunkline.types import Floats, Ints, Sample


@dataclass(frozen=True, eq=False)
class Pool:
    scores: Floats  # [completions]
    prompts: Ints  # [completions] a hash of the ids before each
    contents: Ints  # [completions] a hash of all its ids
    spans: Ints  # [completions, 3] in `ids`: where its source starts and ends, and its end
    ids: NDArray[np.int32]  # [tokens]
    weights: Floats  # [tokens]

    @classmethod
    def empty(cls) -> "Pool":
        none = np.zeros(0, np.int64)
        return cls(np.zeros(0), none, none, none.reshape(0, 3), none.astype(np.int32), none.astype(np.float32))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int) -> Sample:
        start, middle, end = self.spans[index]
        source = self.ids[start:middle].astype(np.int64) if middle > start else None
        return Sample(self.ids[middle:end].astype(np.int64), self.weights[middle:end], source_ids=source)

    def including(self, samples: Sequence[Sample], scores: Floats) -> "Pool":
        """A larger pool. A completion with no score stays out."""
        scored = ~np.isnan(scores)
        samples = [sample for sample, keep in zip(samples, scored, strict=True) if keep]
        if not samples:
            return self
        pairs = [(s.ids[:0] if s.source_ids is None else s.source_ids, s) for s in samples]
        ends = len(self.ids) + np.cumsum([sample.size for sample in samples])
        spans = [(end - sample.size, end - len(sample.ids), end) for sample, end in zip(samples, ends, strict=True)]
        return Pool(
            np.append(self.scores, scores[scored]),
            np.append(self.prompts, [_hash(source, s.ids[: s.targets[0]]) for source, s in pairs]),
            np.append(self.contents, [_hash(source, s.ids, s.targets) for source, s in pairs]),
            np.vstack([self.spans, spans]),
            np.concatenate([self.ids, *(ids for source, s in pairs for ids in (source, s.ids))], dtype=np.int32),
            np.concatenate([self.weights, *(np.pad(s.weights, (len(source), 0)) for source, s in pairs)]),
        )


def _hash(*parts: Ints) -> int:
    ids = np.concatenate([[len(part) for part in parts], *parts]).astype("<i8")
    return xxhash.xxh3_64_intdigest(ids.tobytes()) >> 1  # to fit a signed integer
