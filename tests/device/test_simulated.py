"""The simulated device itself: each check fails on a planted fault, and each count is as worked out by hand."""

import copy

import numpy as np
import pytest
import torch

from tests.device.simulated import T4, simulated


def ones(kind="cuda"):
    return torch.ones(3, device=kind)


def captured(step, pool=None):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    step()
    graph.capture_end()
    return graph


class MixesInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.ones(3)


def replay_after_free():
    held = [ones()]
    graph = captured(lambda: held[0].add_(1))
    held[0] = ones()
    graph.replay()


def replay_after_another_graph_is_freed():
    values = ones()[None]
    with torch.cuda.stream(torch.cuda.Stream()):
        values.T @ values
        graph = captured(lambda: values.T @ values)
        captured(ones)
    graph.replay()


@pytest.mark.parametrize(
    ("kind", "rule", "planted"),
    [
        ("cuda", "mixed devices in add", lambda: ones() + torch.ones(3)),
        ("mps", "mixed devices in cat", lambda: torch.cat([ones("mps"), torch.from_numpy(np.ones(3, "f"))])),
        ("cuda", "mixed devices in stack", lambda: torch.stack([ones().sum(), torch.tensor(1.0)])),
        ("cuda", "mixed devices in add_", lambda: torch.zeros(()).add_(ones().sum())),
        ("cuda", "mixed devices in addmm", lambda: torch.nn.Linear(3, 2)(ones()[None])),
        ("cuda", "mixed devices in mul", lambda: MixesInBackward.apply(ones().requires_grad_()).sum().backward()),
        ("cuda", "device index into a host tensor", lambda: torch.ones(3)[ones().long()]),
        ("cuda", "numpy of a device tensor", lambda: ones().numpy()),
        ("mps", "numpy of a device tensor", lambda: np.asarray(copy.deepcopy(ones("mps"))[1:])),
        ("mps", "float64 on MPS", lambda: ones("mps").double()),
        ("mps", "float64 on MPS", lambda: torch.from_numpy(np.ones(3)).to("mps")),
        ("cuda", r"sync in a graph capture \(_local", lambda: captured(lambda: float(ones().sum()))),
        ("cuda", r"sync in a graph capture \(boolean", lambda: captured(lambda: ones()[ones() > 0])),
        ("cuda", r"sync in a graph capture \(copy", lambda: captured(lambda: torch.tensor([1], device="cuda"))),
        ("cuda", "replay of a graph whose tensors were freed", replay_after_free),
        ("cuda", "cuBLAS workspace was freed", replay_after_another_graph_is_freed),
        ("cuda", "freeing a graph in a capture", lambda: captured([captured(ones)].clear)),
        ("cuda", "a pool whose graphs were freed", lambda: captured(ones, captured(ones).pool())),
    ],
)
def test_a_planted_fault_is_caught(kind, rule, planted):
    with pytest.raises(AssertionError, match=rule), simulated(kind):
        planted()


def test_what_a_gpu_allows_passes():
    with simulated():
        layer = torch.nn.Linear(3, 2).to("cuda")
        (layer(ones())[np.array([1])] * torch.tensor(2.0)).double().sum().backward()
        assert layer.weight.grad.is_cuda and layer.bias.grad.cpu().numpy().tolist() == [0, 2]
        assert not torch.zeros_like(ones(), device="cpu").is_cuda
    assert layer.weight.is_cpu and not torch.cuda.is_available()


def test_launches_syncs_and_copies_are_counted():
    with simulated() as device, device.counting() as counts:
        values = torch.ones(4).to("cuda")  # a blocking upload
        total = (values.view(2, 2).T * 2).sum()  # two views and two launches
        torch.ones(4).pin_memory().to("cuda", non_blocking=True)
        assert total.item() == 8 and values.tolist() == [1] * 4
    assert counts.totals() == {"launches": 2, "syncs": 3, "uploads": 2, "downloads": 1, "captures": 0, "replayed": 0}


def test_a_graph_runs_only_when_replayed_and_keeps_the_numbers_of_its_capture():
    with simulated():
        values, factor = ones(), [2]
        graph = captured(lambda: values.copy_(values * factor[0] + 1))
        assert values.tolist() == [1] * 3
        factor[0] = 100
        graph.replay()
        graph.replay()
        assert values.tolist() == [7] * 3


def test_the_device_has_its_own_random_generator():
    with simulated():
        host, own = torch.get_rng_state(), torch.cuda.get_rng_state()
        first = torch.rand(3, device="cuda")
        torch.cuda.set_rng_state(own)
        assert torch.equal(torch.rand(3, device="cuda"), first) and torch.equal(torch.get_rng_state(), host)


def test_memory_is_counted_freed_and_limited():
    with simulated(memory=1000):
        held = torch.empty(200, device="cuda")
        assert torch.cuda.mem_get_info() == (200, 1000)
        with pytest.raises(torch.OutOfMemoryError):
            held.clone()
        del held
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (0, 800)


def test_a_t4_has_fp16_with_a_working_scaler_and_no_bf16():
    with simulated(capability=T4):
        assert not torch.cuda.is_bf16_supported(including_emulation=False)
        layer, scaler = torch.nn.Linear(3, 1, device="cuda"), torch.amp.GradScaler()
        optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
        with torch.autocast("cuda", torch.float16):
            output = layer(ones())
        scaler.scale(output.float().sum()).backward()  # 65,536 overflows fp16
        scaler.step(optimizer)
        scaler.update()
        assert output.dtype == torch.float16 and scaler.get_scale() == 32768
