"""trlX programs on tiny models, beside trunkline's own trainers and values worked by hand."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import trunkline
from tests import tiny
from tests.runs import lines
from trunkline.compat import trlx
from trunkline.compat.trlx.rows import Prompts, Reward, Texts, sample_rows
from trunkline.data.prompts import PromptEncoder
from trunkline.data.render import Renderer

PROMPTS = ["one", "one two", "three", "Why?"]
PAIRS = [["one", " two"], ["three", " four five"], ["Why?", " So."], ["a", "b"]]
SHARED = {
    "train.seq_length": 32,
    "train.batch_size": 4,
    "train.total_steps": 2,
    "train.tracker": None,
    "train.trainer_kwargs.use_cpu": True,
    "optimizer.kwargs.lr": 1e-2,
    "scheduler.kwargs.eta_min": 1e-2,
    "method.gen_kwargs.max_new_tokens": 5,
}
OWN = {
    "ppo": {"method.num_rollouts": 4, "method.chunk_size": 4, "method.ppo_epochs": 2, "model.num_layers_unfrozen": 1},
    "rft": {"method.n_generations_per_prompt": 4, "method.n_improve_steps": 2},
}
NATIVE = {
    "output_dir": "native",
    "use_cpu": True,
    "seed": 1000,
    "per_device_train_batch_size": 4,
    "max_steps": 2,
    "save_strategy": "no",
    "optim": "adamw_torch",
    "learning_rate": 1e-2,
    "lr_scheduler_type": "constant",
    "adam_beta2": 0.95,
    "weight_decay": 1e-6,
    "max_grad_norm": None,
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def folder(family="llama"):
        path = tmp_path_factory.getbasetemp() / f"trlx-{family}"
        if not path.exists():
            tiny.model(family).save_pretrained(path)
            tiny.tokenizer().save_pretrained(path)
        return str(path)

    return folder


@pytest.fixture
def config(folders):
    def build(method, changes=None, family="llama"):
        paths = {"model.model_path": folders(family), "tokenizer.tokenizer_path": folders(family)}
        paths["model.model_arch_type"] = "seq2seq" if family == "t5" else "causal"
        preset = getattr(trlx, f"default_{method}_config")()
        return trlx.TRLConfig.update(preset, SHARED | paths | OWN.get(method, {}) | (changes or {}))

    return build


def spread(outputs, **_):
    return [sum(output.encode()) % 17 / 17 for output in outputs]


class Watched:
    def __init__(self, function=spread):
        self.function, self.calls = function, []

    def __call__(self, **keywords):
        self.calls.append(keywords)
        return self.function(**keywords)


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True))


def logged(trainer, name):
    return {entry["step"]: entry[name] for entry in trainer.native.state.log_history if name in entry}


def names(folder="ckpts"):
    return sorted(path.name for path in Path(folder).glob("*checkpoint*"))


def test_ppo_ends_with_the_weights_of_the_native_trainer(config, folders):
    trainer = trlx.train(reward_fn=spread, prompts=PROMPTS, config=config("ppo", {"train.total_steps": 4}))
    options = {"max_steps": 4, "ppo_epochs": 2, "init_kl_coef": 0.001, "num_layers_unfrozen": 1, "max_new_tokens": 5}
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    native = trunkline.PPOTrainer(
        folders(), lambda completions: spread(completions), trunkline.PPOConfig(**NATIVE | options), rows
    )
    native.train()
    assert trainer.iter_count == 4
    assert same_weights(trainer.model, native.model) and not same_weights(trainer.model, tiny.model())
    third = lines("ckpts/metrics.jsonl")[3]
    assert third["policy/sqrt_kl"] ** 2 == pytest.approx(third["policy/kl"]) and third["policy/kl_per_token"] > 0
    assert logged(trainer, "policy/sqrt_kl")[3] == third["policy/sqrt_kl"]
    assert list(logged(trainer, "losses/total_loss")) == [1, 2, 3, 4]


def test_sft_ends_with_the_weights_of_the_native_trainer(config, folders):
    trainer = trlx.train(samples=PAIRS, config=config("sft"))
    rows = [{"prompt": prompt, "completion": output} for prompt, output in PAIRS]
    native = trunkline.SFTTrainer(folders(), trunkline.SFTConfig(**NATIVE), train_dataset=rows)
    native.train()
    assert same_weights(trainer.model, native.model) and not same_weights(trainer.model, tiny.model())


def test_ilql_ends_with_the_weights_of_the_native_trainer_and_sweeps_beta(config, folders):
    changes = {"method.gen_kwargs.beta": [0, 100], "method.gen_kwargs.temperature": 0}
    seen, rewards = Watched(lambda outputs, **_: {"spread": spread(outputs)}), torch.tensor([1.0, 0, 2, -1])
    trainer = trlx.train(dataset=(PAIRS, rewards), eval_prompts=PROMPTS, metric_fn=seen, config=config("ilql", changes))
    rows = [{"prompt": p, "completion": o, "reward": float(r)} for (p, o), r in zip(PAIRS, rewards, strict=True)]
    native = trunkline.ILQLTrainer(folders(), trunkline.ILQLConfig(**NATIVE), rows)
    native.train()
    assert same_weights(trainer.model, native.model) and not same_weights(trainer.model, tiny.model())

    plain, guided = (call["outputs"] for call in seen.calls[-2:])
    assert plain != guided == native.generate(PROMPTS, advantage_beta=100, temperature=0, max_new_tokens=5)
    assert trainer.generate(PROMPTS, beta=100) == guided
    assert logged(trainer, "metrics/spread@beta=100")[2] == pytest.approx(np.mean(spread(guided)))
    assert list(logged(trainer, "losses/loss")) == [1, 2]


def test_rft_ends_with_the_weights_of_the_native_trainer(config, folders):
    changes = {"train.epochs": 2, "train.total_steps": 100}
    trainer = trlx.train(reward_fn=spread, prompts=PROMPTS, config=config("rft", changes))
    options = {"max_steps": -1, "num_train_epochs": 2, "n_generations_per_prompt": 4, "n_improve_steps": 2}
    args = trunkline.RFTConfig(**NATIVE | options, max_new_tokens=5)
    native = trunkline.RFTTrainer(
        folders(), lambda completions: spread(completions), args, [{"prompt": p} for p in PROMPTS]
    )
    native.train()
    assert same_weights(trainer.model, native.model) and not same_weights(trainer.model, tiny.model())
    assert list(logged(trainer, "reward/mean")) == [0, native.state.global_step]
    assert Path(f"ckpts/checkpoint_{trainer.iter_count}/hf_model/config.json").exists()


@pytest.mark.parametrize(("method", "epochs", "total", "steps"), [("sft", 1, 9, 2), ("sft", 9, 3, 3), ("rft", 9, 1, 1)])
def test_a_run_ends_with_its_epochs_or_its_steps(config, method, epochs, total, steps):
    data = {"samples": PAIRS * 2} if method == "sft" else {"reward_fn": spread, "prompts": PROMPTS}
    trainer = trlx.train(**data, config=config(method, {"train.epochs": epochs, "train.total_steps": total}))
    assert trainer.iter_count == steps and f"checkpoint_{steps}" in names()


def test_few_prompts_fill_a_rollout_that_is_scored_in_chunks_with_metadata(config):
    marker, seen = object(), Watched()
    prompts = [{"prompt": text, "number": at, "messages": marker} for at, text in enumerate(PROMPTS[:3])]
    changes = {"method.num_rollouts": 8, "method.chunk_size": 2, "train.epochs": 1, "train.total_steps": 99}
    trainer = trlx.train(reward_fn=seen, prompts=prompts, eval_prompts=[], config=config("ppo", changes))
    assert trainer.iter_count == 4 and [len(call["samples"]) for call in seen.calls] == [2, 2, 2, 2]
    for call in seen.calls:
        assert call.keys() == {"samples", "prompts", "outputs", "tokenizer", "number", "messages"}
        assert call["prompts"] == [PROMPTS[at] for at in call["number"]] and call["messages"] == [marker] * 2
        assert call["samples"] == [p + o for p, o in zip(call["prompts"], call["outputs"], strict=True)]


def scored(reward_fn, outputs, stops=(), per_token=True):
    renderer = Renderer(tiny.tokenizer())
    prompts = Prompts(["Q:"], "prompts", PromptEncoder(renderer, 5, None))
    ids = [renderer.tokenizer(output)["input_ids"] for output in outputs]
    return Reward(reward_fn, prompts, Texts(renderer, stops), 8, per_token=per_token)([0] * len(ids), ids)


def test_rewards_see_outputs_cut_at_a_stop_and_without_eos():
    seen = Watched()
    scored(seen, ["a b \nH: c", "ab <|end|>", "\nH:"], stops=["H:"])
    assert seen.calls[0]["outputs"] == ["a b", "ab ", ""] and seen.calls[0]["samples"] == ["Q:a b", "Q:ab ", "Q:"]


@pytest.mark.parametrize(
    ("given", "per_token", "passed_on"),
    [
        ([[1, 2, 3, 4, 5], [7]], True, [[1, 2, 12], [7]]),
        (torch.tensor([[1.0], [7.0]]), True, [1, 7]),
        ([torch.tensor(1.0), np.float32(7)], True, [1, 7]),
        ([[1, 2], [7]], False, [3, 7]),
    ],
)
def test_per_token_rewards(given, per_token, passed_on):
    assert scored(lambda samples: given, ["abc", "de"], per_token=per_token) == passed_on


def test_a_wrong_number_of_scores_is_refused():
    with pytest.raises(ValueError, match="a score for each of 2 samples"):
        scored(lambda samples: [1], ["a", "b"])


def test_a_stop_sequence_ends_sampling_and_its_ids_are_trained(config):
    letter = tiny.tokenizer().convert_tokens_to_ids("x")
    changes = {"method.gen_kwargs.suppress_tokens": [at for at in range(tiny.VOCABULARY) if at != letter]}
    seen = Watched(lambda outputs, **_: [[1.0] * 4 for _ in outputs])
    trainer = trlx.train(reward_fn=seen, stop_sequences=["xx"], config=config("ppo", changes))
    assert {text for call in seen.calls for text in call["samples"]} == {""}
    assert {(line["completion"], line["reward"]) for line in lines("ckpts/completions.jsonl")} == {("xx", 4)}
    assert logged(trainer, "completions/mean_length")[1] == 2 and logged(trainer, "reward/mean")[0] == 4


def test_samples_train_their_outputs_alone():
    tokenizer = tiny.tokenizer()
    a, b, c, d = tokenizer.convert_tokens_to_ids(list("abcd"))
    assert sample_rows(["ab", ("a", "b", "c", "d<|end|>")], [1, 2], Renderer(tokenizer)) == [
        {"input_ids": [tiny.BOS, a, b, tiny.EOS], "labels": [-100, a, b, tiny.EOS], "reward": 1},
        {"input_ids": [a, b, c, d, tiny.EOS], "labels": [-100, b, -100, d, tiny.EOS], "reward": 2},
    ]


def test_falcon_trains_with_half_of_seq_length_for_new_tokens(config, said):
    changes = {"train.seq_length": 512, "method.gen_kwargs.max_new_tokens": 256, "train.total_steps": 1}
    long, seen = "a" * 256 + "b" * 44, Watched()
    built = config("ppo", changes | {"method.gen_kwargs.eos_token_id": -1}, "falcon-rotary")
    trainer = trlx.train(reward_fn=seen, prompts=[long, "", "x", "y"], eval_prompts=[], config=built)
    assert sorted(seen.calls[0]["prompts"]) == ["", "a" * 256, "x", "y"]
    assert logged(trainer, "completions/min_length") == {1: 256}
    assert any("cut" in line and "seq_length=512" in line for line in said().splitlines())


def test_evaluation_prompts_are_cut_on_the_truncation_side_and_counted(config, said):
    seen, changes = Watched(lambda **_: {}), {"train.seq_length": 8, "tokenizer.truncation_side": "left"}
    trlx.train(samples=["ab"], eval_prompts=["abcde", "a"], metric_fn=seen, config=config("sft", changes))
    assert seen.calls[0]["prompts"] == ["cde", "a"] and "tokenizer" not in seen.calls[0]
    assert "1 of 2 eval_prompts are cut to the 3 tokens that seq_length=8 leaves" in said()


@pytest.mark.parametrize("method", ["ppo", "ilql"])
def test_t5(config, method):
    seen = Watched()
    data = {"prompts": PROMPTS} if method == "ppo" else {"samples": PAIRS, "rewards": [1, 0, 2, 3]}
    trainer = trlx.train(reward_fn=seen, eval_prompts=["one"], **data, config=config(method, family="t5"))
    assert seen.calls[0]["samples"] == ["one<sep>" + seen.calls[0]["outputs"][0]]
    assert not same_weights(trainer.model, tiny.model("t5"))
    batch, greedy = trainer.tokenizer(PROMPTS, padding=True, return_tensors="pt"), {"do_sample": False}
    ours = trainer.generate(**batch, **greedy, **{"beta": 0} if method == "ilql" else {})
    assert torch.equal(ours, trainer.model.eval().generate(**batch, **greedy, max_new_tokens=5))


def test_lora_from_a_dict_trains_and_is_saved_as_an_adapter(config):
    lora = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2}
    trainer = trlx.train(reward_fn=spread, prompts=PROMPTS, config=config("ppo", {"model.peft_config": lora}))
    trainer.save_pretrained()
    ids = torch.tensor([[5, 6, 7]])
    reloaded = AutoModelForCausalLM.from_pretrained("ckpts/hf_model")(ids).logits
    assert Path("ckpts/hf_model/adapter_config.json").exists()
    assert torch.allclose(reloaded, trainer.model(ids).logits) and not torch.allclose(
        reloaded, tiny.model()(ids).logits
    )


def test_more_unfrozen_layers_than_blocks_trains_them_all(config):
    trainer = trlx.train(samples=PAIRS, config=config("sft", {"model.num_layers_unfrozen": 9}))
    frozen = [name for name, weight in trainer.model.named_parameters() if not weight.requires_grad]
    assert frozen == ["base_model.model.embed_tokens.weight"]


def test_without_a_config_the_arguments_choose_the_method_and_the_model_gives_the_tokenizer(folders):
    with pytest.raises(ValueError, match="1 sample and 2 rewards"):
        trlx.train(folders(), samples=["a"], rewards=[1, 2])
    with pytest.raises(ValueError, match="reward_fn cannot be called on prompts"):
        trlx.train(folders(), lambda gold: gold)


def test_generate_gives_what_transformers_gives(config):
    trainer = trlx.train(tiny.model().config, samples=["ab", "cd"], config=config("sft"))
    batch = trainer.tokenizer(PROMPTS, padding=True, return_tensors="pt")
    stock = trainer.model.eval().generate(**batch, do_sample=False, max_new_tokens=7)
    options = {"do_sample": False, "max_new_tokens": 7}
    assert torch.equal(trainer.generate(**batch, **options), stock)
    assert torch.equal(trainer.generate_eval(batch["input_ids"], **options), stock)
    outputs = trainer.tokenizer.batch_decode(stock[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    assert trainer.generate(PROMPTS, **options) == outputs
    assert len(trainer.generate(**batch, num_return_sequences=2)) == 8
    with pytest.raises(ValueError, match="over the model's context"):
        trainer.generate(**batch, max_new_tokens=512)
