import gc
import logging
import os
import tempfile
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", DO_NOT_TRACK="1", OMP_NUM_THREADS="1")
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false", DS_ACCELERATOR="cpu")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ["TRACKIO_DIR"] = (_trackio := tempfile.TemporaryDirectory()).name  # read once, when TRL imports Trackio

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# `make test` leaves these out, and `make test-slow` runs them. A single test joins them with `pytest.mark.slow`.
SLOW = (
    *(
        "distributed",
        "sampling/vllm",
        "faults",
        "train/test_signals.py",
        "report/test_browser.py",
        "sharing/test_trackers.py",
    ),
    *("test_manual.py", "test_examples.py", "test_shortest_paths.py", "test_package.py"),
    *("methods/test_grpo_beside_trl.py", "methods/test_preferences_beside_trl.py", "saved/test_adapters.py"),
    *("train/test_checkpoints.py", "train/test_resumed_tokens.py", "data/test_render_growth.py"),
    *("precision/test_methods.py", "precision/test_cards.py"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    places = [Path(__file__).parent / name for name in SLOW]
    for item in items:
        if any(item.path.is_relative_to(place) for place in places):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks every object of every library


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Relative paths, such as the default output_dir, land in the test's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRUNKLINE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def said(caplog):
    """Everything that trunkline has told the user so far."""
    caplog.set_level(logging.INFO, logger="trunkline")
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.name == "trunkline")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests import tiny

    folder = tmp_path_factory.mktemp("llama")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
