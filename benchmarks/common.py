"""Helpers for all benchmarks: the model, the device, its clock and memory, and a process for each measurement."""

import argparse
import faulthandler
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from trunkline.errors import first_line
from trunkline.model.memory import is_out_of_memory
from trunkline.train.meter import peak_bytes

T = TypeVar("T")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LIBRARIES = ("trunkline", "trl")
PRECISIONS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
GRACE = 5  # seconds that a process gets to end, before it is killed
# Options of every training run, in either library.
PLAIN = {
    "bf16": False,
    "gradient_checkpointing": False,
    "use_cpu": DEVICE.type == "cpu",
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}


class ProcessError(Exception):
    """A function in a separate process raised an error, crashed or ran out of time."""


class OutOfMemory(ProcessError):
    pass


class OutOfTime(ProcessError):
    pass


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


def apart(
    function: Callable[..., T],
    *arguments: Any,
    seconds: float | None = None,
    log: Path | None = None,
    start_method: str = "spawn",
) -> T:
    """Calls `function` in a new process, so that it has its own memory peak. Its output is appended to `log`."""
    context = multiprocessing.get_context(start_method)
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(writer, log, function, arguments))
    process.start()
    writer.close()
    try:
        if not reader.poll(seconds):
            raise OutOfTime(f"It was stopped after {seconds:.0f} s.")
        answer = reader.recv()
        process.join(None if seconds is None else GRACE)
    except EOFError:
        process.join(GRACE)
        code = process.exitcode or 0
        cause = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
        raise ProcessError(f"Its process ended with {cause}.") from None
    finally:
        reader.close()
        _stop(process)
    if isinstance(answer, ProcessError):
        raise answer
    return answer


def _answer(writer: Connection, log: Path | None, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if log:
        with log.open("a") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        sys.stdout.reconfigure(line_buffering=True)
    # A process that crashes or is stopped prints where it was, even while pytest captures its output.
    stderr = os.dup(sys.stderr.fileno())
    faulthandler.enable(stderr, all_threads=False)
    faulthandler.register(signal.SIGTERM, stderr, all_threads=False, chain=True)
    try:
        writer.send(function(*arguments))
    except Exception as error:
        traceback.print_exc()
        kind = OutOfMemory if is_out_of_memory(error) else ProcessError
        writer.send(kind(f"It raised {first_line(error)}"))


def _stop(process: Any) -> None:
    """Ends the process and its children, such as the compiler's workers."""
    if not process.is_alive():
        return
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
    process.terminate()
    process.join(GRACE)
    process.kill()
    process.join(GRACE)


def print_row(*cells: Any, header: bool = False) -> None:
    """Prints one line of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n" + "|--:" * len(cells) + "|" if header else ""), flush=True)
