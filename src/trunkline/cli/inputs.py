"""The flags that a training command takes beside its config: the model, the data, an adapter and the launcher's."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from glob import has_magic
from pathlib import Path
from typing import Any, ClassVar

from trunkline._util.redact import redact
from trunkline.cli.flags import parse, read_options, typed
from trunkline.config.idle import RunFacts, warn_idle
from trunkline.config.model import AdapterOptions, LoadingOptions
from trunkline.config.options import OneOrMore, Options, PathText, UnsupportedOption, option
from trunkline.config.preference import RewardConfig
from trunkline.config.script import SCRIPT, DatasetMixtureConfig
from trunkline.config.sft import SFTConfig
from trunkline.config.training import TrainingConfig
from trunkline.config.unsupported_options import ONE_PASS, no_effect, refused
from trunkline.errors import TrunklineError

_WHY = "a command starts no ranks; the error gives the torchrun or accelerate launch line that does"
LAUNCH = {
    **refused(_WHY, num_processes=1, num_machines=1, accelerate_config=None, config_file=None, mixed_precision="no"),
    **refused(_WHY, multi_gpu=False, use_deepspeed=False, use_fsdp=False, same_network=False, gpu_ids="all"),
    **refused(_WHY, machine_rank=None, main_process_ip=None, main_process_port=None, rdzv_backend=None, rdzv_conf=None),
    **refused(_WHY, max_restarts=None, monitor_interval=None, num_cpu_threads_per_process=None, zero_stage=None),
    **refused(_WHY, gradient_clipping=None, cpu=False),
}
_OF_AN_ENGINE = re.compile(r"(fsdp|deepspeed|zero3|offload|dynamo)_\w+")
# TRL's named Accelerate configs, as options of trunkline's own. All ask for bf16, and all but the first for 8 ranks.
PRESETS: dict[str, dict[str, Any]] = {
    "single_gpu": {},
    "multi_gpu": {},
    "fsdp1": {"fsdp": "full_shard"},
    "fsdp2": {"fsdp": "full_shard"},
    **{f"zero{stage}": {"deepspeed": {"zero_optimization": {"stage": stage}}} for stage in (1, 2, 3)},
}


def refuse_launch(argv: Sequence[str], command: str, own: Sequence[str]) -> None:
    """`own` are the names of the command's options."""
    file, in_file, flags = "", dict[str, Any](), dict[str, Any]()
    with suppress(TrunklineError):  # which the parser then reports
        file, flags = typed(argv)
        in_file = read_options(Path(file)) if file else {}
    asked = {
        name: value
        for name, value in (in_file | flags).items()
        if (not LAUNCH[name].accepts(value) if name in LAUNCH else name not in own and _OF_AN_ENGINE.fullmatch(name))
    }
    if not asked:
        return
    rest = {name: redact(value, name) for name, value in flags.items() if name not in asked}
    listed = ", ".join(name for name in asked if name in in_file)
    raise TrunklineError(
        f"{', '.join(asked)} cannot be honoured: trunkline {command} starts no ranks itself. "
        + (f"Take {listed} out of {file}, and run:" if listed else "Run:")
        + f"\n  {_line(asked, command, ({'config': file} if file else {}) | rest)}"
    )


def _line(asked: dict[str, Any], command: str, options: dict[str, Any]) -> str:
    launch = dict(asked)
    if (name := str(launch.pop("accelerate_config", ""))) in PRESETS and not Path(name).is_file():
        options = {"bf16": True, **PRESETS[name]} | options
        launch = launch if name == "single_gpu" else {"num_processes": 8} | launch
    elif name:
        launch = {"config_file": name} | launch
    if launch.keys() - {"num_processes"}:
        start = ["accelerate", "launch", *_words(launch), "-m"]
    else:
        start = ["torchrun", "--nproc-per-node", str(launch["num_processes"]), "-m"] if launch else []
    return shlex.join([*start, "trunkline", command, *_words(options)])


