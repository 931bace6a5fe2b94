"""Samples to micro-batches: a prefix tree, or a padded rectangle for a model that cannot take one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from trunkline.tree.layout import WHOLE, Share, Tree, build_tree, split_padded, split_tree
from trunkline.types import Ints, Sample


@dataclass(frozen=True, eq=False)
class Batch:
    """What both layouts share. Targets are listed sample by sample, each in order of position."""

    sample_ids: list[int]  # [S] which of the update's samples are here
    hidden_index: Ints  # [N] the flat position whose hidden state predicts each target; several can share one
    target: Ints  # [N] token id
    token_to_sample: Ints  # [N] index into `sample_ids`
    last: Ints  # [S] the flat position of the last token fed, for a head that reads a whole sequence
    size: int  # tokens computed, padding included


@dataclass(frozen=True, eq=False)
class TreeBatch(Batch):
    tree: Tree


@dataclass(frozen=True, eq=False)
class Rectangle:
    ids: Ints  # [S, L]
    mask: Ints  # [S, L] 1 on real tokens

    @classmethod
    def of(cls, sequences: Sequence[Ints], pad_left: bool = False) -> "Rectangle":
        ids = np.zeros((len(sequences), max(map(len, sequences))), dtype=np.int64)
        mask = np.zeros_like(ids)
        for row, sequence in enumerate(sequences):
            span = slice(-len(sequence), None) if pad_left else slice(len(sequence))
            ids[row, span], mask[row, span] = sequence, 1
        return cls(ids, mask)


@dataclass(frozen=True, eq=False)
class PaddedBatch(Batch):
    """Padded on the right, where no causal model can see it, whatever it does with masks."""

    tokens: Rectangle
    encoder: Rectangle | None


def fed_ids(sample: Sample, whole: bool) -> Ints:
    """The last target and what follows it predict nothing, and are fed only if `whole` asks for them."""
    return sample.ids if whole else sample.ids[: sample.targets.max(initial=1)]


def pack(
    samples: Sequence[Sample],
    budget: int,
    *,
    tree: bool,
    together: int | Sequence[int] = 1,
    whole: bool = False,
    share: Share = WHOLE,
) -> list[Batch]:
    """Micro-batches of at most `budget` tokens. `together` gives the lengths of runs that must stay in one."""
    fed = [fed_ids(sample, whole) for sample in samples]
    sizes = [together] * (len(samples) // together) if isinstance(together, int) else together
    units = [range(start, end) for start, end in pairwise(accumulate(sizes, initial=0))]
    if tree:
        parts = split_tree([[fed[row] for row in unit] for unit in units], budget, share)
    else:
        lengths = [len(ids) + len(_source(sample)) for ids, sample in zip(fed, samples, strict=True)]
        longest = [max(lengths[row] for row in unit) for unit in units]
        parts = split_padded(longest, max(sizes, default=1), budget, share)
    batches = [_lay_out(samples, fed, [row for unit in part for row in units[unit]], tree) for part in parts]
    # Largest first, so that each one's tensors fit the holes that the one before left in memory.
    return sorted(batches, key=lambda batch: -batch.size)


def _lay_out(samples: Sequence[Sample], fed: Sequence[Ints], rows: list[int], as_tree: bool) -> Batch:
    chosen, sequences = [samples[row] for row in rows], [fed[row] for row in rows]
    if as_tree:
        tree = build_tree(sequences)
        return TreeBatch(rows, *_reads(chosen, tree.paths), len(tree), tree)
    tokens = Rectangle.of(sequences)
    encoder = None if chosen[0].source_ids is None else Rectangle.of([_source(sample) for sample in chosen])
    paths = [row * tokens.ids.shape[1] + np.arange(len(ids)) for row, ids in enumerate(sequences)]
    size = tokens.ids.size + (encoder.ids.size if encoder else 0)
    return PaddedBatch(rows, *_reads(chosen, paths), size, tokens, encoder)


def _reads(samples: Sequence[Sample], paths: Sequence[Ints]) -> tuple[Ints, Ints, Ints, Ints]:
    """A batch's `source`, `target`, `token_to_sample` and `last`, from the flat positions of each sample's tokens."""
    return (
        np.concatenate([path[sample.targets - 1] for sample, path in zip(samples, paths, strict=True)]),
        np.array([token for sample in samples for token in sample.target_ids], dtype=np.int64),
        np.repeat(np.arange(len(samples)), [len(sample.targets) for sample in samples]),
        np.array([path[-1] for path in paths]),
    )


def _source(sample: Sample) -> Ints:
    return sample.ids[:0] if sample.source_ids is None else sample.source_ids
