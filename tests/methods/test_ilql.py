"""ILQL beside a naive implementation: one row at a time on the stock model, with whole Q tables."""

import copy
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from tests import naive, tiny
from tests.runs import lines
from trunkline import ILQLConfig, ILQLTrainer, TrunklineError
from trunkline.cli.main import main
from trunkline.model import head
from trunkline.types import Sample

PAIRS = [("Go:", " left", 1.0), ("Go:", " left twice", -2.0), ("Go:", " up", 0.5), ("Why?", "So", 4.0)]
ROWS = [{"prompt": prompt, "completion": reply, "reward": reward} for prompt, reply, reward in PAIRS]
MATHS = {"tau": 0.8, "gamma": 0.9, "cql_scale": 0.3, "awac_scale": 0.7, "beta": 0.5, "alpha": 0.4}
OPTIONS = {"output_dir": "out", "use_cpu": True, "save_strategy": "no", "logging_steps": 1, "learning_rate": 1e-2}
OPTIONS |= MATHS | {"max_steps": 3, "max_grad_norm": 0, "steps_for_target_q_sync": 2, "max_new_tokens": 6}


def ilql(model=None, rows=ROWS, arguments=None, **options):
    model, arguments = (
        tiny.model() if model is None else model,
        {"processing_class": tiny.tokenizer()} | (arguments or {}),
    )
    return ILQLTrainer(model, ILQLConfig(**OPTIONS | options), rows, **arguments)


def parts(trainer):
    policy = trainer.engine.policy
    return torch.nn.ModuleList([policy.model, policy.heads["value"], policy.heads["q"]])


class Watch(TrainerCallback):
    """The model and heads at the start of each step, and the gradient of each."""

    def __init__(self, trainer):
        self.parts, self.copies, self.gradients = parts(trainer), [], []
        trainer.add_callback(self)

    def on_step_begin(self, *_, **__):
        self.copies.append(copy.deepcopy(self.parts).eval())

    def on_pre_optimizer_step(self, *_, **__):
        self.gradients.append(naive.gradient(self.parts))


def ids(text):
    return tiny.tokenizer()(text)["input_ids"]


def exchange(model, context, output):
    if model.config.is_encoder_decoder:
        return Sample.of([tiny.PAD], output, source_ids=np.array(context))
    return Sample.of(context, output)


def tables(parts, samples):
    """At each action of `samples`: the logits, V, each head's Q and the lowest target Q, over the whole vocabulary."""
    (model, value, q), seen = parts, []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, x: seen.append(x[0][0])):
        logits = torch.cat([naive.logits(model, sample) for sample in samples])
    hidden = torch.cat([states[sample.targets - 1] for states, sample in zip(seen, samples, strict=True)])
    lowest = torch.stack([target(hidden) for target in q.targets]).min(0).values.detach()
    return logits, value.layers(hidden)[:, 0], [online(hidden) for online in q.online], lowest


def naive_terms(parts, episodes, rewards, training_rewards=None):
    sums, count = torch.zeros(4), 0
    training_rewards = training_rewards or rewards
    rewards = (np.array(rewards) - np.mean(training_rewards)) / np.std(training_rewards, ddof=1)
    for samples, reward in zip(episodes, rewards, strict=True):
        logits, values, qs, lowest = tables(parts, samples)
        actions = torch.tensor([token for sample in samples for token in sample.target_ids])
        for at, action in enumerate(actions):
            goal = reward if at == len(actions) - 1 else 0.9 * values[at + 1].item()
            gap, count = lowest[at, action] - values[at], count + 1
            sums = sums + torch.stack(
                [
                    sum((q[at, action] - goal) ** 2 for q in qs),
                    (0.8 if gap >= 0 else 0.2) * gap**2,
                    sum(F.cross_entropy(q[at], action) for q in qs),
                    (0.5 * gap.detach()).exp() * F.cross_entropy(logits[at], action),
                ]
            )
    q, v, cql, awac = sums / count
    return {"loss": q + v + 0.3 * cql + 0.7 * awac, "loss_q": q, "loss_v": v, "loss_cql": cql, "loss_awac": awac}


