"""Sends weights to vLLM servers in one of three ways: a model folder, an adapter folder or vLLM's native transfer."""

import shutil
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import httpx
import torch
from torch import Tensor

from trunkline import distributed
from trunkline.errors import TrunklineError, first_line
from trunkline.model.policy import Policy
from trunkline.model.precision import name_of
from trunkline.sampling.vllm import weights
from trunkline.sampling.vllm.backend import BackendError, on_first
from trunkline.sampling.vllm.client import Client, Server

T = TypeVar("T")
Lead = Callable[[Callable[[], Any]], Any]  # runs a function on the one rank that talks to the servers

# A stamp is the name of one version of the weights.
PREFIX = "trunkline-"  # starts every stamp, and so every adapter's name
UNTOUCHED = "default"  # the stamp of a server that still holds the weights that it started with
SHARED_FOLDER = "It must see vllm_sync_dir, by default output_dir, at the same path as the trainer."


class Transfer(Protocol):
    """One way of sending the weights to the servers."""

    collective: bool = False  # whether `send` needs every rank

    def prepare(self, policy: Policy, stamp: str) -> None:
        """Prepares a new version of the weights for sending. Every rank must call it, once for each version."""

    def send(self, servers: Sequence[Server], lead: Lead) -> None: ...

    def served_name(self, server: Server) -> str:
        return server.model

    def close(self) -> None:
        """Removes any files that were written."""


class FolderTransfer(Transfer):
    """Sends all weights through a folder. The latest version stays on disk, so any rank can restore a server alone."""

    def __init__(self, root: Path, dtype: torch.dtype) -> None:
        self.root, self.dtype = root, dtype
        self.folder: Path | None = None

    def prepare(self, policy: Policy, stamp: str) -> None:
        weights.write_weights(policy.model, self.dtype, self._new_folder(stamp))

    def send(self, servers: Sequence[Server], lead: Lead) -> None:
        lead(partial(_reload, servers, self.folder))

    def close(self) -> None:
        if self.folder and distributed.rank() == 0:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _new_folder(self, stamp: str) -> Path:
        self.close()
        self.folder = self.root / f".{stamp}"
        return self.folder


class AdapterTransfer(FolderTransfer):
    """Sends only the adapter, through a folder. Each version has its own name and path, so vLLM cannot mix them up."""

    def __init__(self, root: Path, dtype: torch.dtype, servers: Sequence[Server]) -> None:
        super().__init__(root, dtype)
        self.servers, self.name = servers, ""

    def prepare(self, policy: Policy, stamp: str) -> None:
        if not weights.is_quantised(policy.model):
            self._restore_base(policy.model, stamp)
        weights.write_adapter(policy, self._new_folder(stamp))
        self.name = stamp

    def send(self, servers: Sequence[Server], lead: Lead) -> None:
        for server in servers:
            lead(partial(self._load, server.client))

    def served_name(self, server: Server) -> str:
        return self.name

    def _restore_base(self, model: Any, stamp: str) -> None:
        """Sends the base weights to any server in which another run may have left its own weights."""
        ours = (UNTOUCHED, stamp.rpartition("-")[0] + "-")
        used = on_first(lambda: [not server.client.stamp().startswith(ours) for server in self.servers])
        if any(used):
            weights.write_weights(model, self.dtype, self._new_folder(f"{stamp}-base"), adapted=False)
            super().send([server for server, on in zip(self.servers, used, strict=True) if on], on_first)

    def _load(self, client: Client) -> None:
        names = _adapters(client)
        for name in set(names) - {self.name}:
            with suppress(TrunklineError):  # another rank may have unloaded it already
                client.post("/v1/unload_lora_adapter", lora_name=name)
        try:
            if self.name not in names:
                client.post("/v1/load_lora_adapter", lora_name=self.name, lora_path=str(self.folder))
        except TrunklineError as error:
            if self.name not in _adapters(client):
                raise BackendError(f"{error} {SHARED_FOLDER}") from None


def _adapters(client: Client) -> list[str]:
    return [card["id"] for card in client.get("/v1/models")["data"] if card["parent"] and card["id"].startswith(PREFIX)]


def _reload(servers: Sequence[Server], folder: Path | None) -> None:
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    try:
        for loading in [server.client.start_post("/collective_rpc", **body) for server in servers]:
            loading.result()
    except BackendError as error:
        raise BackendError(f"{error} {SHARED_FOLDER}") from None


