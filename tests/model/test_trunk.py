"""`num_layers_unfrozen`, beside a full frozen copy of the model."""

import copy

import pytest
import torch

from tests import naive, tiny
from tests.methods.test_grpo import naive_gradient, rows_of, watch
from trunkline import TrunklineError
from trunkline.model.modes import set_checkpointing, training_mode
from trunkline.model.probe import build_policy, freeze_trunk, probe_samples
from trunkline.model.reference import Reference

# Where each family keeps its blocks, and what else trains above them.
LAYOUTS = {
    "llama": ("model.layers", {"model.norm", "lm_head"}),
    "gpt2": ("transformer.h", {"transformer.ln_f"}),
    "gpt-neox": ("gpt_neox.layers", {"gpt_neox.final_layer_norm", "head"}),
    "opt": ("model.decoder.layers", {"model.decoder.final_layer_norm"}),
    "bloom": ("transformer.h", {"transformer.ln_f"}),
    "falcon-rotary": ("transformer.h", {"transformer.ln_f"}),
    "falcon-alibi": ("transformer.h", {"transformer.ln_f"}),
    "t5": ("decoder.block", {"decoder.final_layer_norm"}),
}


def four_layers(family):
    return tiny.model(family, **{{"bloom": "n_layer", "t5": "num_layers"}.get(family, "num_hidden_layers"): 4})


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_top_alone_trains_and_is_copied_and_the_trunk_runs_once(family, checkpointing):
    model, (path, above) = four_layers(family), LAYOUTS[family]
    start, policy = copy.deepcopy(model), build_policy(model)
    freeze_trunk(policy, 2)
    set_checkpointing(model, checkpointing)
    reference, samples = Reference(policy), probe_samples(policy)
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    wanted = tuple(f"{head if name == 'head' else name}." for name in (f"{path}.2", f"{path}.3", *above))
    assert set(reference.weights) == {name for name, _ in model.named_parameters() if name.startswith(wanted)}
    for weight in policy.trainable().values():
        weight.data += 0.05 * torch.randn_like(weight)

    passes = []
    lowest = [model.get_submodule(path)[0], *([model.encoder] if family == "t5" else [])]
    inner = [[module for module in part.modules() if not list(module.children())][-1] for part in lowest]
    hooks = [module.register_forward_hook(lambda _, x, out: passes.append(out.requires_grad)) for module in inner]
    [batch] = policy.batches(samples)
    with training_mode(model, True, dropout=False), policy.running(batch):
        plain = len(policy.hidden_states(batch)) and len(passes)
        passes.clear()
        scores = policy(batch, reference=reference.installed)
        scores.logprobs.sum().backward()
    assert len(passes) == plain > 0 and not any(passes)
    for hook in hooks:
        hook.remove()

    ours = naive.gradient(model)
    model.zero_grad()
    theirs = torch.cat([naive.logprobs(model, samples[row]) for row in batch.sample_ids])
    theirs.sum().backward()
    assert naive.relative_error(ours, naive.gradient(model)) < 1e-4
    frozen_copy = torch.cat([naive.logprobs(start, samples[row]) for row in batch.sample_ids])
    assert torch.allclose(scores.reference, frozen_copy, atol=1e-4) and not torch.allclose(
        theirs, frozen_copy, atol=1e-2
    )


def test_grpo_shares_the_trunk_with_its_reference():
    _, calls, gradients, models = watch(four_layers("llama"), num_layers_unfrozen=1, beta=0.5)
    assert (
        naive.relative_error(gradients[1], naive_gradient(models[1], rows_of(calls[1]), None, models[0], beta=0.5))
        < 1e-4
    )
    assert torch.equal(naive.weights(models[1].model.layers[:3]), naive.weights(models[0].model.layers[:3]))


def test_more_blocks_than_there_are():
    with pytest.raises(TrunklineError, match="num_layers_unfrozen=3, and the model has 2"):
        freeze_trunk(build_policy(tiny.model()), 3)


def test_the_next_trainer_does_not_inherit_the_freezing():
    model = four_layers("llama")
    model.model.norm.requires_grad_(False)
    watch(model, num_layers_unfrozen=1, max_steps=1)
    watch(model, max_steps=1)
    assert [name for name, weight in model.named_parameters() if not weight.requires_grad] == ["model.norm.weight"]
