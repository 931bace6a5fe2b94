"""Finds a model's mixers, its recurrent and convolutional layers, and routes their calls to a `Recurrence`.

Attention has an interface that we can plug into. A mixer has none, so its `forward` is wrapped for the length of a
pass. The wrapper rearranges the arguments that have one entry for each token, and calls the stock `forward`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from trunkline.model.architecture import base_of, media_paths, unwrapped
from trunkline.model.fast_layers import Forwards
from trunkline.tree.hook import Unsupported
from trunkline.tree.recurrent import MIN_SEGMENT, Handover, Mix, Outputs, Recurrence, StateCache, TreeRecurrence
from trunkline.types import Ints

RECURRENT_TYPES = {"linear_attention", "conv"}  # the values of `config.layer_types` for a layer with only a mixer
SCAN_CHUNK = 64  # the tokens in a chunk of a scan, for a mixer that does not say
NO_LIMITS = (0.0, math.inf)
TRITON_PACKAGES = ("fla", "mamba_ssm")  # their kernels multiply fp32 values as TensorFloat-32


class Mixers:
    """The mixers of one model. The probe decides whether they can be handed a state."""

    def __init__(self, model: Any) -> None:
        self.modules = find_mixers(model)
        self.can_continue = True  # whether they can read several tokens after a given state
        self.unfolded: str | None = None  # why training hands no state down the tree, if it does not
        self.min_segment = MIN_SEGMENT
        self.may_use_triton = bool(self.modules) and any(map(find_spec, TRITON_PACKAGES))
        self._cache_places = {module: _cache_place(module) for module in self.modules}
        self._chunks = {module: _chunk_size(module) for module in self.modules}

    def __bool__(self) -> bool:
        return bool(self.modules)

    def least_cost(self, length: int) -> int:
        """Returns the fewest tokens that the mixers compute for a row of `length` tokens in a tree."""
        return length if self.unfolded else max(map(self._chunks.__getitem__, self.modules), default=0)

    def for_training(self, parents: Ints, device: torch.device) -> TreeRecurrence:
        """Returns the recurrence for training and scoring a tree."""
        return TreeRecurrence(parents, device, Handover.NEVER if self.unfolded else Handover.FORKS, self.min_segment)

    def for_sampling(self, parents: Ints, device: torch.device, wanted: Sequence[int], resumes: bool) -> TreeRecurrence:
        """Returns the recurrence for a prefill, or for tokens that resume from a state. See `TreeRecurrence`."""
        handover = Handover.FORKS if self.can_continue else Handover.TOKENS if resumes else Handover.NEVER
        return TreeRecurrence(parents, device, handover, self.min_segment, wanted, resumes)

    def forwards(self, recurrence: Recurrence, tokens: int) -> Forwards:
        """Returns a forward for each mixer, which gives a pass over one row of `tokens` tokens to `recurrence`."""
        return {
            module: partial(
                _forward, partial(recurrence, number), module, module.forward, self._cache_places[module], tokens
            )
            for number, module in enumerate(self.modules)
        }


def find_mixers(model: Any) -> list[nn.Module]:
    """Returns the language model's mixers.

    A mixer holds a convolution, or is the innermost module that takes the cache in a layer without attention.
    """
    base = base_of(model)
    kinds = getattr(base.config.get_text_config(), "layer_types", None) or ()
    towers = {base.get_submodule(path) for path in media_paths(base)}

    def is_mixer(module: nn.Module) -> bool:
        if has_convolution(module):
            return True
        index = getattr(module, "layer_idx", None)
        if not (isinstance(index, int) and 0 <= index < len(kinds) and kinds[index] in RECURRENT_TYPES):
            return False
        return [one for one in module.modules() if _cache_place(one) is not None] == [module]

    def walk(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if child not in towers:
                yield from [child] if is_mixer(child) else walk(child)

    return list(dict.fromkeys(walk(base)))


def has_convolution(module: nn.Module) -> bool:
    return any(isinstance(unwrapped(child), nn.Conv1d) for child in module.children())


def state_bytes(mixer: nn.Module) -> int:
    """Estimates the size of a mixer's state for one sequence, in fp32, without running the mixer."""
    convolutions = (one for one in mixer.modules() if isinstance(one, nn.Conv1d))
    inputs = sum(one.in_channels * one.kernel_size[0] * one.dilation[0] for one in convolutions)
    return 4 * (inputs + recurrent_size(mixer))


def check_handover(number: int, mix: Mix, inputs: Sequence[Tensor]) -> Outputs:
    """A `Recurrence` that runs the stock mixer, and raises `Unsupported` unless it reads every tensor of its state.

    Mamba, for one, ignores a given state unless it gets a single token. Comparing outputs could miss that, because a
    state may count for little until it is trained. A NaN in the state cannot be missed.
    """
    half, first = inputs[0].shape[1] // 2, StateCache()
    mix([one[:, :half] for one in inputs], first)
    if not first.state:
        raise Unsupported("its recurrent layers keep their state outside the cache")
    for key in (key for key, tensor in first.state.items() if tensor.is_floating_point()):
        outputs = mix([one[:, half:] for one in inputs], StateCache(first.state | {key: first.state[key] * math.nan}))
        if not any(one is not None and one.isnan().any() for one in outputs):
            raise Unsupported("its recurrent layers cannot continue from a state")
    return mix(inputs, None)


