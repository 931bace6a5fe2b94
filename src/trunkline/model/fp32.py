"""Keeps computations in fp32 where TensorFloat-32, half-precision weights or autocast would round them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trunkline.model.architecture import base_of, unwrapped
from trunkline.model.precision import MixedPrecision, is_half, layers_in_4bit
from trunkline.model.sharding.blocks import blocks_of, outside
from trunkline.tree.attention import fp32_product

_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm}
_BIASED_PRODUCTS = {torch.baddbmm, Tensor.baddbmm}
_SOFTMAXES = {F.softmax, torch.softmax, Tensor.softmax}


def uses_tf32(device: torch.device, option: bool | None) -> bool:
    """Returns whether matrix products use TensorFloat-32. If `option` is None, torch's own setting decides."""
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
    """Forbids TensorFloat-32 in matrix products and in convolutions, where torch allows it by default."""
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
            switch.fp32_precision = "none"  # "none" follows torch's global switch
            if switch.fp32_precision != value:
                switch.fp32_precision = value


def can_run_in_fp32(model: Any) -> bool:
    """Returns False for a quantised model, unless it uses bitsandbytes' 4-bit layers.

    Other quantised layers do their own rounding, or accept only half precision.
    """
    return not getattr(base_of(model), "is_quantized", False) or bool(layers_in_4bit(model))


@contextmanager
def in_fp32(model: Any) -> Iterator[None]:
    """Makes the model compute in fp32 inside the context. Only one block at a time has fp32 copies of its weights."""
    halves: dict[Tensor, Tensor] = {}

    def widen(weights: Iterable[Tensor]) -> None:
        for weight in filter(is_half, weights):
            halves[weight], weight.data = weight.data, weight.data.float()

    def restore(weights: Iterable[Tensor]) -> None:
        for weight in weights:
            if weight in halves:
                weight.data = halves.pop(weight)

    def enter(block: nn.Module, _: Any) -> None:
        widen(block.parameters())

    def leave(block: nn.Module, *_: Any) -> None:
        restore(block.parameters())

    blocks = list(blocks_of(model, sharing=True).values())
    # Token embeddings need no copy, because a lookup is exact. Smaller tables may be used in products, as DeBERTa's
    # table of relative positions is.
    tokens = len(unwrapped(model.get_input_embeddings()).weight)
    tables = {one.weight for one in model.modules() if isinstance(one, nn.Embedding) and 2 * len(one.weight) > tokens}
    head = base_of(model).get_output_embeddings()
    if head is not None:
        tables.discard(unwrapped(head).weight)
    with ExitStack() as stack:
        stack.callback(lambda: restore(list(halves)))
        stack.enter_context(MixedPrecision(model).fp32_ends())
        for layer in layers_in_4bit(model):
            stack.callback(setattr, layer, "compute_dtype", layer.compute_dtype)
            layer.compute_dtype = torch.float32
        widen(weight for weight in outside(model, blocks) if weight not in tables)
        for block in blocks:  # these hooks run inside those that fetch a block's weights from disk or other ranks
            stack.enter_context(block.register_forward_pre_hook(enter))
            stack.enter_context(block.register_forward_hook(leave, prepend=True, always_call=True))
        yield


@contextmanager
def fp32_scores(model: nn.Module, config: Any, dtype: torch.dtype) -> Iterator[None]:
    """Keeps the scores of eager attention in fp32. It has no effect on other attention implementations.

    With gradient checkpointing, keep the context open through the backward pass, which runs the layers again.
    """
    open_stacks: list[ExitStack] = []

    def wanted() -> bool:
        return dtype != torch.float32 and config._attn_implementation == "eager"

    def enter(*_: Any) -> None:
        open_stacks.append(ExitStack())
        if wanted():  # false while the model attends over a tree
            open_stacks[-1].enter_context(_UntilSoftmax(dtype))

    def leave(*_: Any) -> None:
        open_stacks.pop().close()

    def leave_all() -> None:
        while open_stacks:  # torch calls no hook after a KeyboardInterrupt
            leave()

    with ExitStack() as hooks:
        hooks.callback(leave_all)
        for module in _attention_layers(model) if wanted() else ():
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True, prepend=True))
        yield


def _attention_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the innermost modules whose class name contains "Attention"."""
    named = {module for module in model.modules() if "Attention" in type(module).__name__}
    return [module for module in named if named.intersection(module.modules()) == {module}]


class _UntilSoftmax(TorchFunctionMode):
    """Makes the batched products before a softmax return fp32. Their operands are rounded as under autocast."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.scored = dtype, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.scored |= func in _SOFTMAXES
        if not self.scored and "out" not in kwargs:
            if func in _PRODUCTS and len(args) == 2 and min(args[0].ndim, args[1].ndim) > 2:
                return self._product(*args)
            if func in _BIASED_PRODUCTS:
                return self._biased_product(*args, **kwargs)
        return func(*args, **kwargs)

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        return fp32_product(left.to(self.dtype), right.to(self.dtype))

    def _biased_product(
        self, bias: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
    ) -> Tensor:
        scores = self._product(batch1, batch2) * alpha
        return scores.add(bias, alpha=beta) if beta else scores  # with a beta of 0, `bias` may be uninitialised
