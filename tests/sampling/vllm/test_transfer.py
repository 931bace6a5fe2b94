"""The native transfer, against a mock server on loopback that dies at each stage. These need no vLLM."""

import threading
from types import SimpleNamespace

import pytest
import torch

from tests import tiny
from tests.sampling.vllm.servers import Proxy
from trunkline.errors import TrunklineError
from trunkline.sampling.vllm import transfer as wire
from trunkline.sampling.vllm.client import Client, Server
from trunkline.sampling.vllm.transfer import NativeTransfer

JOIN, UPDATE = "/init_weight_transfer_engine", "/update_weights"
STAGES = ["/weight_info", "/get_world_size", JOIN, "/start_weight_update", UPDATE, "/finish_weight_update"]


class Mock:
    """A server and its workers. As with NCCL, our side of a join or a broadcast waits until they have done theirs."""

    def __init__(self):
        self.over, self.wires, self.http = threading.Event(), [], Proxy(None)
        self.http.upset = self.answer
        self.restart()

    def answer(self, path, body):
        if (fault := self.fault.get(path)) == "hangs":
            return self.over.wait() and Proxy.DROP
        if not fault:
            self.turns[path].release()
        return fault or (200, {"weight_version": "default", "world_size": 1})

    def join(self, address, port, size, device):
        turns, joined = self.turns, SimpleNamespace(port=port, closed=False, received=[])
        self.wires.append(joined)
        turns[JOIN].acquire()
        joined.send = lambda tensors: turns[UPDATE].acquire() and joined.received.extend(tensors)
        joined.close = lambda: setattr(joined, "closed", True)
        return joined

    def restart(self):
        self.fault, self.turns = {}, {stage: threading.Semaphore(0) for stage in STAGES}


@pytest.fixture
def mock(monkeypatch):
    mock = Mock()
    monkeypatch.setitem(wire.WIRES, "mock", mock.join)
    yield mock
    mock.over.set()
    mock.http.stop()


def sender(mock, seconds):
    server, model = Server(Client(mock.http.url, seconds), None, "model", 0, "mock"), tiny.model()
    transfer = NativeTransfer(torch.float32, [server], 5000, seconds)
    transfer.prepare(SimpleNamespace(model=model, device=model.device), "stamp")
    return lambda: transfer.send([server], lambda function: function())


@pytest.mark.parametrize("fault", [Proxy.DROP, (500, {}), (400, {}), "hangs"], ids=["dies", "500", "400", "hangs"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_server_that_fails_at_any_stage_ends_the_wait_and_can_be_joined_again(mock, stage, fault):
    send, mock.fault = sender(mock, 2 if fault == "hangs" else 3600), {stage: fault}
    with pytest.raises(TrunklineError, match=f"{stage}|vllm_request_timeout=2"):
        send()
    assert all(one.closed for one in mock.wires) or stage == JOIN
    mock.restart()
    send()
    assert len(mock.wires[-1].received) == len(tiny.model().state_dict())
    assert stage not in (JOIN, UPDATE) or [one.port for one in mock.wires] == [5000, 5001]


@pytest.mark.parametrize("stage", [JOIN, UPDATE])
def test_workers_that_never_come_although_the_server_answers_are_given_up(mock, stage):
    mock.fault = {stage: (200, {})}
    with pytest.raises(TrunklineError, match="took over vllm_request_timeout=2 seconds"):
        sender(mock, 2)()


def test_a_fault_on_our_side_is_reported_without_waiting_for_the_server(mock, monkeypatch):
    def taken(*_):
        raise OSError("Address already in use")

    mock.fault = {JOIN: "hangs"}
    monkeypatch.setitem(wire.WIRES, "mock", taken)
    with pytest.raises(TrunklineError, match="transfer of weights to .* failed .*already in use"):
        sender(mock, 3600)()