def _words(options: dict[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [f"--{name}", *(one if isinstance(one, str) else json.dumps(one) for one in values)]
    return words


# Keys of the alignment handbook's and open-r1's recipes, which their own scripts read.
_RECIPES = {
    **refused("write the mixture as datasets, with a path for each", dataset_mixer=None, dataset_mixture=None),
    **refused("use dataset_train_split, dataset_test_split, dataset_config", dataset_splits=None, dataset_configs=None),
    **refused("save the template to a file, and name it in chat_template_path", chat_template=None),
    **refused("put the system message in the rows, or in a column system", system_prompt=None),
    **refused("rename that column with columns, as in problem=prompt", dataset_prompt_column="prompt"),
    **refused("use attn_implementation", use_flash_attention_2=False),
    **no_effect(ONE_PASS, preprocessing_num_workers=None),
}


@dataclass(kw_only=True)
class AdapterInputs(AdapterOptions):
    """LoRA, in a command"""

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        for field in fields(AdapterOptions):
            if self.use_peft is None and getattr(self, field.name) != field.default:  # false turns them off on purpose
                yield f"{field.name} is set, but use_peft is not."


@dataclass(kw_only=True)
class Inputs(DatasetMixtureConfig, LoadingOptions, AdapterInputs):
    """Model and data"""

    aliases: ClassVar[dict[str, str]] = {
        "model_name_or_path": "model",
        "dataset_name": "dataset",
        "val_dataset": "eval_dataset",
    }
    unsupported: ClassVar[dict[str, UnsupportedOption]] = SCRIPT | LAUNCH | _RECIPES

    model: PathText | None = option(None, "A Hub name or a folder. Required.")
    dataset: OneOrMore[PathText] | None = option(None, "Files, folders, globs or Hub names, mixed. Required.")
    eval_dataset: OneOrMore[PathText] | None = option(None, "The same. By default the test split of dataset.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.model:
            yield "--model is required."
        if bool(self.dataset) == bool(self.datasets):
            yield "dataset and datasets are both given. Give one." if self.dataset else "--dataset is required."
        if self.test_split_size and self.eval_dataset:
            yield "test_split_size and eval_dataset are both given. Give one."
        if (self.load_in_4bit or self.load_in_8bit) and not self.use_peft:
            yield "A quantised model's own weights cannot be trained. Add --use_peft."

    def apply_to(self, config: TrainingConfig) -> None:
        if self.lora_task_type == "SEQ_CLS" and not isinstance(config, RewardConfig):
            raise TrunklineError("lora_task_type='SEQ_CLS' is for trunkline reward. Leave it out.")
        if (self.eval_dataset or self.test_split_size) and config.as_given("eval_strategy") is None:
            config.eval_strategy = config.held_out_strategy  # in a command, nothing else would read those rows
        warn_idle(self.idle_options(RunFacts(uses_dropout=isinstance(config, SFTConfig))))
        given = {"dtype": self.dtype, "attn_implementation": self.attn_implementation, "revision": self.model_revision}
        for name in (name for name, value in given.items() if value):
            if (other := (config.model_init_kwargs or {}).get(name)) not in (None, given[name]):
                raise TrunklineError(f"{name} is {given[name]!r}, and in model_init_kwargs {other!r}. Give one.")
            config.model_init_kwargs = (config.model_init_kwargs or {}) | {name: given[name]}

    def sources(self, config: TrainingConfig) -> tuple[Any, Any]:
        """The trainer's `train_dataset` and `eval_dataset`."""
        if self.datasets:
            return self._mixture(config)
        evaluates = config.eval_strategy != "no" or config.eval_on_start
        if self.eval_dataset or config.eval_fraction or not evaluates:
            return self.dataset, self.eval_dataset
        names = [re.sub(r"#\d+$", "", name) for name in self.dataset or ()]
        paths = map(os.path.expanduser, names)
        if any(has_magic(path) or (os.path.exists(path) and not os.path.isdir(path)) for path in paths):
            return self.dataset, None  # a file has no splits
        config.dataset_test_split = config.dataset_test_split or "test"  # or a folder with none would be read whole
        return self.dataset, names

    def trainer_arguments(self, config: TrainingConfig) -> dict[str, Any]:
        self.apply_to(config)
        model = {"peft_config": self.peft_config(), "quantization_config": self.quantization_config()}
        train, held_out = self.sources(config)
        return {"model": self.model, "args": config, "train_dataset": train, "eval_dataset": held_out, **model}

    def _mixture(self, config: TrainingConfig) -> tuple[Any, Any]:
        from trunkline.data.sources.hub import get_dataset

        if config.dataset_config or config.dataset_streaming or config.dataset_split not in (None, "train"):
            raise TrunklineError(
                "dataset_config, dataset_train_split and dataset_streaming do not apply to datasets. Use name and "
                "split in each entry, and streaming."
            )
        splits = get_dataset(self)
        return splits["train"], splits.get("test", self.eval_dataset)


def parse_run(argv: Sequence[str], command: str, summary: str, *classes: type[Options]) -> list[Any]:
    """As `parse`, for a command that `trl` would start ranks for."""
    refuse_launch(argv, command, [name for cls in classes for name in cls.names()])
    return parse(argv, command, summary, classes)
