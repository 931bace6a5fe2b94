"""TensorFloat-32, in which CUDA may round the inputs of fp32 products to float16's ten bits."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch


def uses_tf32(device: torch.device, option: bool | None) -> bool:
    """Without the `option`, torch's own setting decides."""
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32" if option is None else option
    return allowed and device.type == "cuda"


@contextmanager
def tf32_products(allowed: bool) -> Iterator[None]:
    """Allows or forbids TensorFloat-32 in matrix products.

    torch has an older and a newer switch, and the older getters raise if they disagree. The older setter sets both.
    """
    level = "highest"
    with suppress(RuntimeError):
        level = "high" if torch.backends.cuda.matmul.allow_tf32 else level
        level = torch.get_float32_matmul_precision()
    with _restoring(torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined]
        try:
            torch.set_float32_matmul_precision("high" if allowed else "highest")
            yield
        finally:
            torch.set_float32_matmul_precision(level)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Forbids it in convolutions too, where torch allows it by default."""
    convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with tf32_products(False), _restoring(convolutions):
        convolutions.fp32_precision = "ieee"
        yield


@contextmanager
def _restoring(*switches: Any) -> Iterator[None]:
    before = [switch.fp32_precision for switch in switches]
    try:
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = "none"  # which follows torch's global switch
            if switch.fp32_precision != value:
                switch.fp32_precision = value
