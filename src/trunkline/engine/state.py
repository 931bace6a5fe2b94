"""Saves and restores all that an engine holds, in a folder that also loads as a model."""

import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trunkline import distributed
from trunkline.engine import storage
from trunkline.engine.process import random_state, restore_random_state
from trunkline.engine.sealed import MANIFEST, damage, manifest, replaced_path, write_sealed
from trunkline.errors import TrunklineError
from trunkline.model.identity import Identity

if TYPE_CHECKING:
    from trunkline.engine.engine import Engine

ENGINE_STATE = "engine_state"


def save_state(engine: "Engine", folder: Path) -> None:
    folder = folder.resolve()
    distributed.run_on_rank0(lambda: _check_replaceable(engine, folder))
    state = {
        "identity": vars(Identity.of(engine.policy)),
        "optim": engine.setup.args.optim,
        "learner": engine.learner.state(),
        "reference": engine.reference.weights if engine.reference else None,
        "random": distributed.gather(random_state(engine.policy.device), "save_state"),
        "clock": engine.setup.renderer.clock.readings,
        "step": engine.step,
        "sample_calls": engine.sampling.calls,
        "budget": engine.policy.budget,
    }

    def fill(draft: Path) -> None:
        engine.export(draft, folder, resumable=True)
        storage.save_state(state, draft / ENGINE_STATE)

    write_sealed(folder, fill, {"run": uuid.uuid4().hex}, replace=True, advice="Any state that was there is kept.")


def load_state(engine: "Engine", folder: Path) -> None:
    """Changes nothing in the engine unless the folder is whole and belongs to this model and optimizer."""
    folder = distributed.run_on_rank0(lambda: _verified(folder))
    state, args = storage.load_state(folder / ENGINE_STATE), engine.setup.args
    _check_same_engine(engine, state, folder)
    engine.learner.check_state(state["learner"])
    engine.load_weights(folder)
    engine.begin(engine.max_steps, state["step"], state["learner"])
    if engine.reference:
        engine.reference.load(state["reference"])
    if distributed.rank() < len(state["random"]):
        restore_random_state(state["random"][distributed.rank()], engine.policy.device)
    engine.setup.renderer.clock.set(state["clock"])
    engine.sampling.calls = state["sample_calls"]
    # The budget decides the order of additions, so keeping it makes the run continue equal to the last bit.
    engine.policy.budget = args.max_tokens_per_microbatch or state["budget"]


def _is_state(folder: Path) -> bool:
    return f"{ENGINE_STATE}.json" in manifest(folder).get("files", ())


def _check_replaceable(engine: "Engine", folder: Path) -> None:
    """Allows a new or empty folder, or one that holds an earlier state and nothing else."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    known = {MANIFEST, *manifest(folder).get("files", ())}
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    if not _is_state(folder) or present - known:
        raise TrunklineError(
            f"save_state would replace all of {folder}, which holds files that it did not write. Give the state a "
            "folder of its own."
        )
    source = engine.setup.source
    if any(name and Path(name).resolve().is_relative_to(folder) for name in (source.name, source.adapter_base)):
        raise TrunklineError(f"save_state would replace {folder}, from which the model was loaded. Use another folder.")


def _verified(folder: Path) -> Path:
    if not folder.exists() and replaced_path(folder).exists():  # a save was killed between its two renames
        replaced_path(folder).rename(folder)
    if not folder.is_dir():
        raise TrunklineError(f"load_state: there is no folder {folder}.")
    if not _is_state(folder):
        raise TrunklineError(
            f"load_state: {folder} was not written by save_state. To start from its weights, give it as the model."
        )
    if problem := damage(folder):
        raise TrunklineError(f"load_state cannot use {folder}, because {problem}.")
    return folder


def _check_same_engine(engine: "Engine", state: dict[str, Any], folder: Path) -> None:
    if changed := Identity.of(engine.policy).differences(Identity(**state["identity"]), folder, from_this_run=True):
        raise TrunklineError(
            f"{folder} was written for another model or adapter. This one differs in {'; in '.join(changed)}. Build "
            "the engine with the same model and peft_config."
        )
    if state["optim"] != (optim := engine.setup.args.optim):
        raise TrunklineError(f"{folder} was written with optim={state['optim']!r}, and this engine has {optim!r}.")
    if engine.reference and state["reference"] is None:
        raise TrunklineError(f"{folder} holds no reference. Build the engine with keep_reference=False.")
