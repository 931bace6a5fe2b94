"""The group that carries tensors to a server's workers, and the bound on waiting for it."""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from trunkline.errors import TrunklineError, first_line
from trunkline.sampling.vllm.backend import Trouble

T = TypeVar("T")


class Wire(Protocol):
    """Making one, and sending, both block until the workers have done their part, and for ever if those have died."""

    def send(self, tensors: Sequence[Tensor]) -> None: ...

    def close(self) -> None:
        """Also ends a `send` that is under way on another thread."""


class NcclWire:
    def __init__(self, address: str, port: int, size: int, device: torch.device) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        with torch.cuda.device(device):  # a new thread starts on the first GPU
            self._group = trainer_init({"master_address": address, "master_port": port, "world_size": size})
        if self._group.disabled:  # it would drop each broadcast, and leave the workers waiting
            raise TrunklineError("vLLM could not load NCCL in the trainer. Set vllm_weight_sync='folder'.")
        # A broadcast that never ends blocks its stream, and the trainer needs its own to save a checkpoint.
        self._stream = torch.cuda.Stream(device)

    def send(self, tensors: Sequence[Tensor]) -> None:
        device = self._stream.device
        with torch.cuda.device(device):
            tensors = [tensor.to(device) for tensor in tensors]
            torch.cuda.synchronize(device)
            for tensor in tensors:
                self._group.broadcast(tensor, src=0, stream=self._stream)
            self._stream.synchronize()

    def close(self) -> None:
        self._group.destroy()  # which aborts, and waits at most five seconds


WIRES: dict[str, Callable[[str, int, int, torch.device], Wire]] = {"nccl": NcclWire}  # by the name of vLLM's backend


def alongside(request: Future[Any], work: Callable[[], T], seconds: float, server: str) -> T:
    """Runs `work`, which is our side of `request`, and gives it up as soon as that fails or `seconds` have passed."""
    ours: Future[T] = Future()

    def run() -> None:
        try:
            ours.set_result(work())
        except Exception as error:
            ours.set_exception(error)

    threading.Thread(target=run, name="trunkline-wire", daemon=True).start()  # an executor's would be awaited at exit
    try:
        done, _ = futures.wait([request, ours], seconds, futures.FIRST_EXCEPTION)
        if request in done:
            request.result()
        if ours in done and (error := ours.exception()):
            if isinstance(error, TrunklineError):
                raise error
            raise Trouble(f"The transfer of weights to {server} failed ({first_line(error)}).") from error
        if len(done) < 2:
            raise Trouble(f"The transfer of weights to {server} took over vllm_request_timeout={seconds:g} seconds.")
        return ours.result()
    finally:
        request.cancel()
