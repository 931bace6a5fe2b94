"""What a resume checks and restores beside the weights: the options, the data and the random generators."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trunkline import distributed
from trunkline._util.notices import notice, warn
from trunkline._util.redact import could_be
from trunkline.config.reference import ReferenceOptions
from trunkline.config.training import EvaluationOptions, OutputOptions, TrainingConfig
from trunkline.errors import TrunklineError
from trunkline.model.identity import changed_settings
from trunkline.train.provenance import Provenance
from trunkline.train.tokens import Tokens

# These decide which rows come next.
_DATA_OPTIONS = (
    "seed",
    "data_seed",
    "shuffle_dataset",
    "dataloader_drop_last",
    "num_generations",
    "num_iterations",
    "ppo_epochs",
    "max_prompt_length",
    "truncation_strategy",
    "train_sampling_strategy",
    "packing",
    "packing_strategy",
    "max_length",
)
# The checkpoint holds the size that these gave.
_SIZE_OPTIONS = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "prompts_per_step",
    "num_rollouts",
    "steps_per_generation",
    "generation_batch_size",
)


def method_name(args: TrainingConfig, config_class: type, method: Any) -> str:
    """Names a run's method. A user's own is named after the config that its trainer declares, or else after its class.

    A subclass of a config that is given to one of our trainers is no new method.
    """
    if not _is_ours(config_class):
        return config_class.__name__.removesuffix("Config") or config_class.__name__
    return _built_in_name(args) if _is_ours(type(method)) else type(method).__name__


def _built_in_name(args: TrainingConfig) -> str:
    return next(filter(_is_ours, type(args).__mro__)).__name__.removesuffix("Config")


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "trunkline"


def check_same_method(args: TrainingConfig, method: str, stored: dict[str, Any]) -> None:
    # A checkpoint without "identity" gives a user's method the name of the config that it derives from.
    names = [method] if "identity" in stored else [method, _built_in_name(args)]
    if stored.get("method", method) not in names:
        raise TrunklineError(
            f"The checkpoint was written by {stored['method']}, and this run is {method}. To train on from its "
            "weights, give the checkpoint's folder as the model, with a new output_dir and no resume_from_checkpoint."
        )


def check_same_run(
    args: TrainingConfig, fingerprint: str, tokens: Tokens, given: Provenance, stored: dict[str, Any]
) -> None:
    """Refuses what would make the stored state meaningless, and reports every other change."""
    old, new, before = stored["options"], args.to_dict(), _provenance(stored, given)
    ignored = {*vars(OutputOptions()), *vars(EvaluationOptions())}
    differing = [name for name, value in args.with_secrets().items() if not could_be(old.get(name, value), value)]
    changed = {name: f"{name} {old[name]!r} -> {new[name]!r}" for name in differing}
    if "optim" in changed:
        raise TrunklineError(f"A resume cannot change the optimizer ({changed['optim']}).")
    for name in ("beta", "init_kl_coef"):
        if name in changed and not (old[name] and new[name]) and isinstance(args, ReferenceOptions):
            raise TrunklineError(f"A resume cannot add or drop the reference policy ({changed[name]}).")
    if moved := changed_settings(before.reference, given.reference):
        raise TrunklineError(f"A resume cannot change the config of ref_model ({', '.join(moved)}).")
    if not args.ignore_data_skip:
        afresh = "or set ignore_data_skip=True to start the data afresh"
        if fingerprint != stored["data"]:
            raise TrunklineError(
                f"The data, tokenizer or template is not what the checkpoint was trained on. Restore it, {afresh}."
            )
        if moved := [changed[name] for name in _DATA_OPTIONS if name in changed]:
            raise TrunklineError(f"A resume cannot find its place after {', '.join(moved)}. Undo that, {afresh}.")
        if before.items != given.items:
            raise TrunklineError(
                f"A resume cannot find its place, because the same rows now give {given.items:,} examples and gave "
                f"{before.items:,}, after {', '.join(changed.values()) or 'some change'}. Undo that, {afresh}."
            )
        if change := tokens.change_since(stored.get("tokens")):
            since = [changed[name] for name in changed if name not in ignored] + tokens.upgrades(stored["tokens"])
            listed = f" Changed since the checkpoint: {', '.join(since)}." if since else ""
            raise TrunklineError(
                f"A resume would not train on the run's own tokens, because {change}.{listed} Restore the options, "
                f"the tools' signatures and docstrings, and the library versions, {afresh}."
            )
        held = stored["progress"]["method"].get("replay", {}).get("held")
        if held and (moved := [changed[name] for name in ("temperature", "generation_kwargs") if name in changed]):
            raise TrunklineError(f"The checkpoint holds a rollout from before {', '.join(moved)}. Undo that, {afresh}.")
        if resized := [changed.pop(name) for name in _SIZE_OPTIONS if name in changed]:
            notice(f"An update keeps its stored size in spite of {', '.join(resized)}. ignore_data_skip applies it.")
    if others := [change for name, change in changed.items() if name not in ignored]:
        notice(f"Resuming with changed options: {', '.join(others)}.")
    if differences := list(_differences(before, given)):
        warn(f"Resuming with {', and with '.join(differences)}.")


def why_best_is_void(args: TrainingConfig, given: Provenance, stored: dict[str, Any]) -> str | None:
    """Why later evaluations cannot be compared with the stored best, or None."""
    before, new = _provenance(stored, given), args.with_secrets()
    if before.held_out != given.held_out:
        return "the evaluation set has changed"
    if before.rewards.keys() != given.rewards.keys():
        return "the rewards have changed"
    names = ("metric_for_best_model", "greater_is_better", "reward_weights")
    differing = (name for name in names if not could_be(stored["options"].get(name), new.get(name)))
    return next((f"{name} has changed" for name in differing), None)


def _provenance(stored: dict[str, Any], given: Provenance) -> Provenance:
    return replace(given, **stored.get("provenance", {}))


def _differences(before: Provenance, given: Provenance) -> Iterator[str]:
    if list(before.rewards) != list(given.rewards):
        yield f"other rewards ({', '.join(before.rewards)} -> {', '.join(given.rewards)})"
    elif edited := [name for name, code in given.rewards.items() if code != before.rewards[name]]:
        yield f"changed code in the rewards ({', '.join(edited)})"
    if edited := [name for name, code in given.tools.items() if code != before.tools.get(name, code)]:
        yield f"changed code in the tools ({', '.join(edited)})"
    if before.columns != given.columns:
        yield "other values in the columns that the rewards read"
    if before.held_out != given.held_out:
        yield "another evaluation set"


def random_state(device: torch.device) -> dict[str, Any]:
    """Sampling has generators of its own. These serve dropout, reward functions and callbacks."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def part_ways(seed: int) -> None:
    """Gives each rank dropout of its own, once all have made the same new weights."""
    if distributed.rank():
        torch.manual_seed(int(np.random.default_rng([seed, distributed.rank()]).integers(2**63)))


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
