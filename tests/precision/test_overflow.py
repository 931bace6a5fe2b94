"""A float16 forward that overflows on a token which the check at load did not see."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests import tiny
from tests.precision import loud
from tests.saved.trips import publish
from trunkline.model.reward_model import RewardModel


def overflowing_on(token, folder="base"):
    model = loud.model(spike=1e6)
    model.model.embed_tokens.weight.data[:, 0] = 0
    model.model.embed_tokens.weight.data[token, 0] = 4.0
    return publish(None, folder, model)


def test_a_reward_model_scores_a_text_that_overflows_in_float32(said):
    (token,) = tiny.tokenizer()("~", add_special_tokens=False)["input_ids"]
    model = AutoModelForSequenceClassification.from_pretrained(overflowing_on(token), num_labels=1)
    half, exact = (RewardModel(publish(None, "scorer", model)) for _ in range(2))
    half.load(torch.device("cpu"), torch.float16)
    exact.load(torch.device("cpu"))
    texts = ["Rain is", "Rain is"], [" wet.", " wet ~."]
    scores = half(*texts)
    assert np.isfinite(scores).all() and scores[1] == pytest.approx(exact(*texts)[1], rel=1e-4)
    assert "overflows on 1 of 2 texts" in said() and "bf16=False" in said()
    assert {weight.dtype for weight in half.model.parameters()} == {torch.float16}
