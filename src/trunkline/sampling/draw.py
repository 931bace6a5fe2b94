"""Draws tokens from logits, by random numbers that each sequence brings with it."""

import math
from collections import abc
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trunkline.errors import TrunklineError
from trunkline.model.head import Distribution
from trunkline.model.precision import FP16_ADVICE
from trunkline.sampling.sampler import Decode, Sequence
from trunkline.tree.transfer import indices_to_device, to_device
from trunkline.types import Ints, SamplingSpec

WIDTHS = 64, 1024  # of the largest probabilities, among which the host looks for the end of the nucleus
BITS = 30  # of an fp32 number from 0 to 1. Such numbers are ordered as their bits are.


def nucleus(probs: Tensor, share: float, top: Tensor | None, floor: Tensor | None, *, blind: bool) -> Tensor:
    """Zeroes all of [rows, vocabulary] `probs` but the fewest that hold `share` of each row's mass.

    It also zeroes those below a [rows, 1] `floor`, which spares min-p a pass of its own.
    `top` is each row's largest, in order, where the rest are 0 or equal to the last of them. If `blind`, the host
    reads no value. Of equal probabilities at the edge, as many stay as are needed: those of the highest ids.
    """
    wanted = share * probs.sum(-1, keepdim=True)
    if top is None and not blind:
        top = _largest(probs, wanted)
    least, above = _edge_by_bits(probs, wanted) if top is None else _edge_among(top, wanted)
    lowest = least if floor is None else torch.maximum(least, floor)
    if top is not None and not blind and bool((top[:, -1:] < least).all() & ((top == least).sum(-1) == 1).all()):
        return probs * (probs >= lowest)  # nothing ties
    # Half-precision logits take few values, so ties are common.
    tied = probs == least
    place = tied.cumsum(-1, dtype=torch.int32)
    needed = ((wanted - above) / least).ceil().clamp(min=1)
    surplus = tied & (place <= (place[:, -1:] - needed).float())
    return probs.masked_fill(surplus | (probs < lowest), 0)


def _largest(probs: Tensor, wanted: Tensor) -> Tensor | None:
    """Returns enough of each row's largest, in order, to sum to [rows, 1] `wanted`, if a few are enough."""
    for width in WIDTHS:
        top = probs.topk(min(width, probs.shape[1])).values
        if width >= probs.shape[1] or (top.sum(-1, keepdim=True) >= wanted).all():
            return top
    return None


