"""The balancing loss and the experts' load, against the stock model on the unshared rows of the whole update."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig

import trunkline
from tests import naive, runs, tiny
from tests.experts import mixtures
from tests.experts.mixtures import likelihood, stock_balancing, stock_gradient
from trunkline import TrunklineError

WEIGHT = 5.0  # large, so that an error in the balancing gradient is not lost in the likelihood's
SPLIT = {"max_tokens_per_microbatch": 20}
REENTRANT = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}


def assert_stock(engine, samples, balancing_only=(), **options):
    expected, loss, balancing = stock_gradient(engine.model, samples, WEIGHT, balancing_only)
    measured = engine.forward(samples, likelihood, count=10, balancing_only=balancing_only)
    result = engine.forward_backward(samples, likelihood, count=10, balancing_only=balancing_only, **options)
    for found in (measured, result):
        assert (found.loss, found.metrics["aux_loss"]) == pytest.approx((loss, balancing), rel=1e-5)
    assert naive.relative_error(naive.gradient(engine.model), expected) < 2e-5
    engine.zero_grad()


@pytest.mark.parametrize("family", [*mixtures.NAMED, "phimoe"])
def test_value_and_gradient_are_the_stock_models_whatever_the_micro_batches(family):
    engine = mixtures.engine(mixtures.model(family), router_aux_loss_coef=WEIGHT)
    for engine.policy.budget in (1000, 20):
        assert_stock(engine, mixtures.rows())


@pytest.mark.parametrize(
    "options",
    [
        {"gradient_checkpointing": True},
        REENTRANT,
        {"num_layers_unfrozen": 1},
        {"peft_config": LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)} | REENTRANT,
        {"peft_config": LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)},
    ],
)
def test_checkpointing_adapters_and_the_reference_change_nothing(options):
    engine = mixtures.engine(mixtures.model(), router_aux_loss_coef=WEIGHT, **SPLIT | options)
    engine.forward_backward(mixtures.rows(), likelihood)
    engine.optim_step(learning_rate=0.01)  # so that the reference chooses other experts
    engine.model.eval()
    assert_stock(engine, mixtures.rows(), reference=True)


def test_unscored_rows_count_and_the_loss_function_never_sees_them():
    engine, rows = mixtures.engine(mixtures.model(), router_aux_loss_coef=WEIGHT), mixtures.rows()
    for engine.policy.budget in (1000, 20):
        assert_stock(engine, rows[1:3], [rows[0], *rows[3:]])
        sums = engine.forward(
            rows[3:],
            lambda batch: batch.sum_by_sample(batch.logprobs) @ batch.per_sample([0, 0, 1]),
            balancing_only=rows[:3],
        )
        expected = naive.logprobs(engine.model, rows[5]).sum().item()
        assert sums.loss - WEIGHT * sums.metrics["aux_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_replay_after_a_failure_keeps_the_balancing_gradient():
    engine, rows = mixtures.engine(mixtures.model(), router_aux_loss_coef=WEIGHT, **SPLIT), mixtures.rows()
    expected, found = stock_gradient(engine.model, rows[:4], WEIGHT, rows[4:])[0], []
    engine.forward_backward(rows[:4], likelihood, count=10, balancing_only=rows[4:])
    with pytest.raises(TypeError):
        engine.forward_backward(rows, lambda batch: likelihood(batch) / (0 not in batch.sample_ids or None))
    engine.policy.budget = 30
    engine.optim_step(before=lambda: found.append(naive.gradient(engine.model)))
    assert naive.relative_error(found[0], expected) < 2e-5


def test_the_loss_scale_of_float16_covers_the_balancing_gradient():
    model, rows, found = mixtures.model(), mixtures.rows(), []
    expected = stock_gradient(model, rows, 500.0)[0]
    engine = mixtures.engine(model, router_aux_loss_coef=500.0, fp16=True, **SPLIT)
    engine.forward_backward(rows, likelihood, count=10)
    engine.optim_step(before=lambda: found.append(naive.gradient(model)))
    assert naive.relative_error(found[0], expected) < 0.02


def test_with_dropout_the_experts_are_counted_under_the_masks_that_are_trained():
    engine = mixtures.engine(mixtures.model(attention_dropout=0.5), router_aux_loss_coef=WEIGHT, **SPLIT)
    seen = []
    engine.model.model.layers[1].mlp.gate.register_forward_hook(lambda _, __, out: seen.append(out[0].detach()))
    for _ in range(2):
        engine.forward_backward(mixtures.rows(), likelihood, dropout=True)
    first, second = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    counted, trained = first[: len(first) // 2], first[len(first) // 2 + 1 :]
    assert counted and all(torch.allclose(a, b, atol=1e-5) for a, b in zip(counted, trained, strict=True))
    assert not any(torch.allclose(a, b, atol=1e-5) for a, b in zip(first, second, strict=True))


def test_only_the_micro_batches_after_the_first_are_computed_twice():
    engine, rows, sizes = mixtures.engine(mixtures.model(), router_aux_loss_coef=WEIGHT), mixtures.rows(), []
    engine.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel()))
    assert engine.forward_backward(rows, likelihood).tokens_computed == sum(sizes) == 6 + 2 + 4 + 2 * 12
    engine.policy.budget, sizes[:] = 20, []
    computed = engine.forward_backward(rows, likelihood).tokens_computed
    assert sum(sizes) == computed and sorted(sizes) == [14, 14, 18, 18, 20]


@pytest.mark.slow
@pytest.mark.parametrize("family", mixtures.NAMED)
def test_a_default_grpo_step_makes_no_pass_to_count_experts(family):
    rows, sizes = [{"prompt": "A stem that all share. " * 8 + prompt} for prompt in runs.PROMPTS[:4]], []
    trainer = runs.grpo(mixtures.model(family), rows=rows, max_steps=1, per_device_train_batch_size=16)
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel()))
    trainer.train()
    [logged] = runs.lines("out/metrics.jsonl")
    assert ("aux_loss" in logged) == (family not in ("llama4_text", "deepseek_v3"))
    assert sum(sizes) <= 2.5 * logged["perf/tokens_distinct"]  # a third pass would make it about 3


@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_text"])
def test_the_load_is_that_of_the_experts_that_ran_even_with_no_balancing_loss(family):
    model, rows = mixtures.model(family), mixtures.rows()
    routers, load = [one for one in model.modules() if type(one).__name__.endswith("Router")], np.zeros((2, 8))

    def count(router, _, output):
        chosen = output[2] if family == "deepseek_v3" else output[0].nonzero()[:, 1]
        load[routers.index(router)] += np.bincount(chosen.flatten(), minlength=8)

    hooks = [router.register_forward_hook(count) for router in routers]
    for row in rows:
        model(torch.tensor(row.ids[None, :-1]))
    for hook in hooks:
        hook.remove()
    load *= 8 / load.sum(1, keepdims=True)
    metrics = mixtures.engine(model, gradient_checkpointing=True, **SPLIT).forward_backward(rows, likelihood).metrics
    del metrics["loss"]
    assert metrics == pytest.approx(
        {
            "experts/max_load": load.max(1).mean(),
            "experts/min_load": load.min(1).mean(),
            "experts/worst_layer_load": load.max(),
            "experts/unused": (load == 0).mean(),
        }
    )


@pytest.mark.parametrize("masks", [False, True])
def test_grpo_counts_the_rows_that_trl_counts(masks):
    """Those are also the rows with no advantage, and the prompts of masked completions."""

    def run(**options):
        reward = runs.Recorder(
            lambda completion_ids, number, **_: [
                i[0] * (n == number[0]) for i, n in zip(completion_ids, number, strict=True)
            ]
        )
        model = mixtures.model(router_aux_loss_coef=WEIGHT)
        trainer = runs.grpo(model, reward, max_steps=1, mask_truncated_completions=masks, **SPLIT | options)
        return runs.first_gradient(trainer), reward.calls[0], trainer.state.log_history[0]

    (with_loss, call, logged), (without, _, plain) = run(), run(router_aux_loss_coef=0, output_dir="plain")
    ended = [ids[-1] in (tiny.EOS, *runs.OPTIONS["stop_token_ids"]) for ids in call["completion_ids"]]
    assert any(ended) and not all(ended)
    parts = zip(call["prompts"], call["completion_ids"], ended, strict=True)
    rows = [tiny.tokenizer()(prompt).input_ids + (ids if end or not masks else []) for prompt, ids, end in parts]
    (balancing := stock_balancing(model := mixtures.model(), rows)).backward()
    assert naive.relative_error(with_loss - without, WEIGHT * naive.gradient(model)) < 2e-5
    assert logged["aux_loss"] == pytest.approx(balancing.item(), rel=1e-5) and "aux_loss" not in plain
    assert logged["loss"] == pytest.approx(plain["loss"] + WEIGHT * balancing.item(), rel=1e-5)
    page = Path("plain/report.html").read_text()
    assert "busiest in a layer" in page and "Balancing loss" not in page


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SFT", "DPO", "KTO"])
def test_the_first_step_is_trls(method):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    labelled = [
        {"prompt": p["prompt"], "completion": p[s], "label": s == "chosen"}
        for p in runs.PAIRS[:2]
        for s in ("chosen", "rejected")
    ]
    rows = {"SFT": [{"text": p["prompt"] + p["chosen"]} for p in runs.PAIRS], "DPO": runs.PAIRS, "KTO": labelled}[
        method
    ]
    mixtures.model().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    options = {"use_cpu": True, "bf16": False, "max_steps": 1, "per_device_train_batch_size": 4, "logging_steps": 1}
    options |= {"save_strategy": "no", "report_to": "none", "max_grad_norm": 0, "gradient_checkpointing": False}
    options |= {"model_init_kwargs": {"router_aux_loss_coef": WEIGHT, "output_router_logits": True}}
    found = []
    for library, own in ((trl, {}), (trunkline, SPLIT)):
        config = getattr(library, f"{method}Config")(library.__name__, **copy.deepcopy(options) | own)
        trainer = getattr(library, f"{method}Trainer")(
            "model", args=config, train_dataset=datasets.Dataset.from_list(rows)
        )
        found.append((runs.first_gradient(trainer), trainer.state.log_history[0]))
    (theirs, their_log), (ours, our_log) = found
    assert naive.relative_error(ours, theirs) < 1e-4
    assert [our_log[name] for name in ("loss", "aux_loss")] == pytest.approx(
        [their_log[name] for name in ("loss", "aux_loss")], rel=1e-4
    )


def test_an_evaluation_has_the_loss_of_training():
    rows = [{"text": pair["prompt"]} for pair in runs.PAIRS]
    trainer = runs.sft(rows, mixtures.model(), router_aux_loss_coef=WEIGHT)
    before = trainer.evaluate(rows)
    trainer.train()
    logged = next(line for line in trainer.state.log_history if "loss" in line)
    assert (before["eval_loss"], before["eval_aux_loss"]) == pytest.approx((logged["loss"], logged["aux_loss"]))


def test_the_models_own_coefficient_applies_where_trl_and_the_model_apply_it():
    assert runs.grpo(mixtures.model()).engine.router_aux_loss_coef == 0.001
    assert runs.grpo(mixtures.model("llama4_text")).engine.router_aux_loss_coef == 0  # its forward has no such loss
    assert mixtures.engine(mixtures.model()).router_aux_loss_coef == 0
    mixtures.model().save_pretrained("model")
    assert mixtures.engine("model", model_init_kwargs={"router_aux_loss_coef": 0.5}).router_aux_loss_coef == 0.5


def test_a_model_with_no_routers_refuses_a_coefficient():
    with pytest.raises(TrunklineError, match="router_aux_loss_coef=0.5, but LlamaForCausalLM has no balancing loss"):
        runs.grpo(router_aux_loss_coef=0.5)
    runs.grpo(router_aux_loss_coef=0)


def test_a_resume_keeps_the_loss_on_or_off():
    def train(folder, steps, resume=None, **options):
        rows = [{"text": "Rain is wet."}]
        trainer = runs.sft(
            rows, mixtures.model(), output_dir=folder, max_steps=steps, save_strategy="steps", save_steps=1, **options
        )
        trainer.train(resume)
        return "aux_loss" in runs.lines(f"{folder}/metrics.jsonl")[-1]

    assert train("on", 1) and train("on", 2, True)
    assert not train("off", 1, router_aux_loss_coef=0) and train("off", 2, True)
    assert json.loads(Path("off/checkpoint-2/run_state.json").read_text())["balances_experts"]


def test_an_evaluation_in_several_parts_has_the_stock_loss_of_all_its_rows():
    rows = [{"input_ids": [5 + number // 100] * 3 + [10 + number % 7]} for number in range(300)]
    stock = mixtures.stock_balancing(mixtures.model(), [row["input_ids"] for row in rows]).item()
    with_it, without = (runs.sft(rows, mixtures.model(), router_aux_loss_coef=c).evaluate(rows) for c in (WEIGHT, 0))
    assert with_it["eval_aux_loss"] == pytest.approx(stock, rel=1e-5)
    assert with_it["eval_loss"] == pytest.approx(without["eval_loss"] + WEIGHT * stock, rel=1e-5)


def test_model_init_kwargs_can_give_a_coefficient_that_the_config_has_no_field_for():
    mixtures.model("deepseek_v3").save_pretrained("model")
    assert mixtures.engine("model", model_init_kwargs={"router_aux_loss_coef": 0.5}).router_aux_loss_coef == 0.5
    with pytest.raises(TrunklineError, match="must be a number of 0 or more, and is -1"):
        mixtures.engine("model", model_init_kwargs={"router_aux_loss_coef": -1})
