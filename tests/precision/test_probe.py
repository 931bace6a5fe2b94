"""The probe computes in full fp32, whatever the run's precision and the weights' type."""

import pytest
import torch

from tests import tiny
from trunkline.model import fp32
from trunkline.model.probe import build_policy
from trunkline.sampling.choose import build_sampler

MATMUL = torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def _switches_restored():
    with fp32.tf32_products(False):
        yield


def test_a_small_fault_shows_on_a_half_precision_model():
    """Its mixing of neighbours in the row moves the log-probs by less than bfloat16's rounding does."""
    model = tiny.model().bfloat16()
    mlp = model.model.layers[0].mlp
    mlp.register_forward_hook(lambda _, x, output: output + 0.01 * torch.nn.functional.pad(output, (0, 0, 1, -1)))
    assert "log-probs differ" in build_policy(model, torch.bfloat16).fallback


@pytest.mark.parametrize("switch", ["older", "newer"])
def test_tf32_does_not_send_a_sound_model_to_the_padded_paths(switch, said):
    """A CPU has no TF32, so each product gets an error of that size while torch allows it."""
    model, noise = tiny.model(), torch.Generator().manual_seed(0)

    def rounded(_, x, output):
        return output * (1 + (MATMUL.fp32_precision == "tf32") * 2**-11 * torch.randn(output.shape, generator=noise))

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer is not model.lm_head:
            layer.register_forward_hook(rounded)
    MATMUL.__setattr__(*(("allow_tf32", True) if switch == "older" else ("fp32_precision", "tf32")))
    policy = build_policy(model)
    assert policy.fallback is None and "on the tree" in build_sampler(policy, tiny.tokenizer().decode).name
    assert MATMUL.fp32_precision == "tf32" and not said()


def test_under_tf32_results_are_held_to_float16s_limits():
    policy = build_policy(tiny.model())
    policy.tf32 = True
    assert policy.rounding == torch.float32  # a CPU has none
    policy.device = torch.device("cuda")
    assert policy.rounding == torch.float16
    policy.tf32 = None
    assert policy.rounding == torch.float32
    MATMUL.allow_tf32 = True
    assert policy.rounding == torch.float16


def switches():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "raises"

    backends = torch.backends
    older = lambda: MATMUL.allow_tf32, torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32
    return [*map(read, older), *(one.fp32_precision for one in (MATMUL, backends.mkldnn.matmul, backends.cudnn.conv))]


@pytest.mark.parametrize("allowed", [True, False])
@pytest.mark.parametrize(
    "users_own",
    [
        lambda: None,
        lambda: setattr(MATMUL, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(MATMUL, "fp32_precision", "tf32"),
    ],
)
def test_torchs_older_getters_work_while_training_and_all_is_put_back(users_own, allowed):
    users_own()
    before = switches()
    with fp32.tf32_products(allowed):
        assert switches()[:4] == ([True, "high", True, "tf32"] if allowed else [False, "highest", True, "ieee"])
    with fp32.without_tf32():
        assert switches()[3:] == ["ieee"] * 3
    assert switches() == before
