"""Tests trunkline on a GPU, times it against TRL, and writes one report. It needs no network."""

import argparse
import os
import signal
import sys
import time
from importlib.util import find_spec
from multiprocessing import forkserver
from pathlib import Path

ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking whether there is a GPU then leaves CUDA usable after a fork
}
# The process that the parts are forked from imports these once. None of them starts CUDA, which TRL's imports can do.
PRELOADED = ["benchmarks.gpu.parts", "transformers.trainer"]
PRELOADED_WITHOUT_GPU = ["trl.trainer.grpo_trainer", "deepspeed"]  # accelerate imports the second if it is installed
NEEDED = ("torch", "transformers", "datasets", "peft", "psutil", "pydantic", "trunkline")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help="run only the parts with one of these words in their name")
    parser.add_argument("--minutes", type=float, default=9.5, help="the time limit (default: 9.5)")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="default: gpu-report.md")
    parser.add_argument("--small", action="store_true", help="use tiny models, and the CPU if there is no GPU")
    parser.add_argument(
        "--precision", choices=["fp32", "bf16", "fp16"], help="default: bf16 on a GPU that has it, and else fp16"
    )
    options = parser.parse_args()
    if not 0 < options.minutes <= 24 * 60:
        parser.error(f"--minutes must be above 0 and at most a day, and it is {options.minutes:g}")
    if missing := [name for name in NEEDED if not find_spec(name)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}. Without PYTHON=, make installs what is needed.")
    return options


def main() -> int:
    start, options = time.monotonic(), parse()
    os.environ.update(ENVIRONMENT)
    # TRL would spread a model over all the cards that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    import torch

    if not (options.small or torch.cuda.is_available()):
        print(
            f"torch {torch.__version__} finds no CUDA GPU. "
            "'make gpu ARGS=--small' runs the same parts with tiny models on the CPU.",
            file=sys.stderr,
        )
        return 2
    try:
        if torch.cuda.is_available():
            torch.cuda.init()
    except RuntimeError as error:  # such as a driver that is too old for this torch
        print(f"torch {torch.__version__} cannot use the GPU: {error}", file=sys.stderr)
        return 2
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part and the models are removed
    forkserver.set_forkserver_preload(PRELOADED + ([] if torch.cuda.is_available() else PRELOADED_WITHOUT_GPU))
    forkserver.ensure_running()  # the fork server and this process then import in parallel
    from benchmarks.gpu.run import run

    return run(options, start)


if __name__ == "__main__":
    sys.exit(main())
