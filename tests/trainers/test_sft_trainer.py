from itertools import count, pairwise
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from peft import LoraConfig

from tests import naive, tiny
from tests.runs import first_gradient, grpo, lines, sft
from trunkline import SFTTrainer, TrunklineError
from trunkline.data import survey

TEXTS = [{"text": f"Row {n}: " + "la " * n} for n in range(10)]
CHAT = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]}]


def endless():
    return ({"text": f"Row {n}", "prompt": f"Row {n}"} for n in count())


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (TEXTS, {"per_device_train_batch_size": 4}),
        (TEXTS, {"per_device_train_batch_size": 2, "packing": True, "max_length": 50, "shuffle_dataset": True}),
        (datasets.Dataset.from_list(TEXTS).to_iterable_dataset(), {"per_device_train_batch_size": 5}),
    ],
)
def test_a_resume_with_dropout_on_equals_an_unbroken_run(rows, options):
    def build(**more):
        evaluation = {"arguments": {"eval_dataset": CHAT}, "eval_strategy": "steps", "eval_steps": 2}
        return sft(rows, tiny.model("gpt2"), max_steps=6, learning_rate=1e-2, **evaluation, **options, **more)

    unbroken = build(save_strategy="steps", save_steps=1)
    unbroken.train()
    for step in range(1, 6):
        resumed = build(output_dir=f"run{step}")
        resumed.train(f"out/checkpoint-{step}")
        assert torch.equal(naive.weights(resumed.model), naive.weights(unbroken.model))


def test_sft_keeps_the_models_dropout():
    first, second = (first_gradient(sft(TEXTS[:1], tiny.model("gpt2"), seed=seed)) for seed in (1, 2))
    assert naive.relative_error(first, second) > 1e-2


