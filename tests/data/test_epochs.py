"""A data set's transform runs again in each epoch, and a resume sees the same rows."""

import itertools
import random

import datasets
import numpy as np
import pytest
import torch

from tests import naive, tiny
from tests.runs import OPTIONS, PAIRS, Recorder, grpo, preference, sft
from trunkline import RFTConfig, RFTTrainer, TrunklineError
from trunkline.config.data import DataOptions
from trunkline.data.rows import open_data, open_splits


def noise():
    return f"{random.randrange(1000)} {np.random.randint(1000)} {int(torch.randint(1000, ()))}"


def noisy(column="text", rows=4):
    def transform(batch):
        return {column: [f"{number}: {noise()}" for number in batch["number"]]}

    return datasets.Dataset.from_dict({"number": range(rows)}).with_transform(transform)


class Computed(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"text": f"{index}: {noise()}"}


def texts(rows):
    return [row.values["text"] for row in rows]


def numbers(texts):
    return sorted(int(text.partition(":")[0]) for text in texts)


@pytest.mark.parametrize("source", [noisy, Computed, lambda: [noisy(rows=2), noisy(rows=2)]])
def test_each_epoch_has_rows_of_its_own_and_the_generators_are_left_alone(source, said):
    data = open_data(source(), DataOptions(max_rows=3), "sft")
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first, second = texts(data), texts(data.in_epoch(1))
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert len(first) == len(set(first) | set(second)) / 2 == 3
    assert (texts(data), texts(data.in_epoch(1))) == (first, second)
    assert not said()


def test_held_out_rows_stay_out_whatever_the_transform_makes_of_them():
    train, sets = open_splits(noisy(rows=12), None, DataOptions(eval_fraction=0.25), "sft")
    for epoch in range(3):
        assert numbers(texts(train.in_epoch(epoch)) + texts(sets["eval"])) == list(range(12))


def test_a_transform_with_a_state_of_its_own_is_named(said):
    counter = itertools.count()
    open_data(noisy().with_transform(lambda _: {"text": [str(next(counter))]}), DataOptions(), "sft")
    assert "a resumed run will not see the same rows" in said()


@pytest.mark.parametrize("packing", [False, True])
def test_sft_trains_on_fresh_rows_and_resumes_exactly(packing):
    options = {"max_steps": -1, "num_train_epochs": 3, "per_device_train_batch_size": 2, "learning_rate": 0.01}
    options |= {"packing": packing, "max_length": 24}
    whole, seen = sft(noisy(), save_strategy="steps", save_steps=3, **options), []
    update = whole._method.update
    whole._method.update = lambda examples: update(seen.extend(examples) or examples)
    whole.train()
    trained = [tiny.tokenizer().decode(sample.ids, skip_special_tokens=True) for example in seen for sample in example]
    assert len(set(trained)) == 12 and numbers(trained) == sorted([0, 1, 2, 3] * 3)
    resumed = sft(noisy(), output_dir="again", **options)
    resumed.train("out/checkpoint-3")
    assert torch.equal(naive.weights(resumed.model), naive.weights(whole.model))


def test_grpo_samples_fresh_prompts_and_resumes_exactly():
    whole, rest = Recorder(), Recorder()
    grpo(None, whole, noisy("prompt"), max_steps=5, save_strategy="steps", save_steps=3).train()
    assert len({prompt for call in whole.calls for prompt in call["prompts"]}) == 10
    grpo(None, rest, noisy("prompt"), max_steps=5, output_dir="again").train("out/checkpoint-3")
    assert [call["completions"] for call in rest.calls] == [call["completions"] for call in whole.calls[3:]]


def test_each_round_of_rft_has_fresh_prompts():
    shared = {name: OPTIONS[name] for name in ("output_dir", "use_cpu", "max_completion_length", "save_strategy")}
    config, recorder = (
        RFTConfig(**shared, num_train_epochs=2, n_improve_steps=1, n_generations_per_prompt=2),
        Recorder(),
    )
    RFTTrainer(tiny.model(), recorder, config, noisy("prompt"), processing_class=tiny.tokenizer()).train()
    assert len({prompt for call in recorder.calls for prompt in call["prompts"]}) == 8


def test_rows_that_a_later_epoch_loses_are_reported(said):
    def transform(batch):
        return {"text": ["word " * (50 if trainer and trainer.state.global_step else 1)]}

    trainer = None
    trainer = sft(noisy().with_transform(transform), max_steps=2, max_length=16)
    trainer.train()
    assert "In epoch 2:" in said() and "4 cut to max_length=16" in said()


def test_a_later_epoch_that_loses_no_row_gives_no_warning(said):
    def transform(batch):
        return {"text": ["word " * (1 if trainer and trainer.state.global_step else 50)]}

    trainer = None
    trainer = sft(noisy().with_transform(transform), max_steps=2, max_length=16)
    trainer.train()
    assert "4 cut to max_length=16" in said() and "In epoch 2:" not in said()


def test_precomputed_log_probs_need_a_transform_that_repeats_itself():
    pairs = datasets.Dataset.from_list(PAIRS)
    preference("DPO", pairs.with_transform(lambda batch: batch), precompute_ref_log_probs=True).train()
    changing = pairs.with_transform(lambda batch: batch | {"prompt": [noise()]})
    with pytest.raises(TrunklineError, match="transform gives different rows in each epoch"):
        preference("DPO", changing, precompute_ref_log_probs=True, output_dir="other")
