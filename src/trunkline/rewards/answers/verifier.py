"""Runs symbolic maths in a worker process, which any thread can use and which is killed if it takes too long."""

import atexit
import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

from trunkline.errors import TrunklineError

START_SECONDS = 120.0  # the time to import sympy does not count towards any comparison's limit


class Undecided(Exception):
    """The comparison ran out of time or memory, or the worker died during it."""


class _Died(Undecided):
    pass


class _Waited(threading.local):
    """The time that this thread has waited for replies. Starting the worker and queueing for it do not count."""

    seconds = 0.0


class Budget:
    """A time limit that a series of requests share."""

    def __init__(self, seconds: float) -> None:
        self._end = _waited.seconds + seconds

    def ask(self, task: str, gold: str, answer: str) -> Any:
        if _waited.seconds >= self._end:
            raise Undecided
        return ask(task, gold, answer, self._end - _waited.seconds)


class _Worker:
    def __init__(self) -> None:
        # The worker is run by path, so that it imports neither the user's __main__ nor trunkline. It has its own
        # session, so that Ctrl-C does not reach it.
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)},
            bufsize=0,
            start_new_session=True,
        )
        self.is_ready = False
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[self.process.stdout], name="trunkline-maths", daemon=True).start()

    def ask(self, request: dict[str, Any]) -> Any:
        if not self.is_ready:
            self._await_start()
        assert self.process.stdin
        unsent = memoryview(json.dumps(request).encode() + b"\n")
        try:
            while unsent:
                unsent = unsent[self.process.stdin.write(unsent) :]
        except OSError as error:
            raise _Died from error
        start = time.monotonic()
        reply = self._receive(request["seconds"])
        _waited.seconds += time.monotonic() - start
        return reply

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        assert self.process.stdin
        self.process.stdin.close()

    def _await_start(self) -> None:
        if problem := self._receive(START_SECONDS):
            raise TrunklineError(
                f"math-verify, which compares symbolic answers, cannot start: {problem}. Reinstall it."
            )
        self.is_ready = True

    def _receive(self, seconds: float) -> Any:
        try:
            line = self._lines.get(timeout=seconds)
        except queue.Empty:
            raise Undecided from None
        if not line.endswith(b"\n"):
            raise _Died
        return json.loads(line)

    def _listen(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                self._lines.put(line)
        self._lines.put(b"")


class _Verifier:
    """Manages one worker, which is started on first use and restarted after any failed request."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.Lock()
        self.worker: _Worker | None = None

    def ask(self, task: str, gold: str, answer: str, seconds: float) -> Any:
        request = {"task": task, "gold": gold, "answer": answer, "seconds": seconds}
        with self.lock:
            with contextlib.suppress(_Died):  # something else may have killed the worker, so retry once with a new one
                return self._ask_once(request)
            return self._ask_once(request)

    def stop(self) -> None:
        worker, self.worker = self.worker, None
        if worker:
            worker.stop()

    def _ask_once(self, request: dict[str, Any]) -> Any:
        self.worker = self.worker or _Worker()
        try:
            return self.worker.ask(request)
        except BaseException:  # also on Ctrl-C, or the late reply would answer the next request
            self.stop()
            raise


_waited = _Waited()
_verifier = _Verifier()
ask = _verifier.ask
atexit.register(_verifier.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_verifier.forget)
