"""Starts real ranks on loopback, and compares what they wrote with what one process wrote."""

import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.runs import lines

ROOT = Path(__file__).parents[2]


def zero(stage, **more):
    """As the usual files have it."""
    auto = dict.fromkeys(["train_batch_size", "gradient_accumulation_steps", "gradient_clipping"], "auto")
    buckets = {"reduce_bucket_size": "auto"} | ({"stage3_param_persistence_threshold": "auto"} if stage == 3 else {})
    return {
        "deepspeed": {"zero_optimization": {"stage": stage, **buckets, **more}, "bf16": {"enabled": "auto"}, **auto}
    }


ENGINES = {"one": {}, "ddp": {}, "fsdp": {"fsdp": "full_shard"}, "zero2": zero(2), "zero3": zero(3)}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(folder, **more):
    own = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src")]),
        "GLOO_SOCKET_IFNAME": "lo",
        "TRUNKLINE_CACHE": str(folder / "cache"),
    }
    return os.environ | own | {name: str(value) for name, value in more.items()}


def worker(*jobs):
    return ["-m", "tests.distributed.worker", json.dumps(jobs, default=str)]


def torchrun(arguments, folder, count=2):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(count), "--master-addr", "127.0.0.1"]
    return run([*launcher, "--master-port", str(free_port()), *arguments], folder)


@functools.cache
def _parent_of_ranks():
    """It ends with its standard input, and so with this process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    return subprocess.Popen(
        [sys.executable, "-m", "tests.distributed.worker"], env=environment(ROOT), cwd=ROOT, **pipes
    )


def forked(jobs, folder, count=2, log="ranks", supervised=True):
    """Ranks with the variables that torchrun gives them. `codes` are their exit codes, None for one that was ended."""
    variables = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    request = {"count": count, "supervised": supervised, "folder": folder, "log": log, "jobs": jobs}
    parent = _parent_of_ranks()
    request["variables"] = environment(folder, **variables)
    print(json.dumps(request, default=str), file=parent.stdin, flush=True)
    codes = json.loads(parent.stdout.readline())
    said = "".join((folder / f"{log}.{rank}.log").read_text()[-3000:] for rank in range(count))
    return SimpleNamespace(codes=codes, returncode=int(codes != [0] * count), stderr=said)


def run(arguments, folder):
    return subprocess.run(
        [sys.executable, *arguments], env=environment(folder), cwd=folder, capture_output=True, text=True, timeout=600
    )


def succeeded(process):
    assert process.returncode == 0, process.stderr[-6000:]
    return process


def tensors(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def reported(folder, name, rank):
    return json.loads((folder / f"{name}.{rank}.json").read_text())


def assert_same_run(ours, theirs, after=0):
    """The same weights, and `after` that step the same sampled tokens and metrics."""
    got, expected = tensors(ours / "model"), tensors(theirs / "model")
    assert expected and got.keys() == expected.keys()
    torch.testing.assert_close(got, expected, atol=2e-6, rtol=1e-5)

    def later(folder, name):
        return [line for line in lines(folder / name) if line["step"] > after]

    if (theirs / "completions.jsonl").exists() and (said := later(theirs, "completions.jsonl")):
        assert [line["completion"] for line in later(ours, "completions.jsonl")] == [s["completion"] for s in said]
    for mine, other in zip(later(ours, "metrics.jsonl"), later(theirs, "metrics.jsonl"), strict=True):
        assert _results(mine) == pytest.approx(_results(other), abs=2e-5, rel=2e-4)


def _results(line):
    return {name: value for name, value in line.items() if not any(word in name for word in ("time", "perf/"))}
