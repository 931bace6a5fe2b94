import functools

import pytest

from tests.distributed import launch, scenarios, worker


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    scenarios.save_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture(scope="session")
def alone(models, tmp_path_factory):
    """The folder of every scenario's run in one process."""
    folder = tmp_path_factory.mktemp("one")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUNKLINE_CACHE", str(folder / "cache"))
        worker.every_scenario(folder, models, {}, scenarios.SCENARIOS)
        worker.own_loop(folder, models, {})
    return folder


@pytest.fixture(scope="session")
def crashed(models, tmp_path_factory):
    """Each engine's folder, after a run in it has lost a rank."""
    folders = {engine: tmp_path_factory.mktemp(engine) for engine in ("ddp", "fsdp", "zero2", "zero3")}
    for job, engine in [*(("killed", engine) for engine in folders), ("stuck", "fsdp")]:
        settings = {"folder": (folder := folders[engine]), "models": models, "options": launch.ENGINES[engine]}
        worker.report(folder, f"{job}-codes", launch.forked([(job, settings)], folder, log=job, supervised=False).codes)
    return folders


@pytest.fixture(scope="session")
def launched(models, alone, crashed):
    """An engine's folder. Starting ranks is slow, so one launch does all that does not kill them."""

    @functools.cache
    def launch_once(engine):
        folder = crashed[engine]
        common = {"folder": folder, "models": models, "options": launch.ENGINES[engine]}
        sources = {f"{name}-from-one": (name, alone / name / "checkpoint-1") for name in scenarios.RESUMABLE}
        jobs = (
            ("every_scenario", common | {"names": list(scenarios.SCENARIOS)}),
            ("resumed", common | {"sources": sources | {"killed": ("grpo", True)}}),
            ("own_loop", common),
            ("own_loop", common | {"state": alone / "own-loop-False" / "state"}),
            ("mishaps", common),
        )
        return folder, launch.forked(jobs, folder)

    def folder_of(engine):
        folder, process = launch_once(engine)
        launch.succeeded(process)
        return folder

    return folder_of
