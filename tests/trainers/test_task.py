"""Prompt limits, rewards by name, reward models and evaluation."""

import threading
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

from tests import naive, tiny
from tests.runs import ROWS, Recorder, grpo, lines
from trunkline import TrunklineError, rewards
from trunkline.cli.main import main
from trunkline.data.supervised import cut_chat


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def rendered(messages):
    return tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def prompts_fed(trainer):
    fed = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: fed.append(x[0][0].tolist()))
    trainer.train()
    return fed[0]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (chat("0123456789"), chat("6789")),
        (chat("old", "older", "newer", "reply", "last", system="Be"), chat("newer", "reply", "last", system="Be")),
        (chat("old", "older", "0123456789", system="Be"), chat("89", system="Be")),
        (chat("Why?", system="x" * 99), chat("Why?")),
    ],
)
def test_a_cut_chat_keeps_the_templates_markers(given, kept, said):
    expected = rendered(kept)
    assert prompts_fed(grpo(rows=[{"prompt": given}], max_prompt_length=len(expected))) == expected
    assert f"1 cut to max_prompt_length={len(expected)}" in said()


def test_a_limit_below_the_template_is_an_error():
    with pytest.raises(TrunklineError, match="the template alone takes 19 tokens"):
        cut_chat(chat("Why?"), 5, rendered)


def test_long_prompts_raise_or_are_deleted_or_cut(said):
    with pytest.raises(TrunklineError, match="row 0: a prompt of 14 tokens is over max_prompt_length=12"):
        grpo(max_prompt_length=12, truncation_strategy="raise")
    recorder = Recorder()
    grpo(rewards=recorder, max_prompt_length=12, truncation_strategy="delete").train()
    assert {n for call in recorder.calls for n in call["number"]} == {2, 3, 5} and "3 dropped as too long" in said()
    fed = prompts_fed(grpo(rows=[{"prompt": "x" * 600 + "Why?"}], truncation_strategy="left"))
    assert tiny.tokenizer().decode(fed) == "x" * 498 + "Why?"


def test_built_in_rewards_take_the_configs_options_and_report_unreadable_gold(said):
    rows = [{"question": "One?", "answer": "1"}, {"question": "Two?", "solution": ""}]
    recorder = Recorder()
    trainer = grpo(rewards=["accuracy", rewards.soft_overlong, recorder], rows=rows, soft_cache_length=4, max_steps=1)
    assert "1 that accuracy cannot score" in said() and "train_dataset, row 1" in said()
    trainer.train()
    penalties = [min(0, (6 - len(ids)) / 4) for ids in recorder.calls[0]["completion_ids"]]
    logged = trainer.state.log_history[0]
    assert (
        logged["rewards/soft_overlong/mean"] == pytest.approx(sum(penalties) / 8)
        and logged["rewards/accuracy/none"] == 4
    )
    with pytest.raises(TrunklineError, match="Did you mean 'accuracy'"):
        grpo(rewards="acuracy")


def test_options_of_a_reward_that_is_not_in_use_are_named(said):
    grpo(rewards=[rewards.soft_overlong, "repetition"], soft_cache_length=4, repetition_n_grams=2)
    assert "no built-in reward" not in said()
    grpo(rewards="repetition", repetition_n_grams=2, cosine_max_len=8, judge_model="m")
    assert "\n  cosine_max_len, judge_model: no built-in reward in reward_funcs uses it" in said()


def test_one_row_is_counted_as_one_and_no_prompt_gets_no_reply(said):
    assert grpo(rows=ROWS[:1]).generate([]) == []
    assert "1 of 1 row used" in said()


def classifier(kind):
    torch.manual_seed(1)
    config = tiny.model(pad_token_id=None).config
    if kind == "bert":
        config = BertConfig(
            vocab_size=tiny.VOCABULARY,
            hidden_size=24,
            num_hidden_layers=1,
            intermediate_size=16,
            initializer_range=0.5,
            pad_token_id=0,
        )
    config.num_labels = 1
    return AutoModelForSequenceClassification.from_config(config).eval()