def check_state_gradient(number: int, mix: Mix, inputs: Sequence[Tensor]) -> Outputs:
    """A `Recurrence` like `check_handover`, which checks that autograd follows every tensor of the state."""
    half, first = inputs[0].shape[1] // 2, StateCache()
    with torch.enable_grad():
        mix([one[:, :half].detach().requires_grad_(one.is_floating_point()) for one in inputs], first)
        state = [tensor for tensor in first.state.values() if tensor.is_floating_point()]
        outputs = mix([one[:, half:] for one in inputs], StateCache(first.state))
        total = torch.stack([one.square().sum() for one in outputs if one is not None]).sum()
        tracked = bool(state) and all(one.requires_grad for one in (total, *state))
        gradients = torch.autograd.grad(total, state, allow_unused=True) if tracked else [None] * len(state)
        if any(gradient is None for gradient in gradients):
            raise Unsupported("its recurrent layers give no gradient through their state")
    return mix(inputs, None)


def _forward(
    run: Callable[[Mix, Sequence[Tensor]], Outputs],
    module: nn.Module,
    forward: Callable[..., Any],
    cache_place: int | None,
    tokens: int,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    arguments, layout = tree_flatten((args, kwargs))
    places = [at for at, value in enumerate(arguments) if _has_shape(value, (1, tokens))]
    output_layout: Any = None

    def mix(inputs: Sequence[Tensor], cache: StateCache | None) -> Outputs:
        nonlocal output_layout
        given = dict(zip(places, inputs, strict=True))
        args, kwargs = tree_unflatten([given.get(at, value) for at, value in enumerate(arguments)], layout)
        if cache and cache_place is not None and cache_place < len(args):
            args = (*args[:cache_place], cache, *args[cache_place + 1 :])
        elif cache and cache_place is not None:
            kwargs["cache"] = cache
        with _limiting_time_steps(module) if inputs[0].shape[1] == 1 else nullcontext():
            outputs, output_layout = tree_flatten(forward(*args, **kwargs))
        return [one if _has_shape(one, inputs[0].shape[:2]) else None for one in outputs]

    # Mamba's kernel for the whole layer runs only in train mode. It reads the projections' weights directly, so it
    # would skip an adapter.
    before, module.training = module.training, torch.is_grad_enabled() and _has_plain_projections(module)
    try:
        return tree_unflatten(run(mix, [arguments[at] for at in places]), output_layout)
    finally:
        module.training = before


def _limiting_time_steps(mixer: Any) -> AbstractContextManager[Any]:
    """Applies Mamba2's limits on the time step to a single token. transformers applies them only to longer inputs.

    The time steps are softplus(scale * x + bias), where x is the last part of the input projection's output.
    """
    limits = tuple(getattr(mixer, "time_step_limit", None) or NO_LIMITS)
    if limits == NO_LIMITS:
        return nullcontext()
    low, high = (limit + math.log(-math.expm1(-limit)) if limit > 0 else -math.inf for limit in limits)
    bias = mixer.dt_bias
    scale = mixer.mup_vector[..., -len(bias) :] if hasattr(mixer, "mup_vector") else 1

    def clamp(_: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        steps = output[..., -len(bias) :].clamp((low - bias) / scale, (high - bias) / scale)
        return torch.cat([output[..., : -len(bias)], steps.to(output.dtype)], dim=-1)

    return mixer.in_proj.register_forward_hook(clamp)


def _has_shape(value: Any, start: Sequence[int]) -> bool:
    return isinstance(value, Tensor) and tuple(value.shape[:2]) == tuple(start)


def _has_plain_projections(mixer: nn.Module) -> bool:
    return all(type(child) is nn.Linear for child in mixer.children() if hasattr(child, "in_features"))


def _cache_place(module: nn.Module) -> int | None:
    """Returns the index of `cache` among the parameters of the module's forward, or None."""
    names = list(signature(type(module).forward).parameters)[1:]
    return names.index("cache") if "cache" in names else None


def _chunk_size(mixer: nn.Module) -> int:
    """Returns the tokens to which a mixer pads even the shortest segment."""
    return getattr(mixer, "chunk_size", SCAN_CHUNK) if recurrent_size(mixer) else MIN_SEGMENT


def recurrent_size(mixer: Any) -> int:
    """Returns the number of values in a mixer's recurrent state, which is 0 for a plain convolution."""
    if hasattr(mixer, "ssm_state_size"):  # a state space model: channels × state
        return int(mixer.intermediate_size * mixer.ssm_state_size)
    # Linear attention: heads × key × value.
    heads = getattr(mixer, "num_v_heads", getattr(mixer, "num_heads", 0))
    key, value = (getattr(mixer, name, getattr(mixer, "head_dim", 0)) for name in ("head_k_dim", "head_v_dim"))
    return int(heads * key * value)