def test_a_stream_trains_as_the_list_of_its_rows_does(said):
    options = {"max_steps": 5, "per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    listed, streamed = sft(TEXTS, **options), sft(datasets.Dataset.from_list(TEXTS).to_iterable_dataset(), **options)
    listed.train()
    streamed.train()
    assert torch.equal(naive.weights(listed.model), naive.weights(streamed.model))
    assert "as far as it was read: 10 rows used" in said()


def test_an_endless_stream_needs_max_steps():
    stream = datasets.IterableDataset.from_generator(endless)
    assert sft(stream.select_columns("text"), max_steps=2, packing=True, max_length=32).train().global_step == 2
    assert grpo(rows=stream).train().global_step == 2
    with pytest.raises(TrunklineError, match="Set max_steps"):
        sft(stream.select_columns("text"), max_steps=-1)


def test_with_packing_a_step_counts_tokens():
    trainer = sft(TEXTS, packing=True, max_length=40, per_device_train_batch_size=1, max_steps=-1, num_train_epochs=1)
    trainer.train()
    seen = [0, *(line["num_tokens"] for line in lines("out/metrics.jsonl"))]
    assert seen[-1] == sum(len(row["text"]) + 1 for row in TEXTS) and len(seen) - 1 == 6
    assert all(after - before <= 40 for before, after in pairwise(seen))


def test_the_best_checkpoint_is_kept_and_loaded_and_early_stopping_works():
    held_out = [{"text": "Row 3: la zq zq zq zq"}]  # it gains at first, and loses as the model overfits
    arguments = {"eval_dataset": held_out, "callbacks": [transformers.EarlyStoppingCallback(3)]}
    options = {"eval_strategy": "steps", "eval_on_start": True, "load_best_model_at_end": True, "save_total_limit": 1}
    trainer = sft(TEXTS, arguments=arguments, max_steps=99, learning_rate=1e-2, **options)
    steps = trainer.train().global_step
    losses = [line["eval_loss"] for line in lines("out/metrics.jsonl")]
    best = losses.index(min(losses))
    assert 0 < best == steps - 3 and len(losses) == steps + 1
    assert trainer.state.best_model_checkpoint == str(Path(f"out/checkpoint-{best}"))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(losses[best])


def test_several_evaluation_sets_and_a_held_out_share(said):
    trainer = sft(TEXTS, arguments={"eval_dataset": {"seen": TEXTS[:2], "chat": CHAT}})
    metrics = trainer.evaluate()
    assert (
        metrics["eval_chat_loss"]
        == trainer.evaluate(CHAT, metric_key_prefix="test")["test_loss"]
        != metrics["eval_seen_loss"]
    )
    assert "2 with a prompt or text that is also in train_dataset" in said()
    assert sft(TEXTS, eval_fraction=0.2).evaluate()["eval_loss"] > 0 and "8 of 8 rows used" in said()
    with pytest.raises(TrunklineError, match="need an eval_dataset"):
        sft(TEXTS, eval_strategy="epoch")


def test_formatting_func():
    rows = [{"q": "Why?", "a": "Because."}]
    formatted = sft(rows, arguments={"formatting_func": lambda row: f"{row['q']} {row['a']}"})
    assert torch.equal(first_gradient(formatted), first_gradient(sft([{"text": "Why? Because."}])))
    with pytest.raises(TrunklineError, match="row 0.*KeyError"):
        sft(rows, arguments={"formatting_func": lambda row: row["question"]})


@pytest.mark.parametrize("quantised", [False, True])
def test_lora_and_qlora_lower_the_loss(quantised):
    tiny.model(hidden_size=64, intermediate_size=128).save_pretrained("base")
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if quantised else None
    arguments = {"peft_config": LoraConfig(target_modules="all-linear"), "quantization_config": quantization}
    trainer = sft(TEXTS, "base", arguments=arguments, max_steps=20, learning_rate=1e-2, save_strategy="steps")
    trainer.train()
    assert trainer.state.log_history[19]["loss"] < trainer.state.log_history[0]["loss"] / 2
    assert any(weight.dtype == torch.uint8 for weight in trainer.model.parameters()) == quantised
    resumed = sft(TEXTS, "base", arguments=arguments, max_steps=20)
    resumed.train(True)
    assert resumed.evaluate(TEXTS)["eval_loss"] == trainer.evaluate(TEXTS)["eval_loss"]


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_base_model_learns_to_answer_and_stop_under_the_exported_template(family):
    trainer = sft(
        CHAT, tiny.model(family), tiny.tokenizer(template=None), max_steps=160, learning_rate=1e-2, logging_steps=99
    )
    trainer.train()
    trainer.save_model()
    assert trainer.generate([CHAT[0]["messages"][:1]], do_sample=False) == ["Hello there"]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained("out"), type(trainer.model).from_pretrained("out")
    prompt = tokenizer.apply_chat_template(CHAT[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=30)[0]).endswith("Hello there<|end|>")


def test_a_template_from_another_tokenizer_brings_its_tokens():
    donor = tiny.tokenizer(template=tiny.CHATML.replace("<|end|>", "<|over|>"), eos_token="<|over|>")
    donor.add_tokens(["<a>", "<b>", "<c>"])
    donor.save_pretrained("donor")
    trainer = sft(CHAT, chat_template_path="donor")
    trainer.train()
    assert trainer.model.lm_head.out_features == len(donor) > tiny.VOCABULARY
    assert trainer.processing_class.eos_token == "<|over|>"


def test_plain_training_arguments_and_an_optimizer_class(model_folder):
    args = transformers.TrainingArguments("out", max_steps=1, use_cpu=True)
    trainer = SFTTrainer(
        model_folder, args, train_dataset=TEXTS, optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": 0.5})
    )
    gradient = first_gradient(trainer)
    assert naive.relative_error(naive.weights(tiny.model()) - naive.weights(trainer.model), gradient / 2) < 1e-4


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (TEXTS, {"assistant_only_loss": True}, "row 0: assistant_only_loss"),
        (CHAT, {"completion_only_loss": True}, "row 0: completion_only_loss"),
        ([{"text": "a"}, {"text": "x" * 600}], {}, "row 1: .*max_length to 512"),
        ([{"input_ids": [5, 999]}], {}, "token id 999"),
        (TEXTS, {"eos_token": "<nope>"}, "eos_token"),
        (TEXTS, {"arguments": {"data_collator": list}}, "data_collator"),
    ],
)
def test_what_cannot_be_honoured_is_refused(rows, options, message):
    with pytest.raises(TrunklineError, match=message):
        sft(rows, **options)


def test_a_formatted_chat_keeps_its_rows_system_turn():
    formatted = sft(
        [{"turns": CHAT[0]["messages"], "system": "Be"}], arguments={"formatting_func": lambda r: r["turns"]}
    )
    assert torch.equal(first_gradient(formatted), first_gradient(sft([CHAT[0] | {"system": "Be"}])))


def test_evaluating_other_rows_leaves_the_exported_template_alone():
    trainer = sft(CHAT)
    trainer.evaluate([{"messages": [CHAT[0]["messages"][0], CHAT[0]["messages"][1] | {"reasoning_content": "Hm"}]}])
    assert trainer.processing_class.chat_template == tiny.CHATML


def test_an_endless_stream_of_useless_rows_is_an_error(monkeypatch):
    monkeypatch.setattr(survey, "MAX_UNUSED_IN_A_STREAM", 50)
    rows = datasets.IterableDataset.from_generator(lambda: ({"prompt": "x" * n, "completion": "y"} for n in count(1)))
    with pytest.raises(TrunklineError, match="50 consecutive rows of the stream"):
        sft(rows, max_length=8)
