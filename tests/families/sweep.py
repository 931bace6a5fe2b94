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
# A real model's windows are longer than the rows of the probe at load, so the probe never sees them act.
LONG_WINDOW = 48
_IDS = np.random.default_rng(1).integers(40, 250, 100).tolist()
SAMPLING = {"n": 2, "max_new_tokens": 10, "stop_token_ids": list(range(4, 24))}  # so that completions differ in length


@dataclass(frozen=True)
class Outcome:
    """The paths that a family takes."""

    training: str
    sampling: str = ""
    reason: str = ""  # why it does not train on the tree


def run(model_type):
    """Returns the family's paths, and raises if any result differs from the stock model's."""
    try:
        stock = build.model(model_type)
    except build.NotBuilt as error:
        return Outcome("not tested", reason=WHY_NOT_BUILT.get(model_type, str(error)))
    outcome = compare(stock, prompts(build.WINDOW))
    if build.config(model_type, LONG_WINDOW).to_dict() != build.config(model_type).to_dict():
        try:
            compare(build.model(model_type, window=LONG_WINDOW), prompts(LONG_WINDOW))
        except AssertionError as error:
            raise AssertionError(f"With windows of {LONG_WINDOW} tokens: {error}") from error
    return outcome


def prompts(window):
    """Returns three prompts whose shared stem is longer than the window, and two that are shorter than it.

    The first two part one token after the third does. The fourth grows past the window while it is sampled.
    """
    stem = _IDS[: window + 5]
    return [stem + _IDS[70:77], stem + _IDS[70:71] + _IDS[77:80], stem + _IDS[80:82], stem[: window - 3], _IDS[90:93]]


def compare(stock, prompts):
    """Returns the paths that a model takes, and raises if any result differs from the stock model's."""
    plain, checkpointed = copy.deepcopy(stock), copy.deepcopy(stock)
    try:
        engine = _engine(plain)
        samples = [sample for group in engine.sample(prompts, **SAMPLING) for sample in group]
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
    training = engine.policy.layout_name
    if stock.supports_gradient_checkpointing:
        second = _engine(checkpointed, gradient_checkpointing=True)
        _check_gradient("With checkpointing, the gradient", second, samples, advantages, stock)
        if second.policy.layout_name != training:
            training += f" (with checkpointing: {second.policy.layout_name})"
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
