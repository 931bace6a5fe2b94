"""Every trainer's constructor makes a memory plan, whatever its options and data are."""

from functools import partial

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification

from tests import runs, tiny
from trunkline import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trunkline.config.online import OnlineConfig
from trunkline.engine import loading
from trunkline.rollout.task import Task
from trunkline.trainers import base
from trunkline.trainers.online import OnlineTrainer

PAIR = {"prompt": "Count", "chosen": " one", "rejected": " two"}


def test_a_users_sampling_method_needs_no_options_but_the_shared_ones():
    class Own(OnlineTrainer):
        config_class = OnlineConfig

        def __init__(self):
            setup = self._open(tiny.model(), OnlineConfig("out", max_completion_length=4), tiny.tokenizer())
            self._read(Task(setup, runs.spread_reward), runs.ROWS, None)
            self._load_for_sampling()

    assert Own().engine.policy.budget >= 256


def test_a_reference_model_is_planned_with_a_dtype_for_each_sub_model(model_folder):
    args = DPOConfig("out", max_length=64, model_init_kwargs={"dtype": {"": "float32"}})
    trainer = DPOTrainer(str(model_folder), str(model_folder), args, train_dataset=[PAIR])
    assert trainer.model.dtype == torch.float32


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_the_plan_reads_no_row_of_a_stream_and_draws_no_random_number(monkeypatch, method):
    read, states = [], []

    def completed(row):
        read.append(row)
        return {"completion": "six"}

    def watched(fit, *arguments):
        states.append((len(read), torch.get_rng_state().tolist()))
        result = fit(*arguments)
        states.append((len(read), torch.get_rng_state().tolist()))
        return result

    monkeypatch.setattr(base, "demand_of", partial(watched, base.demand_of))
    monkeypatch.setattr(loading, "_fit_memory", partial(watched, loading._fit_memory))
    stream = Dataset.from_list(runs.ROWS).to_iterable_dataset().map(completed)
    if method == "sft":
        SFTTrainer(tiny.model(), SFTConfig("out", max_steps=1), train_dataset=stream, processing_class=tiny.tokenizer())
    else:
        AutoModelForSequenceClassification.from_config(tiny.model(num_labels=1).config).save_pretrained("scorer")
        tiny.tokenizer().save_pretrained("scorer")
        runs.grpo(rewards="scorer", rows=stream)
    assert len(states) == 4 and states[::2] == states[1::2] and states[0][0] > 0
