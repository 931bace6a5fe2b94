"""How many tokens fit on the device."""

from typing import Any

import psutil
import torch

from trunkline.model.policy import Policy
from trunkline.model.tuned import kept_bytes
from trunkline.model.wrappers import base_of

# On a CPU a larger micro-batch is no faster, so it gets this much however large the machine is.
CPU_WORKING_BYTES = 2050 * 10**6
MIN_BUDGET, MAX_BUDGET = 256, 32768


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return int(psutil.virtual_memory().available)


def working_bytes(device: torch.device, reserved: int = 0) -> int:
    """Memory for activations or a KV cache, once `reserved` more is taken."""
    room = max(0, free_bytes(device) - reserved) // 2
    return min(room, CPU_WORKING_BYTES) if device.type == "cpu" else room


def plan_memory(policy: Policy, longest: int, checkpointing: bool | None, copies: float) -> tuple[int, bool]:
    """The token budget of a micro-batch, and whether to checkpoint so that the `longest` sample fits.

    `copies` counts the tensors still to come for each trained weight: gradient, moments, reference.
    """
    base, dtype = base_of(policy.model), policy.dtype
    device, layers = policy.device, len(policy.layer_configs)
    width = policy.embedding_shape[1]
    inner = max(_inner_width(one, width) for one in policy.layer_configs)
    layer = kept_bytes(policy.model, dtype, width, inner, tuned=policy.trains_tuned)
    reserved = int(copies * sum(4 * weight.numel() for weight in policy.parameters() if weight.requires_grad))
    if checkpointing is None:
        tight = longest * layers * layer > (free_bytes(device) - reserved) // 2
        checkpointing = tight and bool(base.supports_gradient_checkpointing)
    per_token = layers * width * 4 + 2 * layer if checkpointing else layers * layer
    budget = working_bytes(device, reserved) // per_token // 128 * 128
    return min(max(budget, MIN_BUDGET), MAX_BUDGET), checkpointing


def _inner_width(config: Any, width: int) -> int:
    """Of the MLPs that a token passes through in one layer."""
    inner = getattr(config, "intermediate_size", None)
    return (inner if isinstance(inner, int) else 4 * width) * (getattr(config, "num_experts_per_tok", None) or 1)
