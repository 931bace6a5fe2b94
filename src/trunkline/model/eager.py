"""Keeps the scores of a model's own eager attention in fp32, where autocast would round them to half precision."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trunkline.tree.products import fp32_product

_PRODUCTS = {torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm}
_BIASED_PRODUCTS = {torch.baddbmm, Tensor.baddbmm}
_SOFTMAXES = {F.softmax, torch.softmax, Tensor.softmax}


@contextmanager
def fp32_scores(model: nn.Module, config: Any, dtype: torch.dtype) -> Iterator[None]:
    """Acts while `config` selects eager attention. Keep it open through a backward pass that reruns layers."""
    under_way: list[ExitStack] = []

    def wanted() -> bool:
        return dtype != torch.float32 and config._attn_implementation == "eager"

    def enter(*_: Any) -> None:
        under_way.append(ExitStack())
        if wanted():  # it is not while the model attends over a tree
            under_way[-1].enter_context(_UntilSoftmax(dtype))

    def leave(*_: Any) -> None:
        under_way.pop().close()

    def leave_all() -> None:
        while under_way:  # torch calls no hook after a KeyboardInterrupt
            leave()

    with ExitStack() as hooks:
        hooks.callback(leave_all)
        for module in _attention_layers(model) if wanted() else ():
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True, prepend=True))
        yield


def _attention_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the innermost modules that are named as transformers names its attention classes."""
    named = {module for module in model.modules() if "Attention" in type(module).__name__}
    return [module for module in named if named.intersection(module.modules()) == {module}]


class _UntilSoftmax(TorchFunctionMode):
    """Gives fp32 results to the batched products before a softmax. Their operands are rounded as autocast does."""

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
