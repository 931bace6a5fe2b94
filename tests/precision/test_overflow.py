"""A float16 forward that overflows on a token which the check at load did not see."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests import tiny
from tests.precision import loud
from tests.saved.trips import publish, trainer_of
from trunkline.errors import TrunklineError
from trunkline.model.reward_model import RewardModel


def overflowing_on(token, folder="base"):
    model = loud.model(spike=1e6)
    model.model.embed_tokens.weight.data[:, 0] = 0
    model.model.embed_tokens.weight.data[token, 0] = 4.0
    return publish(None, folder, model)


def test_training_and_sampling_name_the_option_that_avoids_it(said):
    folder = overflowing_on(tiny.START)  # which begins each turn of a chat
    with pytest.raises(TrunklineError, match=r"not finite on 3 steps in a row.*bf16=False"):
        trainer_of("SFT", folder, fp16=True, max_steps=3, save_strategy="no").train()
    assert "bf16=False" in said()
    with pytest.raises(TrunklineError, match=r"NaN logits.*bf16=False"):
        trainer_of("GRPO", folder, fp16=True, output_dir="sampled").train()


def test_ppo_does_not_take_a_value_that_overflows_for_a_missing_score():
    trainer = trainer_of("PPO", loud.published("policy"), fp16=True, value_model=overflowing_on(tiny.START))
    with pytest.raises(TrunklineError, match=r"values .* are not finite.*bf16=False"):
        trainer.train()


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