class Wire(Protocol):
    """A channel that broadcasts tensors to a server's workers.

    Creating a wire and sending both block until the workers have done their part, and for ever if they have died.
    """

    def send(self, tensors: Sequence[Tensor]) -> None: ...

    def close(self) -> None:
        """Closes the channel, and aborts a `send` that is running on another thread."""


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
        self._group.destroy()  # aborts the group, and waits at most five seconds


WIRES: dict[str, Callable[[str, int, int, torch.device], Wire]] = {"nccl": NcclWire}  # by the name of vLLM's backend


def alongside(request: Future[Any], work: Callable[[], T], seconds: float, server: str) -> T:
    """Runs `work`, the trainer's side of `request`, on a thread. Raises if either fails or `seconds` have passed."""
    ours: Future[T] = Future()

    def run() -> None:
        try:
            ours.set_result(work())
        except Exception as error:
            ours.set_exception(error)

    # An executor is not used, because Python would wait for its thread at exit.
    threading.Thread(target=run, name="trunkline-wire", daemon=True).start()
    try:
        done, _ = futures.wait([request, ours], seconds, futures.FIRST_EXCEPTION)
        if request in done:
            request.result()
        if ours in done and (error := ours.exception()):
            if isinstance(error, TrunklineError):
                raise error
            raise BackendError(f"The transfer of weights to {server} failed ({first_line(error)}).") from error
        if len(done) < 2:
            raise BackendError(
                f"The transfer of weights to {server} took over vllm_request_timeout={seconds:g} seconds."
            )
        return ours.result()
    finally:
        request.cancel()


class NativeTransfer(Transfer):
    """Sends all weights through a process group of rank 0 and each server's workers. HTTP sends the tensors' names."""

    collective = True

    def __init__(self, dtype: torch.dtype, servers: Sequence[Server], first_port: int, seconds: float) -> None:
        self.dtype, self._seconds = dtype, seconds
        self.model, self._device = None, torch.device("cpu")  # set by `prepare`
        self._ports = {server: port for port, server in enumerate(servers, first_port)}
        self._groups: dict[Server, Wire] = {}
        self._stamps: set[str] = set()

    def prepare(self, policy: Policy, stamp: str) -> None:
        self.model, self._device = policy.model, policy.device
        self._stamps.add(stamp)

    def send(self, servers: Sequence[Server], lead: Lead) -> None:
        try:
            for server in servers:
                lead(partial(self._start, server))
            for chunk in weights.chunks(self.model, self.dtype):
                lead(partial(self._send_chunk, servers, chunk))
            lead(lambda: [server.client.post("/finish_weight_update") for server in servers])
        except BaseException:
            for server in servers:  # a group that failed half way is out of sync
                self._leave(server)
            raise

    def close(self) -> None:
        """Does nothing: no files were written, and a later run reuses the groups."""

    def _start(self, server: Server) -> None:
        client = server.client
        if client.stamp() not in self._stamps or server not in self._groups:
            self._leave(server)
            self._groups[server] = self._join(server)
        try:
            client.post("/start_weight_update")
        except BackendError:
            client.post("/finish_weight_update")  # an interrupted update is still open
            client.post("/start_weight_update")

    def _join(self, server: Server) -> Wire:
        client, port = server.client, self._ports[server]
        address, size = _address_towards(client.url), 1 + client.get("/get_world_size")["world_size"]
        info = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": size, "packed": False}
        joining = client.start_post("/init_weight_transfer_engine", init_info=info)  # each side waits for the other
        return self._alongside(
            server, joining, partial(WIRES[str(server.transport)], address, port, size, self._device)
        )

    def _leave(self, server: Server) -> None:
        if wire := self._groups.pop(server, None):  # closing frees the port
            wire.close()

    def _send_chunk(self, servers: Sequence[Server], chunk: weights.Chunk) -> None:
        info = {
            "names": list(chunk),
            "dtype_names": [name_of(tensor.dtype) for tensor in chunk.values()],
            "shapes": [list(tensor.shape) for tensor in chunk.values()],
        }
        for server in servers:
            receiving = server.client.start_post("/update_weights", update_info=info)
            send = partial(self._groups[server].send, list(chunk.values()))
            self._alongside(server, receiving, send)

    def _alongside(self, server: Server, request: Future[Any], work: Callable[[], T]) -> T:
        try:
            return alongside(request, work, self._seconds, server.client.name)
        except BaseException:
            self._ports[server] += len(self._ports)  # the abandoned thread may still hold the port
            raise


def _address_towards(url: str) -> str:
    """Returns this machine's address on the route to a server, without sending anything."""
    family, kind, _, _, address = socket.getaddrinfo(httpx.URL(url).host, 80, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