@pytest.mark.parametrize(
    ("kind", "chats", "by_name"), [("llama", True, True), ("llama", False, False), ("bert", False, True)]
)
def test_a_reward_model_scores_in_batches_what_it_scores_alone(kind, chats, by_name):
    model, recorder = classifier(kind), Recorder()
    tokenizer = tiny.tokenizer(template=tiny.CHATML.replace(">\n", ">"), pad_token="<|end|>")
    if kind == "bert":
        tokenizer = tiny.tokenizer(bos=True, cls_token="<s>")
    model.save_pretrained("judges/tiny-rm")
    tokenizer.save_pretrained("judges/tiny-rm")
    rows = [{"prompt": chat(row["prompt"]) if chats else row["prompt"]} for row in ROWS]
    arguments = {} if by_name else {"reward_processing_classes": [tokenizer, None]}
    grpo(
        rewards=["judges/tiny-rm" if by_name else model, recorder], rows=rows, max_steps=1, arguments=arguments
    ).train()
    call = recorder.calls[0]
    for prompt, reply, line in zip(call["prompts"], call["completions"], lines("out/completions.jsonl"), strict=True):
        ids = (tokenizer.apply_chat_template if chats else tokenizer)(prompt + reply, return_tensors="pt")["input_ids"]
        assert line["rewards"]["tiny-rm" if by_name else "reward_model"] == pytest.approx(
            model(ids).logits.item(), abs=1e-4
        )


def test_each_reward_model_reads_through_the_tokenizer_that_is_meant_for_it(said):
    own, other = tiny.tokenizer(), tiny.tokenizer()
    own.add_tokens(["<mine>"])
    other.add_tokens(["<other>"])
    model = classifier("llama")
    model.save_pretrained("judges/rm")
    own.save_pretrained("judges/rm")
    with pytest.raises(TrunklineError, match="one tokenizer, and there are 2 reward models"):
        grpo(rewards=[model, "judges/rm"], arguments={"reward_processing_classes": other})
    with pytest.raises(TrunklineError, match="'judges/rm' a tokenizer with other token ids"):
        grpo(rewards=[model, "judges/rm"], arguments={"reward_processing_classes": [other, other]})
    first, second = grpo(
        rewards=[model, "judges/rm"], arguments={"reward_processing_classes": [other, None]}
    ).reward_funcs
    assert first.tokenizer is other and second.tokenizer.get_vocab() == own.get_vocab()
    assert (
        grpo(rewards=["format", model], arguments={"reward_processing_classes": other}).reward_funcs[1].tokenizer
        is other
    )
    assert "reward_processing_classes" not in said()
    grpo(rewards=["format", "judges/rm"], arguments={"reward_processing_classes": [other, None]})
    assert "a tokenizer that no reward model is given" in said()


def test_a_reward_that_hangs_stops_the_run_with_a_checkpoint():
    def stuck(completions, trainer_state, **_):
        if trainer_state.global_step:
            threading.Event().wait()
        return list(range(len(completions)))

    with pytest.raises(TrunklineError, match="reward_timeout=0.5 .*'stuck'"):
        grpo(rewards=stuck, reward_timeout=0.5, save_strategy="steps").train()
    assert Path("out/checkpoint-1").is_dir()


def test_a_language_model_is_no_reward_model(model_folder):
    with pytest.raises(TrunklineError, match="not a sequence classifier"):
        grpo(rewards=str(model_folder))


