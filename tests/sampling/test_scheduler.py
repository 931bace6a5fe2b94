import random

from hypothesis import given
from hypothesis import strategies as st

from trunkline.sampling.sampler import Request, sequences_of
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
    groups = [sequences_of(Request((at,) * length, count, (at,))) for at, (length, count) in enumerate(shapes)]
    for group in groups:
        scheduler.submit(group)
    prompts, histories = {}, {}  # what a cache would hold in each slot
    while scheduler.busy:
        prompts |= {branch.prompt_slot: branch.prompt for branch in scheduler.admit()}
        live = sum(len(branch.sequences) for branch in scheduler.branches)
        held = sum({branch.prompt_slot: len(branch.prompt) for branch in scheduler.branches}.values()) + 6 * live
        assert live <= max_rows and (held <= max_tokens or live == 1)
        for slot, branch in enumerate(scheduler.branches):
            assert prompts[branch.prompt_slot] == branch.prompt and all(
                seq.tokens == branch.tokens for seq in branch.sequences
            )
            assert not branch.tokens or histories[slot] == branch.tokens[:-1]
            histories[slot] = list(branch.tokens)
            for seq in branch.sequences:
                seq.append(generator.randrange(4), 0.0, 0.0, SPEC, str)
        histories |= {to: histories[source] for source, to in scheduler.advance()}
    assert all(seq.finish_reason for group in groups for seq in group)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6), st.integers(1, 9), st.integers(1, 200), st.randoms())
def test_parked_rows_get_their_own_history_back(counts, max_rows, max_tokens, generator):
    scheduler, away, finished = Scheduler(max_rows, max_tokens, 12), [], 0
    for at, count in enumerate(counts):
        rows = sequences_of(Request((at,) * 3, count, (at,)))
        for seq in rows:
            seq.resumable = True
        scheduler.submit(rows)
    prompts, histories = {}, {}
    while scheduler.busy or away:
        if away and (not scheduler.busy or generator.random() < 0.4):
            seq = away.pop(generator.randrange(len(away)))
            if len(seq.tokens) > 8:
                scheduler.release(seq)
                finished += 1
            else:
                seq.begin_turn(max(1, len(seq.tokens) - generator.randrange(2)), [7, generator.randrange(2)], 12)
                scheduler.resume(seq)
            continue
        resumed = scheduler.readmit()
        prompts |= {branch.prompt_slot: branch.prompt for branch in scheduler.admit()}
        histories |= {to: histories[source] for source, to in scheduler.settle()}
        assert sum(len(branch.sequences) for branch in scheduler.branches) <= max_rows
        assert scheduler.held * 12 <= max_tokens or scheduler.held == 1
        for slot, branch in enumerate(scheduler.branches):
            known = branch.cached if branch in resumed else max(len(branch.tokens) - 1, 0)
            assert (
                prompts[branch.prompt_slot] == branch.prompt
                and histories.get(slot, [])[:known] == branch.tokens[:known]
            )
            histories[slot] = list(branch.tokens)
            for seq in branch.sequences:
                seq.append(generator.randrange(3), 0.0, 0.0, SPEC, str)
            away += [seq for seq in branch.sequences if seq.finish_reason]
        histories |= {to: histories[source] for source, to in scheduler.advance()}
    assert finished == sum(counts) and scheduler.held == 0
