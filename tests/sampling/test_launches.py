"""What a decoding step asks of a GPU, counted on the simulated one."""

import pytest
import torch

from tests import tiny
from tests.device.simulated import simulated
from tests.sampling.test_samplers import REQUESTS, decode
from trunkline.model.probe import build_policy
from trunkline.sampling.sampler import sequences_of
from trunkline.sampling.tree_sampler import TreeSampler
from trunkline.types import SamplingSpec

PLAIN = SamplingSpec(40)
STEERED = SamplingSpec(40, top_p=0.9, repetition_penalty=1.1, min_new_tokens=50, stop_ids=(2, 3), suppress_ids=(5,))


def step_counts(layers, steps_per_sync, spec):
    """Returns the counts of a step in which no sequence joins, ends or forks, and the whole rollout's operations."""
    with simulated() as device:
        policy = build_policy(tiny.model(num_hidden_layers=layers).to("cuda"), torch.bfloat16)
        sampler = TreeSampler(policy, decode, 99, 10**6)
        sampler.steps_per_sync = steps_per_sync
        with sampler.open(spec) as stream, stream.running():
            for request in REQUESTS[:3]:
                stream.submit(sequences_of(request)[:1])
            for _ in range(2):
                stream.step()
            with device.counting() as counts:
                stream.step()
    return counts, device.operations


@pytest.mark.parametrize(("spec", "uploads"), [(PLAIN, 2), (STEERED, 3)], ids=["plain", "steered"])
def test_the_host_waits_once_for_a_step_that_it_drives(spec, uploads):
    counts, _ = step_counts(1, 0, spec)
    assert (counts.syncs.total(), counts.downloads.total(), counts.uploads.total()) == (1, 1, uploads)


@pytest.mark.parametrize(("spec", "uploads"), [(PLAIN, 3), (STEERED, 4)], ids=["plain", "steered"])
def test_the_host_waits_once_for_several_steps(spec, uploads):
    counts, operations = step_counts(1, 4, spec)
    assert (counts.syncs.total(), counts.downloads.total(), counts.uploads.total()) == (1, 1, uploads)
    assert not {operation.overloadpacket for operation in operations} & {torch.ops.aten.sort, torch.ops.aten.topk}


def test_a_layer_takes_few_kernels_and_copies_no_keys():
    one, two = (step_counts(layers, 0, PLAIN)[0].launches for layers in (1, 2))
    layer = two - one
    assert layer.total() <= 41
    assert sum(number for line, number in layer.items() if line.startswith("tree/attention")) == 3  # two bmm, a softmax
