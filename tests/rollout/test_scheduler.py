import random

from hypothesis import given
from hypothesis import strategies as st

from trunkline.rollout.sampler import Request, rows_of
from trunkline.rollout.scheduler import Scheduler
from trunkline.sample import SamplingSpec

SPEC = SamplingSpec(6, stop_ids=(0,))


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 6)), min_size=1, max_size=8),
    st.integers(1, 9),
    st.integers(1, 90),
)
def test_every_row_finishes_within_the_limits_and_keeps_its_own_history(shapes, max_rows, max_tokens):
    scheduler, generator = Scheduler(max_rows, max_tokens, SPEC.max_new_tokens), random.Random(0)
    groups = [rows_of(Request((at,) * length, count, (at,))) for at, (length, count) in enumerate(shapes)]
    for group in groups:
        scheduler.submit(group)
    prompts, histories = {}, {}  # what a cache would hold in each slot
    while scheduler.busy:
        prompts |= {lane.prompt_slot: lane.prompt for lane in scheduler.admit()}
        live = sum(len(lane.rows) for lane in scheduler.lanes)
        held = sum({lane.prompt_slot: len(lane.prompt) for lane in scheduler.lanes}.values()) + 6 * live
        assert live <= max_rows and (held <= max_tokens or live == 1)
        for slot, lane in enumerate(scheduler.lanes):
            assert prompts[lane.prompt_slot] == lane.prompt and all(row.tokens == lane.tokens for row in lane.rows)
            assert not lane.tokens or histories[slot] == lane.tokens[:-1]
            histories[slot] = list(lane.tokens)
            for row in lane.rows:
                row.append(generator.randrange(4), 0.0, 0.0, SPEC, str)
        histories |= {to: histories[source] for source, to in scheduler.advance()}
    assert all(row.finish_reason for group in groups for row in group)