def episodes_of(model, pairs=PAIRS):
    return [[exchange(model, ids(prompt), [*ids(reply), tiny.EOS])] for prompt, reply, _ in pairs]


def check(trainer, episodes, rewards):
    watch = Watch(trainer)
    trainer.train()
    assert len(watch.gradients) == trainer.args.max_steps
    for before, gradient, logged in zip(watch.copies, watch.gradients, lines("out/metrics.jsonl"), strict=True):
        terms = naive_terms(before, episodes, rewards)
        terms["loss"].backward()
        assert naive.relative_error(gradient, naive.gradient(before)) < 1e-4
        assert [logged[f"losses/{name}"] for name in terms] == pytest.approx([t.item() for t in terms.values()], 1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("options", [{}, {"max_tokens_per_microbatch": 8, "two_qs": False}], ids=str)
def test_three_steps_have_the_naive_loss_and_gradient(family, options):
    model = tiny.model(family)
    check(ilql(model, **options), episodes_of(model), [reward for *_, reward in PAIRS])


@pytest.mark.parametrize("more", [{"arguments": {"peft_config": LoraConfig()}}, {"num_layers_unfrozen": 1}])
def test_with_part_of_the_model_frozen(more):
    model = tiny.model()
    check(ilql(model, **more), episodes_of(model), [reward for *_, reward in PAIRS])


def test_bf16_stays_near_fp32():
    half, full = (ilql(bf16=bf16, max_steps=1) for bf16 in (True, False))
    assert half.train().training_loss == pytest.approx(full.train().training_loss, 0.01)
    assert len(half.generate(["Go:"], 2)) == 2


def test_no_table_of_actions_by_vocabulary_exists(monkeypatch):
    class Shapes(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.ndim == 2 and result.shape[1] == tiny.VOCABULARY:
                heights.add(len(result))
            return result

    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 3 * tiny.VOCABULARY)
    trainer, heights = ilql(max_steps=1), set()
    with Shapes():
        trainer.train()
    assert max(heights - {32, 64}) == 3  # those two are transposed weights


def test_texts_chats_and_token_ids_give_their_actions():
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    rows = [{"text": "Hi"}, {"text": "<s>Ho"}, {"messages": turns}]
    rows.append({"input_ids": [7, 8, 9, 10, 11, 12], "labels": [-100, 8, -100, -100, 11, -100]})
    opening = "<|start|>user\n{}<|end|>\n<|start|>assistant\n"
    pieces = [ids(text) for text in (opening.format("a"), "b<|end|>", "\n" + opening.format("c"), "d<|end|>")]
    chat = Sample(np.concatenate(pieces), np.repeat([0.0, 1.0, 0.0, 1.0], list(map(len, pieces))))
    samples = [Sample.of([tiny.BOS], ids(f"{text}<|end|>")) for text in ("Hi", "Ho")]
    samples += [chat, Sample(np.arange(7, 13), np.array([0.0, 1, 0, 0, 1, 0]))]
    rows = [row | {"reward": str(number**2)} for number, row in enumerate(rows)]
    check(ilql(rows=rows, max_steps=1), [[sample] for sample in samples], [0, 1, 4, 9])


def test_values_pass_between_the_turns_of_an_encoder_decoder():
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 3, "abcdef", strict=True)]
    trainer = ilql(tiny.model("t5"), [{"messages": turns, "reward": 1}, {"messages": turns[2:], "reward": 0}])
    episodes = [row.samples for row in trainer._data.items]
    assert list(map(len, episodes)) == [3, 2]
    check(trainer, episodes, [1, 0])


def test_a_cut_row_earns_its_reward_at_its_last_action_and_a_dropped_one_does_not_count(said):
    model, rows = tiny.model(), [*ROWS, {"prompt": "x" * 9, "completion": "y", "reward": 100}]
    episodes = [[Sample(sample.ids[:7], sample.weights[:7])] for [sample] in episodes_of(model)]
    check(ilql(model, rows, max_length=7, max_steps=1), episodes, [reward for *_, reward in PAIRS])
    assert "2 cut to max_length=7" in said() and "1 dropped as too long" in said()


