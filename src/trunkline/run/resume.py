"""What a resume checks and restores beside the weights: the options, the data and the random generators."""

import random
from typing import Any

import numpy as np
import torch

from trunkline import ranks
from trunkline.config.reference import ReferenceOptions
from trunkline.config.training import EvaluationOptions, OutputOptions, TrainingConfig
from trunkline.errors import TrunklineError
from trunkline.notices import notice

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


def check_same_run(args: TrainingConfig, fingerprint: str, stored: dict[str, Any]) -> None:
    """Refuses what would make the stored state meaningless, and reports every other change."""
    old, new = stored["options"], args.to_dict()
    ignored = {*vars(OutputOptions()), *vars(EvaluationOptions())}
    changed = {name: f"{name} {old[name]!r} -> {new[name]!r}" for name in new if old.get(name, new[name]) != new[name]}
    if "optim" in changed:
        raise TrunklineError(f"A resume cannot change the optimizer ({changed['optim']}).")
    for name in ("beta", "init_kl_coef"):
        if name in changed and not (old[name] and new[name]) and isinstance(args, ReferenceOptions):
            raise TrunklineError(f"A resume cannot add or drop the reference policy ({changed[name]}).")
    if not args.ignore_data_skip:
        afresh = "or set ignore_data_skip=True to start the data afresh"
        if fingerprint != stored["data"]:
            raise TrunklineError(
                f"The data, tokenizer or template is not what the checkpoint was trained on. Restore it, {afresh}."
            )
        if moved := [changed[name] for name in _DATA_OPTIONS if name in changed]:
            raise TrunklineError(f"A resume cannot find its place after {', '.join(moved)}. Undo that, {afresh}.")
        held = stored["progress"]["method"].get("replay", {}).get("held")
        if held and (moved := [changed[name] for name in ("temperature", "generation_kwargs") if name in changed]):
            raise TrunklineError(f"The checkpoint holds a rollout from before {', '.join(moved)}. Undo that, {afresh}.")
        if resized := [changed.pop(name) for name in _SIZE_OPTIONS if name in changed]:
            notice(f"An update keeps its stored size in spite of {', '.join(resized)}. ignore_data_skip applies it.")
    if others := [change for name, change in changed.items() if name not in ignored]:
        notice(f"Resuming with changed options: {', '.join(others)}.")


def random_state(device: torch.device) -> dict[str, Any]:
    """Sampling has generators of its own. These serve dropout, reward functions and callbacks."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def part_ways(seed: int) -> None:
    """Gives each rank dropout of its own, once all have made the same new weights."""
    if ranks.rank():
        torch.manual_seed(int(np.random.default_rng([seed, ranks.rank()]).integers(2**63)))


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
