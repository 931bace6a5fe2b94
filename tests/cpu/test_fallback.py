"""Nothing depends on the kernels, and a wrong one is never used."""

import shutil
from pathlib import Path

import pytest
import torch

from tests import naive, runs
from trunkline.cpu import check, kernels, linear

pytestmark = pytest.mark.usefixtures("rebuilding")


def trained(monkeypatch, folder):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)
    trainer = runs.grpo(rewards=(recorder := runs.Recorder()), output_dir=folder, beta=0.1, max_steps=1)
    return runs.first_gradient(trainer), recorder.calls[0]["completion_ids"]


@pytest.mark.parametrize(("name", "value"), [("CC", "no-such-compiler"), ("CC", "false"), ("TRUNKLINE_KERNELS", "off")])
def test_training_gives_the_same_without_them(monkeypatch, name, value, said):
    gradient, tokens = trained(monkeypatch, "with")
    monkeypatch.setenv(name, value)
    kernels.library.cache_clear(), check.failure_reason.cache_clear()
    plain_gradient, plain_tokens = trained(monkeypatch, "without")
    assert "kernels are not in use" in said()
    assert not check.usable() and tokens == plain_tokens and naive.relative_error(gradient, plain_gradient) < 1e-5


@pytest.mark.usefixtures("vectors")
def test_a_kernel_that_is_wrong_turns_them_off(monkeypatch, tmp_path):
    sources = shutil.copytree(kernels.SOURCES, tmp_path / "sources")
    text = (sources / "rows.c").read_text()
    (sources / "rows.c").write_text(text.replace("(1 + g * (1 - s))", "(1 + g * s)"))
    monkeypatch.setattr(kernels, "SOURCES", sources)
    monkeypatch.setattr(kernels, "FLAGS", ("-O0", *kernels.FLAGS[1:]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(sources / "rows.c"))  # where no folder can be made, which is no obstacle
    state = torch.get_rng_state()
    assert check.failure_reason() == "their results differ from torch's" and torch.equal(state, torch.get_rng_state())


@pytest.mark.usefixtures("vectors")
def test_a_damaged_build_is_made_again(monkeypatch, tmp_path):
    name = Path(kernels.library()._name).name
    (folder := tmp_path / "trunkline" / "kernels").mkdir(parents=True)
    (folder / name).touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    kernels.library.cache_clear()
    assert check.usable() and (folder / name).stat().st_size > 0
