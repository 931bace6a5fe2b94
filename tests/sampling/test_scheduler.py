import random

from hypothesis import given
from hypothesis import strategies as st

from trunkline.sampling.sampler import Request, rows_of
from trunkline.sampling.scheduler import Scheduler
from trunkline.types import SamplingSpec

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


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6), st.integers(1, 9), st.integers(1, 200), st.randoms())
def test_parked_rows_get_their_own_history_back(counts, max_rows, max_tokens, generator):
    scheduler, away, finished = Scheduler(max_rows, max_tokens, 12), [], 0
    for at, count in enumerate(counts):
        rows = rows_of(Request((at,) * 3, count, (at,)))
        for row in rows:
            row.resumable = True
        scheduler.submit(rows)
    prompts, histories = {}, {}
    while scheduler.busy or away:
        if away and (not scheduler.busy or generator.random() < 0.4):
            row = away.pop(generator.randrange(len(away)))
            if len(row.tokens) > 8:
                scheduler.release(row)
                finished += 1
            else:
                row.begin_turn(max(1, len(row.tokens) - generator.randrange(2)), [7, generator.randrange(2)], 12)
                scheduler.resume(row)
            continue
        resumed = scheduler.readmit()
        prompts |= {lane.prompt_slot: lane.prompt for lane in scheduler.admit()}
        histories |= {to: histories[source] for source, to in scheduler.settle()}
        assert sum(len(lane.rows) for lane in scheduler.lanes) <= max_rows
        assert scheduler.held * 12 <= max_tokens or scheduler.held == 1
        for slot, lane in enumerate(scheduler.lanes):
            known = lane.cached if lane in resumed else max(len(lane.tokens) - 1, 0)
            assert prompts[lane.prompt_slot] == lane.prompt and histories.get(slot, [])[:known] == lane.tokens[:known]
            histories[slot] = list(lane.tokens)
            for row in lane.rows:
                row.append(generator.randrange(3), 0.0, 0.0, SPEC, str)
            away += [row for row in lane.rows if row.finish_reason]
        histories |= {to: histories[source] for source, to in scheduler.advance()}
    assert finished == sum(counts) and scheduler.held == 0
