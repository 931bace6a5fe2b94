"""Samples from a family's tiny model and trains it through `Engine`, beside the stock model row by row."""

import copy
import re
from dataclasses import dataclass

import numpy as np
import torch

import trunkline
from tests import naive, tiny
from tests.families import build
from tests.families.overrides import WHY_NOT_BUILT
from trunkline.errors import TrunklineError
from trunkline.sampling.padded import PaddedSampler

TOLERANCE = 1e-4  # of a log-prob, and of the whole gradient relative to its norm
WEIGHT_TOLERANCE = 2e-3  # of one weight's gradient, which may be too small a part of the whole to show there
_IDS = np.random.default_rng(1).integers(40, 250, 35).tolist()
# Three prompts share a stem that is longer than any window. Two of them part one token later, and one stands alone.
PROMPTS = [_IDS[:13] + _IDS[13:20], _IDS[:14] + _IDS[20:23], _IDS[:13] + _IDS[23:25], _IDS[30:35]]
SAMPLING = {"n": 2, "max_new_tokens": 10, "stop_token_ids": list(range(4, 24))}  # so that completions differ in length


@dataclass(frozen=True)
class Outcome:
    """The paths that a family takes."""

    training: str
    sampling: str = ""
    reason: str = ""  # why it does not train on the tree


def run(model_type):
    """Returns the family's path, and raises if any result differs from the stock model's."""
    try:
        stock = build.model(model_type)
    except build.NotBuilt as error:
        return Outcome("not tested", reason=WHY_NOT_BUILT.get(model_type, str(error)))
    plain, checkpointed = copy.deepcopy(stock), copy.deepcopy(stock)
    try:
        engine = _engine(plain)
        samples = [sample for group in engine.sample(PROMPTS, **SAMPLING) for sample in group]
    except TrunklineError:
        if is_causal(stock):
            raise
        return Outcome("refused", reason="a token's logits depend on the tokens after it")
    advantages = np.linspace(-1, 1.5, len(samples))
    expected = [naive.logprobs(stock, sample) for sample in samples]
    sum(-advantage * logprobs.sum() for advantage, logprobs in zip(advantages, expected, strict=True)).backward()
    expected = torch.cat(expected).detach().numpy()
    _check_logprobs("The sampler's", [sample.sampler_logprobs for sample in samples], expected)
    _check_logprobs("The scored", engine.logprobs(samples), expected)
    _check_gradient("The gradient", engine, samples, advantages, stock)
    training = _layout(engine.policy)
    if stock.supports_gradient_checkpointing:
        second = _engine(checkpointed, gradient_checkpointing=True)
        _check_gradient("With checkpointing, the gradient", second, samples, advantages, stock)
        if _layout(second.policy) != training:
            training += f" (with checkpointing: {_layout(second.policy)})"
    # The size of a gap depends on the random weights, so it is left out.
    reason = re.sub(r" by \d\S*", "", engine.policy.fallback or "")
    return Outcome(training, _sampler(engine.sampler), reason)


@torch.no_grad()
def is_causal(model):
    """Tells whether the stock model gives a row's first tokens the same logits when the later ones are left out."""
    whole, *starts = (model(input_ids=torch.tensor([_IDS[:end]]), use_cache=False).logits[0] for end in (30, 21, 6))
    return all(torch.allclose(start, whole[: len(start)], atol=TOLERANCE) for start in starts)


def _engine(model, **options):
    return trunkline.Engine(model, processing_class=tiny.tokenizer(), use_cpu=True, **options)


def _layout(policy):
    return getattr(policy, "layout_name", "padded" if policy.fallback else "tree")


def _sampler(sampler):
    if not isinstance(sampler, PaddedSampler):
        return "tree"
    if not sampler.use_cache:
        return "padded, no cache"
    return "padded" if sampler.pad else "one length at a time"


def _check_logprobs(whose, found, expected):
    gap = np.abs(np.concatenate(found) - expected).max()
    assert gap < TOLERANCE, f"{whose} log-probs differ from the stock model's by up to {gap:.1e}."


def _check_gradient(what, engine, samples, advantages, stock):
    engine.forward_backward(samples, lambda batch: -(batch.per_token(advantages) * batch.logprobs).sum())
    ours, theirs = _gradients(engine.model), _gradients(stock)
    whole = torch.cat(list(theirs.values()))
    error = naive.relative_error(torch.cat([ours[name] for name in theirs]), whole)
    assert error < TOLERANCE, f"{what} differs from the stock model's by {error:.1e}."
    for name, expected in theirs.items():
        error = (ours[name] - expected).norm() / (expected.norm() + 1e-3 * whole.norm())
        assert error < WEIGHT_TOLERANCE, f"{what} of {name} differs from the stock model's by {error:.1e}."


def _gradients(model):
    return {
        name: (torch.zeros_like(weight) if weight.grad is None else weight.grad).flatten()
        for name, weight in model.named_parameters()
    }
