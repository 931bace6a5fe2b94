"""The process that compares symbolic answers."""

import contextlib
import math
import subprocess
import sys

import psutil
import pytest

from trunkline.rewards import accuracy, accuracy_reward, cosine
from trunkline.rewards.answers import verifier

ENDLESS = r"\boxed{9^{9^{9^{9}}}}"
ROOT = ([r"\sqrt{4}", r"\sqrt{9}"], ["2", "2"])


def test_a_time_out_is_nan_and_is_counted_and_the_next_check_works():
    logged = {}
    scores = accuracy([ENDLESS, "2"], ["2", "2"], accuracy_timeout=0.3, log_metric=logged.__setitem__)
    assert scores == pytest.approx([math.nan, 1], nan_ok=True)
    assert logged == {"rewards/accuracy/timeouts": 1}
    assert accuracy(*ROOT) == [1, 0]


def test_cosine_passes_a_time_out_on():
    assert math.isnan(cosine([ENDLESS], ["2"], [[1]], cosine_max_len=4, accuracy_timeout=0.1)[0])


def test_a_killed_worker_is_replaced():
    accuracy(*ROOT)
    verifier._verifier.worker.process.kill()
    assert accuracy(*ROOT) == [1, 0]


@pytest.mark.parametrize(
    "wrapper", ["{}", r"\boxed{{{}}}", r"\boxed{{\text{{{}}}}}", r"\boxed{{\operatorname{{{}}}(1)}}"]
)
def test_python_in_an_answer_is_not_run(wrapper, tmp_path):
    text = wrapper.format(f"open({str(tmp_path / 'ran')!r},'w')")
    assert verifier.ask("equal", "x+1", text, 30) is False
    assert accuracy([text], ["x+1"]) == accuracy_reward([text], ["$x+1$"]) == [0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("busy", [False, True])
def test_the_worker_runs_no_user_script_and_ends_with_a_killed_parent(busy, tmp_path):
    (tmp_path / "train.py").write_text(f"""
import json, os
from trunkline.rewards.answers import verifier
open("runs", "a").write("once")
verifier.ask("equal", "1", "1", 30)
worker = verifier._verifier.worker.process
if {busy}:
    request = dict(task="equal", gold="2", answer="9^{{9^{{9^9}}}}", seconds=0.1)
    worker.stdin.write(json.dumps(request).encode() + b"\\n")
print(worker.pid, flush=True)
os._exit(0)
""")
    pid = int(subprocess.check_output([sys.executable, "train.py"]))
    assert (tmp_path / "runs").read_text() == "once"
    assert any(has_ended(pid) for _ in range(300))


def has_ended(pid):
    try:
        process = psutil.Process(pid)
        with contextlib.suppress(psutil.TimeoutExpired):
            process.wait(0.1)
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
