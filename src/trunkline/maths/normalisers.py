"""How the token losses of an update become one number: a weight for each sample's tokens, and one denominator."""

import numpy as np

from trunkline.types import Floats, Ints


def normalise(kind: str, lengths: Ints, max_length: int) -> tuple[Floats, float]:
    """For samples with `lengths` trained tokens: the [samples] weights, and their part of the denominator."""
    if kind == "token":  # DAPO: every token counts the same
        return np.ones(len(lengths)), float(lengths.sum())
    if kind == "sequence":  # GRPO: every completion counts the same
        return 1 / np.maximum(lengths, 1), float(len(lengths))
    if kind == "sum":  # LUSPO: a completion counts by its length
        return np.ones(len(lengths)), float(len(lengths))
    return np.ones(len(lengths)), float(len(lengths) * max_length)  # Dr. GRPO: no dependence on what was sampled
