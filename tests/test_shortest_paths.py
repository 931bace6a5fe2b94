"""Checks that the shortest-paths example scores walks as it describes, and that each method learns the task."""

import pytest

from examples import shortest_paths


def test_optimality_by_hand():
    graph = shortest_paths.Graph(0)
    graph.edges, graph.distance = {"b": ["a", "c"], "c": ["b"]}, {"b": 1, "c": 2}
    walks = {"ba": 1, "cba": 1, "bcba": 7 / 9, "ca": 0, "bcb": 0, "b": 0, "baa": 0, "bc" * 6 + "ba": 0}
    assert {walk: graph.optimality(walk) for walk in walks} == pytest.approx(walks)


def test_distances_are_the_shortest():
    graph = shortest_paths.Graph(0)
    for node in shortest_paths.STARTS:
        assert graph.distance[node] == 1 + min(graph.distance[after] for after in graph.edges[node])


@pytest.mark.parametrize(("method", "steps"), [("ppo", 40), ("rft", 16), ("ilql", 80)])
def test_a_short_run_learns_to_walk(method, steps):
    (before, _), *_, (sampled, greedy) = shortest_paths.run(method, max_steps=steps).values()
    assert before < 0.4 and sampled > 0.7 and greedy >= 0.9