def test_a_stream_trains_as_a_list_does():
    model, stream = tiny.model(), datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    check(ilql(model, stream, max_steps=2), episodes_of(model), [reward for *_, reward in PAIRS])


def test_targets_move_every_third_step_whatever_the_length_of_an_epoch():
    watch = Watch(trainer := ilql(max_steps=8, steps_for_target_q_sync=3, per_device_train_batch_size=1))
    trainer.train()
    online, targets = ([naive.weights(getattr(c[2], name)) for c in watch.copies] for name in ("online", "targets"))
    assert torch.equal(online[0], targets[0])
    for step in range(1, 8):
        expected = targets[step - 1] if step % 3 else 0.4 * online[step] + 0.6 * targets[step - 1]
        assert torch.allclose(targets[step], expected, atol=1e-7) and not torch.equal(online[step], targets[step])


def test_evaluation_scales_rewards_as_training_does_also_after_loading():
    trainer = ilql(arguments={"eval_dataset": ROWS[:2]})
    trainer.train()
    trainer.save_model("saved")
    rewards = [reward for *_, reward in PAIRS]
    expected = naive_terms(parts(trainer), episodes_of(trainer.model)[:2], rewards[:2], rewards)["loss"].item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, 1e-5)
    assert ilql("saved", None, {"eval_dataset": ROWS[:2]}).evaluate()["eval_loss"] == pytest.approx(expected, 1e-5)


@torch.no_grad()
def naive_scores(parts, prompt, output, beta):
    logits, values, _, lowest = tables(parts, [exchange(parts[0], ids(prompt), [*output, 0])])
    return logits[-1].log_softmax(-1) + beta * (lowest[-1] - values[-1])


def naive_greedy(parts, prompt, beta):
    output = []
    while len(output) < 6 and tiny.EOS not in output:
        output.append(int(naive_scores(parts, prompt, output, beta).argmax()))
    return tiny.tokenizer().decode(output, skip_special_tokens=True)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "t5", "lora"])
def test_guided_decoding_is_the_naive_loop_also_after_loading(family, model_folder):
    lora = {"peft_config": LoraConfig()} if family == "lora" else None
    trainer = ilql(model_folder if lora else tiny.model(family), arguments=lora, advantage_beta=30, temperature=0)
    trainer.train()
    trainer.save_model("saved")
    prompts = ["Go:", "Go: on and on", "W"]
    guided, plain = ([naive_greedy(parts(trainer).eval(), prompt, beta) for prompt in prompts] for beta in (30, 0))
    assert trainer.generate(prompts) == ILQLTrainer("saved").generate(prompts) == guided != plain
    assert trainer.generate(prompts, advantage_beta=0) == plain


def test_draws_follow_the_top_k_guided_scores_at_their_temperature():
    trainer = ilql()
    trainer.train()
    best = naive_scores(parts(trainer), "Go:", [], 2).topk(3)
    drawn = trainer.generate(["Go:"], 4000, advantage_beta=2, top_k=3, temperature=0.5, max_new_tokens=1)
    texts = [tiny.tokenizer().decode([token], skip_special_tokens=True) for token in best.indices]
    assert set(drawn) == set(texts)
    for text in texts:
        expected = (best.values / 0.5).softmax(0)[[text == other for other in texts]].sum()
        assert drawn.count(text) / 4000 == pytest.approx(float(expected), abs=0.03)  # four standard errors


@pytest.mark.parametrize("family", ["llama", "t5", "lora"])
def test_a_resume_at_every_step_is_exact(family):
    def build(**options):
        model, lora = tiny.model(family.replace("lora", "gpt2")), {"peft_config": LoraConfig(fan_in_fan_out=True)}
        return ilql(
            model, ROWS, lora if family == "lora" else None, max_steps=5, per_device_train_batch_size=3, **options
        )

    unbroken = build(save_strategy="steps", save_steps=1)
    unbroken.train()
    for step in range(1, 5):
        resumed = build(output_dir=f"run{step}")
        resumed.train(f"out/checkpoint-{step}")
        assert torch.equal(naive.weights(parts(resumed)), naive.weights(parts(unbroken)))


