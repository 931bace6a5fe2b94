"""Segments of a tree against a plain recurrence over each sequence."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.tree.test_layout import forests
from trunkline.tree.layout import build_tree, split_tree
from trunkline.tree.recurrent import Handover, TreeRecurrence

CPU = torch.device("cpu")


def scan(inputs, state):
    """Returns [batch, length, width] states of a recurrence in which order matters."""
    states = []
    for token in inputs.unbind(1):
        states.append(state := torch.tanh(0.9 * state.roll(1, -1) + token))
    return torch.stack(states, 1)


class Mixer:
    def __init__(self):
        self.calls = []  # (rows, length, whether it was given a state)

    def __call__(self, inputs, cache):
        start = cache and cache.get_recurrent_state(0)
        self.calls.append((*inputs[0].shape[:2], start is not None))
        states = scan(inputs[0], torch.zeros_like(inputs[0][:, 0]) if start is None else start)
        if cache:
            cache.update_recurrent_state(states[:, -1], 0)
        return [states, None]


@given(forests, st.sampled_from([Handover.FORKS, Handover.NEVER]), st.sampled_from([2, 3, 32]))
def test_values_and_gradients_are_those_of_each_sequence_alone(sequences, handover, min_segment):
    tree, mixer = build_tree(sequences), Mixer()
    inputs = torch.randn(1, len(tree), 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    ours, nothing = TreeRecurrence(tree.parents, CPU, handover, min_segment)(0, mixer, [inputs.requires_grad_()])
    ours = torch.cat([ours[0, path] for path in tree.paths])
    expected = torch.cat([scan(inputs[:, path], inputs.new_zeros(1, 3))[0] for path in tree.paths])
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(one.square().sum(), inputs) for one in (ours, expected)))
    assert nothing is None and all(length > 1 for _, length, _ in mixer.calls)
    assert handover is Handover.FORKS or not any(has_state for *_, has_state in mixer.calls)


@given(forests, st.sampled_from([Handover.FORKS, Handover.TOKENS]), st.data())
def test_a_forest_resumes_from_given_states_and_returns_the_wanted_ones(sequences, handover, data):
    tree, mixer, generator = build_tree(sequences), Mixer(), torch.Generator().manual_seed(0)
    inputs = torch.randn(1, len(tree), 3, generator=generator)
    starts = {int(path[0]): torch.randn(3, generator=generator) for path in tree.paths}
    wanted = [int(path[-1]) for path in tree.paths] + data.draw(st.lists(st.integers(0, len(tree) - 1), max_size=2))
    recurrence = TreeRecurrence(tree.parents, CPU, handover, 3, wanted, resumes=True)
    (ours, _), states = recurrence.run(mixer, [inputs], {at: {("recurrent", 0, 0): s} for at, s in starts.items()})
    for path in tree.paths:
        torch.testing.assert_close(ours[:, path], scan(inputs[:, path], starts[path[0]][None]))
    torch.testing.assert_close(torch.stack([state["recurrent", 0, 0] for state in states]), ours[0, wanted])
    assert handover is Handover.FORKS or {length for _, length, _ in mixer.calls} == {1}


def test_a_long_prefix_is_computed_once_and_a_short_one_by_each_child():
    stem, short = [0] * 100, [1] * 3
    tree = build_tree([np.array(stem + short + [token] * 10) for token in range(2, 6)] + [np.array(stem + [9] * 13)])
    TreeRecurrence(tree.parents, CPU)(0, mixer := Mixer(), [torch.zeros(1, len(tree), 3)])
    assert mixer.calls == [(1, 100, False), (5, 13, True)]


def test_the_budget_counts_unfolded_tokens():
    units = [[np.array([0] * 90 + [token] * 10)] for token in range(1, 7)]
    assert [len(part) for part in split_tree(units, 200)] == [6]
    assert [len(part) for part in split_tree(units, 200, least=lambda length: length)] == [2, 2, 2]
