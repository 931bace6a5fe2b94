"""What the benchmarks share: the model, the device, its clock and its memory, and a process for each measurement."""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch

from trunkline.run.meter import peak_bytes

T = TypeVar("T")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LIBRARIES = ("trunkline", "trl")
# Options of every training run, in either library.
PLAIN = {
    "bf16": False,
    "gradient_checkpointing": False,
    "use_cpu": DEVICE.type == "cpu",
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a Hub name or a folder")
    return parser


def clock() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb() -> float:
    return peak_bytes(DEVICE) / 1e9


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in a new process, which has its own peak of memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_row(*cells: Any, header: bool = False) -> None:
    """A line of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|--:" * len(cells) + "|" if header else ""), flush=True)
