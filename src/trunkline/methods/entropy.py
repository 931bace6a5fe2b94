"""Two uses of the policy's entropy: a bonus that keeps it up, and a mask that trains only uncertain tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trunkline.config.grpo import EntropyOptions
from trunkline.types import Floats


@dataclass(frozen=True)
class EntropyBonus:
    """With `use_adaptive_entropy`, Skywork-OR1's controller (He et al., 2025)."""

    coef: float
    last_entropy: float = math.inf

    def applied(self, options: EntropyOptions) -> float:
        return 0.0 if options.use_adaptive_entropy and self.last_entropy > options.entropy_target else self.coef

    def after(self, entropy: float, options: EntropyOptions) -> "EntropyBonus":
        if entropy <= options.entropy_target:
            return EntropyBonus(min(self.coef + options.entropy_coef_delta, options.entropy_coef_max), entropy)
        return EntropyBonus(max(self.coef - options.entropy_coef_delta, options.entropy_coef_min), entropy)


def most_uncertain(entropies: Sequence[Floats], share: float) -> list[Floats]:
    """1 on the `share` of all these tokens with the highest entropy (Wang et al., 2025), and 0 elsewhere."""
    threshold = np.quantile(np.concatenate(entropies), 1 - share) if entropies else 0.0
    return [(values >= threshold).astype(np.float32) for values in entropies]
