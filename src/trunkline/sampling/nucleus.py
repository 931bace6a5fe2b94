"""Top-p (Holtzman et al., 2020) without sorting the vocabulary."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