def test_a_resume_notices_other_rewards_and_allows_another_beta(said):
    ilql(save_strategy="steps", save_steps=1, max_steps=1).train()
    with pytest.raises(TrunklineError, match="not what the checkpoint was trained on"):
        ilql(rows=[row | {"reward": -row["reward"]} for row in ROWS]).train(True)
    assert ilql(beta=0).train(True).global_step == 3 and "beta 0.5 -> 0.0" in said()


def test_the_commands_train_and_then_sample_with_guidance(model_folder, capsys):
    Path("rows.csv").write_text("prompt,completion,score\n" + "".join(f"{p},{c},{r}\n" for p, c, r in PAIRS))
    flags = ["--model", str(model_folder), "--dataset", "rows.csv", "--columns", "score=reward"]
    assert main(["check", "ilql", *flags]) == 0
    assert "Go:⟦ left<|end|>⟧" in (shown := capsys.readouterr().out) and "reward: 1, standardised to 0.05" in shown
    more = ["--advantage_beta", "9", "--top_k", "1", "--max_steps", "2", "--output_dir", "saved"]
    assert main(["ilql", *flags, *more]) == 0
    assert not torch.equal(naive.weights(AutoModelForCausalLM.from_pretrained("saved")), naive.weights(tiny.model()))

    expected = [naive_greedy(parts(ILQLTrainer("saved")), "Go:", beta) for beta in (9, 0)]
    flags = ["--model", "saved", "--dataset", "rows.csv", "--max_new_tokens", "6"]
    assert main(["sample", *flags, "--output", "top.jsonl"]) == 0
    assert main(["sample", *flags, "--output", "all.jsonl", "--top_k", "-1"]) == 0
    assert lines("top.jsonl")[0]["completion"] == expected[0] != expected[1]
    assert lines("all.jsonl")[0]["completion"] != expected[0]
    Path("judge.py").write_text(
        f"def same(completions, **_):\n    return [float(c == {expected[0]!r}) for c in completions]"
    )
    assert main(["eval", *flags, "--greedy", "--reward_funcs", "judge.py:same", "--output", "eval.json"]) == 0
    assert json.loads(Path("eval.json").read_text())["model"]["metrics"]["reward"]["mean"] == 0.75


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "no 'reward'"),
        *(({"text": "a", "reward": bad}, "'reward'") for bad in (None, float("nan"), float("inf"), "good", [1, 2])),
        ({"input_ids": [5, 6], "labels": [-100, 7], "reward": 1}, "each of labels must be its input id"),
    ],
)
def test_a_bad_row_is_named_or_skipped(row, message, said):
    with pytest.raises(TrunklineError, match=f"row 4.*{message}"):
        ilql(rows=[*ROWS, row])
    ilql(rows=[*ROWS, row], skip_bad_rows=True)
    assert "4 of 5 rows used" in said() and "a mean of 0.875" in said()


def test_equal_rewards_train_with_a_warning(said):
    assert np.isfinite(ilql(rows=ROWS[:1]).train().training_loss) and "nothing to prefer" in said()


def test_what_cannot_be_honoured_is_refused(model_folder):
    for name, value in {"tau": 1, "alpha": 0, "temperature": -1, "steps_for_target_q_sync": 0, "packing": True}.items():
        with pytest.raises(TrunklineError, match=name):
            ILQLConfig(**{name: value})
    with pytest.raises(TrunklineError, match="needs a train_dataset"):
        ILQLTrainer(model_folder)
    ilql(two_qs=False).save_model("saved")
    with pytest.raises(TrunklineError, match="two_qs=True"):
        ilql("saved")
    loaded = ILQLTrainer("saved")
    with pytest.raises(TrunklineError, match="without a train_dataset"):
        loaded.train()
    for name, value in {"advantage_beta": "high", "temperature": -1, "beta": 2}.items():
        with pytest.raises(TrunklineError, match=name):
            loaded.generate(["a"], **{name: value})
    Path("saved/ilql.json").write_text("[]")
    with pytest.raises(TrunklineError, match=r"ilql\.json cannot be read"):
        ILQLTrainer("saved")