def test_evaluation_follows_its_schedule_keeps_the_best_and_leaves_training_alone():
    plain, recorder = grpo(max_steps=4, output_dir="plain"), Recorder()
    plain.train()
    options = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "num_generations_eval": 3}
    held_out = [{"prompt": "Held out", "number": -1}, {"prompt": "And this", "number": -2}]
    trainer = grpo(
        None, recorder, max_steps=4, metric_for_best_model="reward", arguments={"eval_dataset": held_out}, **options
    )
    trainer.train()
    assert torch.equal(naive.weights(trainer.model), naive.weights(plain.model))
    means = [sum(call["rewards"]) / 6 for call in recorder.calls if call["number"] == [-1] * 3 + [-2] * 3]
    logged = {line["step"]: line["eval_reward"] for line in lines("out/metrics.jsonl") if "eval_reward" in line}
    assert list(logged) == [0, 2, 4] and list(logged.values()) == pytest.approx(means)
    assert Path(trainer.state.best_model_checkpoint, "model.safetensors").exists()
    assert trainer.state.best_global_step == max(logged, key=logged.get)
    assert trainer.evaluate()["eval_reward"] == trainer.evaluate(held_out)["eval_reward"] == logged[4]


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        ("def f(completions, solution, **_): return [len(solution[0])]", 0, "f: 3.0"),
        ("def f(completions, gold, **_): ...", 2, "gold"),
        ("def f(completions, **kwargs): return kwargs['gold']", 2, "KeyError"),
        ("def f(completions, **_): return [completions[0].strip()]", 2, "AttributeError"),
    ],
)
def test_check_calls_each_reward_once_and_loads_no_weights(body, code, message, capsys):
    tiny.model().config.save_pretrained("weightless")
    tiny.tokenizer().save_pretrained("weightless")
    Path("rows.csv").write_text("question,answer\nHow many?,One\n")
    Path("mine.py").write_text(body)
    flags = ["--model", "weightless", "--dataset", "rows.csv", "--max_completion_length", "9"]
    assert main(["check", "grpo", *flags, "--reward_funcs", "mine.py:f"]) == code
    assert message in "".join(capsys.readouterr())


def test_a_reply_cut_off_inside_a_think_block_that_the_prompt_opened_is_marked_as_thought():
    tokenizer = tiny.tokenizer(template=tiny.CHATML.replace("assistant\n", "assistant\n<think>\n"))
    tiny.model().save_pretrained("thinker")
    tokenizer.save_pretrained("thinker")
    grpo("thinker", rows=[{"prompt": chat("Why?")}], max_steps=1).train()
    assert all(line["completion"].startswith("<think>") for line in lines("out/completions.jsonl"))
    grpo(rows=[{"prompt": "Why? <think>"}], max_steps=1).train()
    assert all(line["completion"].startswith("<think>") for line in lines("out/completions.jsonl"))

    def add(a: int) -> int:
        """Adds.

        Args:
            a: A number.
        """

    options = {"arguments": {"tools": [add]}, "model_init_kwargs": {"max_position_embeddings": 4096}}
    grpo("thinker", rows=[{"prompt": chat("Why?")}], max_steps=1, **options).train()
    assert all(line["completion"].startswith("<think>") for line in lines("out/completions.jsonl"))


class Wordy:
    def reset(self, topic, **_):
        return topic * 100

    def get_reward(self):
        return 0.0


def test_what_an_environment_adds_is_held_to_the_prompts_limit():
    options = {
        "rows": [{"prompt": chat("Go"), "topic": "abc"}],
        "arguments": {"environment_factory": Wordy},
        "max_steps": 1,
    }
    trainer = grpo(max_prompt_length=50, **options)
    assert len(prompts_fed(trainer)) == 50 and trainer.state.log_history[0]["prompts_cut"] == 4
    with pytest.raises(TrunklineError, match="over max_prompt_length=50"):
        grpo(max_prompt_length=50, truncation_strategy="raise", **options).train()
    with pytest.raises(TrunklineError, match="row 0: Wordy.reset needs topic"):
        grpo(**options | {"rows": [{"prompt": chat("Go")}]})


def test_an_encoder_decoder_is_refused_more_turns():
    with pytest.raises(TrunklineError, match="supports only one turn"):
        grpo(tiny.model("t5"), arguments={"environment_factory": Wordy})


def test_data_that_no_reward_can_score_is_refused():
    with pytest.raises(TrunklineError, match="No reward can score any row"):
        grpo(rewards="accuracy", rows=[{"prompt": "Two?", "solution": ""}])
