"""Each option of TRL that trunkline honours changes what a run does. effects.py holds the table."""

import json

import pytest

from tests.config.effects import EFFECTS, ONE_BEHAVIOUR, ONE_RANK
from tests.config.observation import RunFailed, differ, observe, observe_as_a_rank, write_inputs

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("effects")]
ONLY_STORED = {"logging_dir": "unused"}  # only TensorBoard reads it


def key(*job):
    return json.dumps(job, sort_keys=True)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("effects"))
    return folder


@pytest.fixture(scope="module")
def observed(inputs):
    """Observes a run once, however many tests ask for it. The runs that need a process group share one process."""
    cache = {}

    def get(method, options, setting):
        wanted = key(method, options, setting)
        if wanted not in cache and setting == ONE_RANK:
            jobs = {
                key(effect.method, given, ONE_RANK): (effect.method, given, ONE_RANK)
                for effect in EFFECTS
                if effect.setting == ONE_RANK
                for given in (effect.baseline, effect.baseline | ONLY_STORED, effect.changed)
            }
            cache.update(zip(jobs, observe_as_a_rank(inputs, list(jobs.values())), strict=True))
        elif wanted not in cache:
            cache[wanted] = observe(inputs, method, options, setting)
        return cache[wanted]

    return get


@pytest.mark.parametrize("effect", EFFECTS, ids=lambda effect: f"{effect.method}-{effect.option}")
def test_another_value_changes_the_run_and_a_value_that_is_only_stored_does_not(effect, observed):
    baseline, control, changed = (
        observed(effect.method, options, effect.setting)
        for options in (effect.baseline, effect.baseline | ONLY_STORED, effect.changed)
    )
    assert [part for part in baseline if differ(baseline[part], control[part])] == []
    assert differ(baseline[effect.part], changed[effect.part])


@pytest.mark.parametrize(("method", "option", "value", "others"), ONE_BEHAVIOUR)
def test_asking_for_a_behaviour_that_trunkline_lacks_is_refused_or_warned(method, option, value, others, inputs, said):
    try:
        observe(inputs, method, others | {option: value})
    except RunFailed as error:
        assert f"error: {option}" in str(error)
    else:
        assert f"\n  {option}: " in said()
