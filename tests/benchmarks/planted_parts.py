"""Runs `benchmarks.gpu` with parts in front of its own that go wrong in every way."""

import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu import run
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.parts import Part, all_parts, run_tests

TESTS = """
import pytest
@pytest.fixture
def broken():
    yield
    raise OSError
def test_passes(): pass
def test_fails(): assert False
def test_fails_in_teardown(broken): pass
def test_skips(): pytest.skip("planted")
"""


def fail(error):
    raise error


def hang():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path("child.pid").write_text(str(child.pid))
    time.sleep(600)


def crash():
    os.kill(os.getpid(), signal.SIGKILL)  # as the system does when its memory runs out


def planted():
    Path("test_planted.py").write_text(TESTS)
    no_memory = partial(fail, torch.OutOfMemoryError("planted"))
    return [
        Part("raises", [partial(fail, ValueError("planted | <b>")), int], 0.1),
        Part("hangs", [hang], 0.004),
        Part("crashes", [crash], 0.1),
        Part("never fits", [no_memory, no_memory], 0.1),
        Part("fits at last", [no_memory, int, crash], 0.1),
        Part("needs what failed", [int], 0.1, needs="raises"),
        Part("some tests fail", [partial(run_tests, Path("test_planted.py"), 2)], 0.1),
        Part("copies the report", [partial(shutil.copy, "gpu-report.md", "copy.md")], 0.1),
    ]


if __name__ == "__main__":
    run.all_parts = lambda *arguments: [*planted(), *all_parts(*arguments)]
    sys.exit(main())
