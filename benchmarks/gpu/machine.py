"""Describes the machine for the report. Only `use_device` takes memory on the GPU."""

import platform
import subprocess
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil
import torch

import trunkline
from benchmarks.common import DEVICE

# The last two give the hybrid model faster layers, in both libraries.
PACKAGES = ("torch", "triton", "transformers", "peft", "accelerate", "trl", "flash-linear-attention", "causal-conv1d")


def use_device() -> float:
    return float(torch.ones(2, device=DEVICE).sum())


def precision() -> str:
    if DEVICE.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def total_bytes() -> int:
    return torch.cuda.get_device_properties(DEVICE).total_memory if DEVICE.type == "cuda" else 0


def facts() -> dict[str, str]:
    commit = _output("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty")
    return {
        "Date": time.strftime("%Y-%m-%d"),
        "Machine": f"{platform.platform()}, {psutil.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB",
        **(_card() if DEVICE.type == "cuda" else {"GPU": "none, so this ran on the CPU"}),
        "trunkline": f"{trunkline.__version__}, commit {commit}",
        "Python": platform.python_version(),
        **{name: _version(name) for name in PACKAGES},
    }


def _card() -> dict[str, str]:
    card = torch.cuda.get_device_properties(DEVICE)
    query = "nvidia-smi", "--format=csv,noheader"
    return {
        "GPU": f"{card.name}, {card.total_memory / 1e9:.1f} GB, compute capability {card.major}.{card.minor}",
        "Driver": _output(*query, "--query-gpu=driver_version", "--id=0"),
        "GPU memory in use before the run": _output(*query, "--query-gpu=memory.used"),
        "CUDA": str(torch.version.cuda),
    }


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _output(*command: str) -> str:
    try:
        return ", ".join(
            subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=10).splitlines()
        )
    except (OSError, subprocess.SubprocessError):
        return "unknown"