def _edge_among(top: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the least probability in the nucleus, and the mass of the larger ones, as [rows, 1] each."""
    last = (top.cumsum(-1) < wanted).sum(-1, keepdim=True).clamp(max=top.shape[1] - 1)
    least = top.gather(1, last)
    return least, (top * (top > least)).sum(-1, keepdim=True)


def _edge_by_bits(probs: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Returns what `_edge_among` does, by radix selection: a histogram of mass picks each digit of the least one.

    The sums are in fp64 where the device has it, so the order in which a GPU adds them up does not show.
    """
    width = 15 if probs.shape[1] > 1 << 15 else 10  # of a digit; a small vocabulary is not worth a large histogram
    bits, mass = probs.float().view(torch.int32), probs.float() if probs.device.type == "mps" else probs.double()
    least, above = bits.new_zeros(len(probs), 1), mass.new_zeros(len(probs), 1)
    for shift in range(BITS - width, -1, -width):
        digits = ((bits >> shift) & ((1 << width) - 1)).long()
        histogram = mass.new_zeros(len(probs), 1 << width).scatter_add_(1, digits, mass)
        from_top = above + F.pad(histogram.flip(-1).cumsum(-1), (1, 0))  # the mass before each digit, from the highest
        passed = (from_top[:, 1:-1].to(wanted.dtype) < wanted).sum(-1, keepdim=True)
        above, digit = from_top.gather(1, passed), (1 << width) - 1 - passed
        least = least | (digit.int() << shift)
        if shift:
            mass = mass * (digits == digit)
    return least.view(torch.float32), above


BLOCK = 256


def draw(logits: Tensor, branches: abc.Sequence[abc.Sequence[Sequence]], spec: SamplingSpec, decode: Decode) -> None:
    """Appends a token to every sequence. Those of one branch share their history, and so their row of `logits`."""
    rows = [row for branch in branches for row in branch]
    # Each row's branch and its two random numbers travel together.
    given = np.zeros((len(rows), 3), dtype=np.float32 if logits.device.type == "mps" else np.float64)
    given[:, 0] = np.repeat(np.arange(len(branches)), [len(branch) for branch in branches])
    if spec.temperature:
        given[:, 1:] = [row.random.random(2) for row in rows]
    sent = to_device(given, logits.device)
    histories, branch_of, points = [branch[0] for branch in branches], sent[:, 0].long(), sent[:, 1:]
    _, drawn = choose(logits, lambda x: _steer(x, histories, spec), branch_of, points, spec, blind=logits.is_cuda)
    results = drawn.tolist()
    check_numbers(sum(logprob + entropy for _, logprob, entropy in results))
    for row, (token, logprob, entropy) in zip(rows, results, strict=True):
        row.append(int(token), logprob, entropy, spec, decode)


def choose(
    logits: Tensor,  # [branches, vocabulary]
    steer: Callable[[Tensor], Tensor],  # applies the penalty and the bans, or returns its argument
    branch_of: Tensor,  # [rows]
    points: Tensor,  # [rows, 2], uniform
    spec: SamplingSpec,
    *,
    blind: bool,
) -> tuple[Tensor, Tensor]:
    """Returns [rows] tokens, and [rows, 3] of token, log-prob and entropy. If `blind`, the host reads no value."""
    scaled = logits if spec.temperature in (0, 1) else logits / spec.temperature
    found, steered = Distribution.of(scaled), steer(scaled)
    if spec.temperature == 0:
        tokens = steered.argmax(-1)[branch_of]
    else:
        mass = filtered(found.probs if steered is scaled else steered.softmax(-1), spec, blind=blind)
        tokens = pick(mass, branch_of, points)
    # fp32 holds every whole number up to 16 million, so the tokens can travel with the rest.
    return tokens, torch.stack([tokens.float(), found.logprobs(branch_of, tokens), found.entropy[branch_of]], dim=1)


def check_numbers(total: float) -> None:
    if math.isnan(total):
        raise TrunklineError(
            "The model gives NaN logits, so nothing can be sampled. If training led here, resume from an earlier "
            f"checkpoint with a lower learning_rate. {FP16_ADVICE}"
        )


def _steer(logits: Tensor, histories: abc.Sequence[Sequence], spec: SamplingSpec) -> Tensor:
    """The repetition penalty (Keskar et al., 2019) and the bans. Returns `logits` itself if none applies."""
    early = [index for index, row in enumerate(histories) if row.turn_length < spec.min_new_tokens]
    if spec.repetition_penalty == 1 and not spec.suppress_ids and not early:
        return logits
    width = logits.shape[1]
    stops, bans = (np.array(ids, dtype=np.int64) for ids in (spec.stop_ids, spec.suppress_ids))
    repeated = seen_cells(histories, width) if spec.repetition_penalty != 1 else np.empty(0, dtype=np.int64)
    too_soon = np.array(early, dtype=np.int64)[:, None] * width + stops[stops < width]
    seen, premature, banned = indices_to_device([repeated, too_soon.ravel(), bans], logits.device)
    flat = logits.flatten().clone()
    if len(seen):
        flat[seen] = penalised(flat[seen], spec.repetition_penalty)
    if len(premature):
        flat.index_fill_(0, premature, -torch.inf)
    return flat.view_as(logits).index_fill_(1, banned, -torch.inf) if len(banned) else flat.view_as(logits)


def seen_cells(rows: abc.Sequence[Sequence], width: int) -> Ints:
    """Returns the flat places, in [rows, `width`], of the ids that each row has had so far."""
    histories = (np.array([*row.prompt, *row.tokens]) for row in rows)
    return np.concatenate([index * width + ids[ids < width] for index, ids in enumerate(histories)])


def penalised(logits: Tensor, penalty: float) -> Tensor:
    return torch.where(logits < 0, logits * penalty, logits / penalty)


def filtered(probs: Tensor, spec: SamplingSpec, *, blind: bool = False) -> Tensor:
    """Applies top-k to [rows, vocabulary] `probs`, then top-p within what is left, then min-p."""
    top = None
    if 0 < spec.top_k < probs.shape[1]:
        top, ids = probs.topk(spec.top_k + 1)
        if not blind and (top[:, -1] < top[:, -2]).all():  # no other token ties with the k-th, so the k are enough
            ids = ids[:, :-1].sort().values
            return torch.zeros_like(probs).scatter_(1, ids, filtered(probs.gather(1, ids), spec))
        top = top[:, :-1]
        probs = probs * (probs >= top[:, -1:])
    floor = probs.amax(-1, keepdim=True) * spec.min_p if spec.min_p else None
    if spec.top_p < 1:
        return nucleus(probs, spec.top_p, top, floor, blind=blind)
    return probs if floor is None else probs * (probs >= floor)


def pick(mass: Tensor, branch_of: Tensor, points: Tensor) -> Tensor:
    """[rows] tokens from [branches, vocabulary] `mass`, each row's [rows] branch, and [rows, 2] uniform `points`.

    It draws a block, then a token in it. One inverse CDF over the vocabulary would flip on rounding noise.
    """
    dtype = points.dtype
    if mass.shape[1] % BLOCK:
        mass = F.pad(mass, (0, -mass.shape[1] % BLOCK))
    blocks = mass.reshape(len(mass), -1, BLOCK)
    block = _invert(blocks.sum(-1)[branch_of].to(dtype), points[:, :1])
    return block * BLOCK + _invert(blocks[branch_of, block].to(dtype), points[:, 1:])


def _invert(mass: Tensor, point: Tensor) -> Tensor:
    total = mass.cumsum(-1)
    # The second test keeps a point that rounded up to 1 off a tail of zero mass.
    return ((total <= point * total[:, -1:]) & (total < total[:, -1:])).sum(-1)
