"""Refuses the launcher flags that TRL's commands take, and prints the torchrun or accelerate line to run instead."""

import json
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trunkline._util.redact import redact
from trunkline.cli.flags import read_options, typed
from trunkline.config.unsupported_options import refused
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
