"""Tests on a real CUDA GPU. Without one they are all skipped."""

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def _card():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
