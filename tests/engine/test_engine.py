"""The public `Engine`, beside the stock model run one row at a time."""

import gc
import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import trunkline
import trunkline.methods
from tests import naive, runs, tiny
from tests.engine.test_memory import limit
from trunkline import Engine, Loss, Sample, TrunklineError

ROOT = Path(__file__).parents[2]
IDS = np.random.default_rng(0).integers(4, 200, (6, 14))
SAMPLES = [Sample.of(IDS[at // 2, :5], IDS[at, 5 : 9 + at]) for at in range(6)]
VALUES = [0.5, -1.0, 2.0, 0.25, -0.75, 1.5]
CHAT = [{"role": "user", "content": "Why?"}]


def engine_of(model=None, peft_config=None, **options):
    options = {"processing_class": tiny.tokenizer(), "use_cpu": True, "max_grad_norm": None} | options
    return Engine(tiny.model() if model is None else model, peft_config, **options)


def nll(batch):
    return -batch.logprobs.sum()


def squared(values):
    return lambda batch: (batch.per_sample(values) * batch.sum_by_sample(batch.logprobs) ** 2).sum()


def stock_gradient(loss, model=None, samples=SAMPLES, temperature=1.0):
    model = tiny.model() if model is None else model
    loss([naive.logprobs(model, sample, temperature) for sample in samples]).backward()
    return naive.gradient(model)


def stock_squared(logprobs):
    return sum(value * own.sum() ** 2 for value, own in zip(VALUES, logprobs, strict=False))


def applied_gradient(engine):
    seen = []
    engine.optim_step(before=lambda: seen.append(naive.gradient(engine.model)))
    return seen[0]


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2-hybrid"])
@pytest.mark.parametrize("budget", [1, 20, 1000])
def test_a_loss_that_squares_a_samples_logprob_has_the_stock_gradient(family, budget):
    engine = engine_of(tiny.model(family), max_tokens_per_microbatch=budget)
    result = engine.forward_backward(SAMPLES, squared(VALUES))
    assert naive.relative_error(naive.gradient(engine.model), stock_gradient(stock_squared, tiny.model(family))) < 1e-5
    with torch.no_grad():
        expected = stock_squared([naive.logprobs(tiny.model(family), sample) for sample in SAMPLES])
    assert result.loss == pytest.approx(float(expected), 1e-5)
    assert engine.forward(SAMPLES, squared(VALUES)).loss == pytest.approx(result.loss, 1e-5)


@pytest.mark.parametrize("together", [2, [2, 2, 2]])
def test_dpo_on_coupled_samples_has_the_stock_gradient(together):
    def pair_loss(ratios):
        return -torch.nn.functional.logsigmoid(0.5 * (ratios[::2] - ratios[1::2])).sum()

    engine = engine_of(max_tokens_per_microbatch=1, optim="sgd", learning_rate=0.01)
    engine.forward_backward(SAMPLES, nll)
    engine.optim_step()
    moved, start = tiny.model(), tiny.model()
    moved.load_state_dict(engine.model.state_dict())
    reference = [naive.logprobs(start, sample).detach() for sample in SAMPLES]
    expected = stock_gradient(
        lambda own: pair_loss(torch.stack([(a - b).sum() for a, b in zip(own, reference, strict=True)])) / 3, moved
    )

    def loss(batch):
        return pair_loss(batch.sum_by_sample(batch.logprobs - batch.reference))

    engine.forward_backward(SAMPLES, loss, together=together, reference=True, count=3)
    assert naive.relative_error(naive.gradient(engine.model), expected) < 1e-4
    for ours, theirs in zip(engine.logprobs(SAMPLES, reference=True), reference, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_values_may_be_lists_arrays_or_tensors(kind):
    engine, by_token = (
        engine_of(max_tokens_per_microbatch=20),
        [[v] * len(s.targets) for v, s in zip(VALUES, SAMPLES, strict=True)],
    )
    expected = sum(v * own.sum() for v, own in zip(VALUES, engine.logprobs(SAMPLES), strict=True))
    for loss in (
        lambda batch: (batch.per_sample(kind(VALUES)) * batch.sum_by_sample(batch.logprobs)).sum(),
        lambda batch: (batch.per_token(kind(VALUES)) * batch.logprobs).sum(),
        lambda batch: (batch.per_token([kind(own) for own in by_token]) * batch.logprobs).sum(),
    ):
        assert engine.forward(SAMPLES, loss).loss == pytest.approx(expected, 1e-5)


def test_statistics_are_means_over_all_micro_batches():
    engine = engine_of(max_tokens_per_microbatch=1)
    result = engine.forward_backward(SAMPLES, lambda batch: Loss(nll(batch), {"logprob": batch.logprobs}))
    assert result.metrics["logprob"] == pytest.approx(np.concatenate(engine.logprobs(SAMPLES)).mean(), 1e-5)


def in_three_calls(engine, between=lambda call: None):
    """The closure's variables change after each call, as they do in a user's loop."""
    values = []
    for call in range(3):
        between(call)
        values[:] = VALUES[2 * call : 2 * call + 2]
        engine.forward_backward(SAMPLES[2 * call : 2 * call + 2], squared(values))
    values.clear()


def test_gradients_add_up_over_calls_until_the_step():
    in_three_calls(engine := engine_of())
    assert naive.relative_error(applied_gradient(engine), stock_gradient(stock_squared)) < 1e-5
    assert not naive.gradient(engine.model).any()


@pytest.mark.parametrize("side", ["forward", "backward"])
def test_running_out_of_memory_keeps_the_gradient_of_earlier_calls(side, said):
    engine, sizes = engine_of(max_tokens_per_microbatch=64), []

    def fail_halfway(gradient):  # by now the upper layers have added this micro-batch's gradient
        if sizes[-1] > 13:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def between(call):
        if call == 2 and side == "forward":
            limit(engine.model, lambda size: size > 13)
        elif call == 2:
            limit(engine.model, sizes.append)
            engine.model.model.layers[0].mlp.down_proj.weight.register_hook(fail_halfway)

    in_three_calls(engine, between)
    assert "Out of memory" in said()
    assert naive.relative_error(applied_gradient(engine), stock_gradient(stock_squared)) < 1e-5


def test_an_overflow_in_float16_repeats_every_call_at_a_lower_scale():
    in_three_calls(engine := engine_of(fp16=True))
    seen = []
    result = engine.optim_step(before=lambda: seen.append(naive.gradient(engine.model)))
    assert result.applied and result.loss_scale < 2**16
    assert naive.relative_error(seen[0], stock_gradient(stock_squared)) < 1e-2


BAD_LOSSES = {
    r"scalar.*shape \[\d+\]": lambda batch: -batch.logprobs,
    "returned a float": lambda batch: nll(batch).item(),
    "no gradient": lambda batch: nll(batch).detach(),
    "loss is nan": lambda batch: nll(batch) * (torch.nan if 3 in batch.sample_ids else 1),
    "each of the call's 6 samples.*given 2": lambda batch: batch.per_sample([1, 2]).sum(),
    "a value for each target": lambda batch: batch.per_token([[1.0]] * 6).sum(),
    r"one number for each sample.*shape \[1\]": lambda batch: batch.per_sample(torch.ones(6, 1)).sum(),
    "gradient from batch alone": lambda batch: nll(batch) + torch.ones(2, requires_grad=True).square().sum(),
    "must be a tensor": lambda batch: Loss(nll(batch), {"note": "text"}),
}


@pytest.mark.parametrize("message", BAD_LOSSES)
def test_a_bad_loss_is_refused_and_adds_nothing(message):
    engine = engine_of(max_tokens_per_microbatch=1)

    def between(call):
        with pytest.raises(TrunklineError, match=message):
            engine.forward_backward(SAMPLES, BAD_LOSSES[message])

    in_three_calls(engine, between)
    between(3)
    assert naive.relative_error(applied_gradient(engine), stock_gradient(stock_squared)) < 1e-5


def test_values_for_the_wrong_samples_are_refused_although_their_total_length_fits():
    values = [np.ones(len(sample.targets)) for sample in reversed(SAMPLES)]
    with pytest.raises(TrunklineError, match="Sample 0 has 4 targets.*shape .9."):
        engine_of().forward(SAMPLES, lambda batch: batch.per_token(values).sum(), together=6)


def test_booleans_and_mixed_entries_count_as_numbers():
    def loss(batch):
        first = batch.logprobs == batch.logprobs[0]
        mixed = batch.per_sample([torch.tensor(2.0), True] * 3)
        stats = {"count": batch.sum_by_sample(batch.logprobs < 0), "share": batch.mean_by_sample(first)[0]}
        return Loss(mixed.sum(), stats)

    assert engine_of().forward(SAMPLES, loss, together=6).metrics == {"loss": 9, "count": 6.5, "share": 0.25}


@pytest.mark.parametrize("reference", [False, True])
def test_a_replay_has_the_dropout_masks_of_the_call(reference):
    def noisy(batch):
        return torch.rand(()) * squared(VALUES)(batch)

    engine = engine_of(tiny.model("gpt2"), max_tokens_per_microbatch=30)
    engine.forward_backward(SAMPLES, noisy, dropout=True, reference=reference)
    expected, failures = naive.gradient(engine.model), [torch.OutOfMemoryError("CUDA out of memory.")]

    def nothing(batch):
        if failures:
            raise failures.pop()
        return 0 * nll(batch)

    engine.forward_backward(SAMPLES, nothing)
    assert engine.policy.budget < 30
    assert naive.relative_error(applied_gradient(engine), expected) < 1e-6


def test_a_replay_that_cannot_keep_its_dropout_masks_says_so(said):
    engine = engine_of(max_tokens_per_microbatch=64)  # this model's dropout rate is 0
    engine.forward_backward(SAMPLES, squared(VALUES), dropout=True)
    limit(engine.model, lambda size: size > 13)
    engine.forward_backward(SAMPLES, squared(VALUES))
    assert "new dropout masks" in said()
    assert naive.relative_error(applied_gradient(engine), 2 * stock_gradient(stock_squared)) < 1e-5


def test_the_reference_has_no_dropout():
    result = engine_of(tiny.model("gpt2")).forward_backward(
        SAMPLES, lambda batch: Loss(nll(batch), {"reference": batch.reference}), dropout=True, reference=True
    )
    expected = torch.cat([naive.logprobs(tiny.model("gpt2"), sample) for sample in SAMPLES]).detach()
    assert result.metrics["reference"] == pytest.approx(float(expected.mean()), 1e-5)
    assert result.loss != pytest.approx(-float(expected.sum()), 1e-4)


def test_a_step_can_be_repeated_after_ctrl_c():
    def interrupt():
        raise KeyboardInterrupt

    engine = engine_of(fp16=True)
    engine.forward_backward(SAMPLES, squared(VALUES))
    with pytest.raises(KeyboardInterrupt):
        engine.optim_step(before=interrupt)  # the gradient has been unscaled by now
    assert (engine.step, engine.version) == (0, 1)
    assert naive.relative_error(applied_gradient(engine), stock_gradient(stock_squared)) < 1e-2


def test_a_teacher_scores_the_samples_of_another_engine():
    [group] = engine_of().sample(["Why?"], n=np.int64(2), max_new_tokens=4)
    teacher = engine_of(tiny.model(seed=1))
    for sample, ours in zip(group, teacher.logprobs(group), strict=True):
        np.testing.assert_allclose(ours, naive.logprobs(tiny.model(seed=1), sample).detach(), atol=1e-5)
    assert list(teacher.forward_backward(group, nll).metrics) == ["loss"]


def test_no_samples_may_be_kept_together():
    assert engine_of().forward_backward([], nll, together=0).loss == 0


def test_a_micro_batch_without_a_gradient_adds_zero():
    engine = engine_of(max_tokens_per_microbatch=1)
    engine.forward_backward(SAMPLES, lambda batch: nll(batch) if batch.sample_ids == [2] else torch.tensor(0.0))
    assert naive.relative_error(naive.gradient(engine.model), stock_gradient(lambda own: -own[2].sum())) < 1e-5


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda e: e.optim_step(), "Call forward_backward first"),
        (lambda e: (e.forward_backward(SAMPLES, nll), e.optim_step(), e.optim_step()), "Call forward_backward first"),
        (lambda e: (e.forward_backward(SAMPLES, nll), e.zero_grad(), e.optim_step()), "Call forward_backward first"),
        (lambda e: (e.forward_backward(SAMPLES, nll), e.save_state("state")), "gradient is waiting"),
        (lambda e: (e.forward_backward(SAMPLES, nll, last=True), e.forward_backward(SAMPLES, nll)), "last=True"),
        (lambda e: (e.forward_backward(SAMPLES, nll), e.set_optimizer()), "has an optimizer already"),
        (lambda e: e.forward_backward([SAMPLES], nll), r"samples\[0\].*Flatten"),
        (lambda e: e.forward_backward(SAMPLES, nll, together=4), "divides the 6 samples"),
        (lambda e: e.forward_backward(SAMPLES, nll, together=[2, 2]), "add up to 6"),
        (lambda e: e.forward_backward(SAMPLES, nll, count=0), "count"),
        (lambda e: e.logprobs([Sample.of([1], [999])]), r"samples\[0\] holds the token id 999"),
        (lambda e: e.logprobs([Sample.of([1], [5] * 600)]), "context is 512"),
        (lambda e: e.logprobs([*SAMPLES, *e.sample(["a"], 1, 2, temperature=0.5)[0]]), r"temperatures \[0.5, 1.0\]"),
        (lambda e: e.sample("Why?"), "Put a single one in a list"),
        (lambda e: e.sample(CHAT), "Put a single one in a list"),
        (lambda e: e.sample([[5], [5, -1]]), r"prompts\[1\] holds the token id -1"),
        (lambda e: e.sample([[5] * 300]), r"prompts\[0\] has 300 tokens"),
        (lambda e: e.sample(["a", "b" * 300]), r"prompts\[1\] has 300 tokens.*lower max_new_tokens=256"),
        (lambda e: e.sample(["a"], max_new_tokens=512), "max_new_tokens=512 must be less"),
        (lambda e: e.sample(["a"], max_new_tokens=0), "max_new_tokens must be"),
        (lambda e: e.encode(["a", "", "b"]), "row 1.*is empty"),
        (lambda e: e.encode(["a"], [""]), r"'completion' is empty. Fill it in\.$"),
        (lambda e: e.encode(["a", "b"], ["c", None]), r"completions\[1\] must be"),
        (lambda e: e.forward(SAMPLES, nll, together=2.0), "together must be"),
        (lambda e: e.sample(["a"], n=0), "n must be"),
        (lambda e: e.sample(["a"], tempreature=2), "Did you mean 'temperature'"),
        (lambda e: e.encode(["a", "b"], ["c"]), "2 prompts and 1 completions"),
        (lambda e: e.encode([[5, 6]], ["c"]), "must be token ids too"),
        (lambda e: e.load_state("nowhere"), "no folder"),
        (lambda e: Sample.of([], [5, 6]), "must start with a token that is not a target"),
    ],
)
def test_a_mistake_gets_a_clear_error(mistake, message):
    with pytest.raises(TrunklineError, match=message):
        mistake(engine_of())


def test_options_are_honoured_or_refused(said):
    for options, message in [({"save_steps": 3}, "does not take save_steps"), ({"bf61": True}, "'bf16'")]:
        with pytest.raises(TrunklineError, match=message):
            engine_of(**options)
    with pytest.raises(TrunklineError, match="keep_reference=True"):
        engine_of(keep_reference=False, ddp_timeout=5).logprobs(SAMPLES, reference=True)
    assert "ddp_timeout" in said()


def test_a_gradient_that_is_not_finite_is_an_error_or_is_skipped():
    for skip in (False, True):
        engine = engine_of(skip_nonfinite=skip)
        engine.forward_backward(SAMPLES, lambda batch: (0 * batch.logprobs).sqrt().sum())
        if skip:
            assert not engine.optim_step().applied
        else:
            with pytest.raises(TrunklineError, match="gradient is not finite"):
                engine.optim_step()
        assert torch.equal(naive.weights(engine.model), naive.weights(tiny.model())) and engine.step == skip


def test_the_steps_are_those_of_torchs_adamw():
    engine, stock = engine_of(learning_rate=1e-2, max_grad_norm=0.5, adam_epsilon=1e-3), tiny.model()
    optimizer = torch.optim.AdamW(stock.parameters(), 1e-2, eps=1e-3, weight_decay=0)
    for rate in (None, 3e-2, None):
        engine.forward_backward(SAMPLES, nll)
        result = engine.optim_step(rate)
        stock_gradient(lambda own: -torch.cat(own).sum(), stock)
        assert result.grad_norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5)), 1e-4)
        optimizer.param_groups[0]["lr"] = rate or 1e-2
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(naive.weights(engine.model), naive.weights(stock), atol=1e-5, rtol=0)


def test_an_optimizer_of_ones_own_steps_the_weights():
    engine = engine_of()
    engine.set_optimizer(torch.optim.SGD(engine.model.parameters(), 0.1))
    engine.forward_backward(SAMPLES, nll)
    engine.optim_step()
    moved = naive.weights(tiny.model()) - naive.weights(engine.model)
    assert naive.relative_error(moved, 0.1 * stock_gradient(lambda own: -torch.cat(own).sum())) < 1e-5


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_samples_hold_the_prompt_the_text_and_the_stock_logprobs(family):
    engine, tokenizer = engine_of(tiny.model(family)), tiny.tokenizer()
    rendered = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    groups = engine.sample(["Why?", CHAT, [7, 8, 9]], n=3, max_new_tokens=6, temperature=0.7)
    for group, prompt in zip(groups, (tokenizer("Why?")["input_ids"], rendered, [7, 8, 9]), strict=True):
        assert len({tuple(sample.target_ids) for sample in group}) == 3
        for sample, scored in zip(group, engine.logprobs(group), strict=True):
            context = sample.ids[: sample.targets[0]] if sample.source_ids is None else sample.source_ids
            assert context.tolist()[: len(prompt)] == prompt
            assert sample.text == tokenizer.decode(sample.target_ids, skip_special_tokens=True)
            expected = naive.logprobs(tiny.model(family), sample, 0.7).detach()
            np.testing.assert_allclose([sample.sampler_logprobs, scored], [expected, expected], atol=1e-4)
    again = engine.sample(["Why?"], n=3, max_new_tokens=6, temperature=0.7)
    assert [sample.target_ids for sample in again[0]] != [sample.target_ids for sample in groups[0]]


def test_sampling_follows_the_weights_and_only_fresh_samples_are_held_to_the_gap():
    engine = engine_of(learning_rate=0.05)
    [old] = engine.sample(["Why?"], n=4, max_new_tokens=8)
    assert engine.forward_backward(old, nll).metrics["sampling/sampling_logp_difference/mean"] < 1e-5
    engine.optim_step()
    assert list(engine.forward(old, nll).metrics) == ["loss"]
    [new] = engine.sample(["Why?"], n=4, max_new_tokens=8)
    assert engine.forward([*old, *new], nll).metrics["sampling/sampling_logp_difference/max"] < 1e-4

    engine.model.lm_head.weight.data.mul_(2)
    for call in (engine.logprobs, lambda samples: engine.forward_backward(samples, nll)):
        with pytest.raises(TrunklineError, match="Sampler and trainer disagree.*weights_changed"):
            call(new)
    engine.weights_changed()
    assert np.isfinite(engine.forward_backward(new, nll).loss)


def test_given_text_has_the_gradient_of_sft():
    prompts, completions = ["Rain is", CHAT], [" wet.", "Because."]
    rows = [{"prompt": "Rain is", "completion": " wet."}]
    rows += [{"prompt": CHAT, "completion": [{"role": "assistant", "content": "Because."}]}]
    engine = engine_of()
    samples = engine.encode(prompts, completions)
    assert [engine.tokenizer.decode(s.target_ids) for s in samples] == [" wet.<|end|>", "Because.<|end|>\n"]
    engine.forward_backward(samples, nll, count=sum(len(sample.targets) for sample in samples))
    assert naive.relative_error(naive.gradient(engine.model), runs.first_gradient(runs.sft(rows))) < 1e-5


def test_whole_texts_chats_and_ids_become_samples():
    engine, chat = engine_of(), [*CHAT, {"role": "assistant", "content": "So."}] * 2
    text, talk, ids = engine.encode(["Rain", chat, [5, 6, 7]])
    assert [engine.tokenizer.decode(s.target_ids) for s in (text, talk)] == ["ain<|end|>", "So.<|end|>\n" * 2]
    assert ids.target_ids == [6, 7]
    after_ids, after_text = engine.encode([[5, 6], "a"], [[7, 8], torch.tensor([9])])
    assert (after_ids.ids.tolist(), after_ids.target_ids, after_text.target_ids) == ([5, 6, 7, 8], [7, 8], [9])


def train(engine, steps):
    """Uses the sampler's and torch's random numbers, the reference, the schedule and the moments."""
    for _ in range(steps):
        [group] = engine.sample(["Why?"], n=4, max_new_tokens=6)
        values = torch.randn(4)

        def loss(batch, values=values):
            return (batch.per_token(values) * batch.logprobs + (batch.logprobs - batch.reference) ** 2).sum()

        engine.forward_backward(group, loss, reference=True)
        engine.optim_step()


def lora():
    return LoraConfig(r=2, target_modules="all-linear")


@pytest.mark.parametrize("adapter", [lambda: None, lora], ids=["full", "lora"])
def test_a_restored_engine_continues_exactly(adapter, model_folder):
    def build():
        return engine_of(model_folder, adapter(), learning_rate=1e-2, max_steps=5, warmup_steps=1)

    train(unbroken := build(), 1)
    unbroken.save_state("state")
    train(unbroken, 1)
    unbroken.save_state("state")  # in the place of the first
    train(unbroken, 2)
    expected = naive.weights(unbroken.model)
    for engine in (build(), unbroken):
        engine.load_state("state")
        assert engine.step == 2
        train(engine, 2)
        assert torch.equal(naive.weights(engine.model), expected)


def test_samples_from_before_a_load_are_not_taken_for_fresh_ones():
    engine = engine_of(learning_rate=0.05)
    engine.save_state("state")
    train(engine, 1)
    [group] = engine.sample(["Why?"], n=2, max_new_tokens=4)
    engine.load_state("state")
    train(engine, 1)
    assert list(engine.forward(group, nll).metrics) == ["loss"]


def test_a_state_is_refused_unless_it_is_whole_and_this_engines(model_folder):
    engine_of(model_folder, keep_reference=False).save_state("state")
    cases = {"another model or adapter": {"peft_config": lora()}, "optim='adamw_torch'": {"optim": "sgd"}}
    for message, options in (cases | {"holds no reference": {}}).items():
        with pytest.raises(TrunklineError, match=message):
            engine_of(model_folder, **options).load_state("state")
    with pytest.raises(TrunklineError, match="not written by save_state"):
        engine_of().load_state(model_folder)
    Path("state/model.safetensors").write_bytes(b"torn")
    with pytest.raises(TrunklineError, match="model.safetensors is damaged"):
        engine_of(keep_reference=False).load_state("state")


def test_saving_deletes_nothing_of_the_users(model_folder):
    engine = engine_of(model_folder)
    engine.save_state("state")
    Path("state/notes.txt").write_text("mine")
    for folder in ("state", "."):
        with pytest.raises(TrunklineError, match="files that it did not write"):
            engine.save_state(folder)
    tiny.model(seed=1).save_pretrained("model")
    for _ in range(2):
        engine.save_model("model")
    assert [path.name for path in Path("model").glob("earlier-*")] == ["earlier-1"]
    kept = AutoModelForCausalLM.from_pretrained("model/earlier-1")
    assert torch.equal(naive.weights(kept), naive.weights(tiny.model(seed=1)))


@pytest.mark.parametrize(
    ("adapter", "loader"), [(lambda: None, AutoModelForCausalLM), (lora, AutoPeftModelForCausalLM)]
)
def test_the_saved_model_loads_in_the_stock_library(adapter, loader, model_folder):
    train(engine := engine_of(model_folder, adapter(), learning_rate=1e-2), 2)
    engine.save_model("saved")
    saved = loader.from_pretrained("saved")
    assert len(AutoTokenizer.from_pretrained("saved")) == len(engine.tokenizer)
    for sample, ours in zip(SAMPLES, engine.logprobs(SAMPLES), strict=True):
        np.testing.assert_allclose(naive.logprobs(saved, sample).detach(), ours, atol=1e-5)
        assert np.abs(naive.logprobs(tiny.model(), sample).detach().numpy() - ours).max() > 1e-3


def test_the_example_is_short_and_has_the_gradient_of_grpo_trainer():
    path = ROOT / "examples" / "grpo_from_scratch.py"
    assert len(path.read_text().splitlines()) <= 60
    step = runpy.run_path(str(path))["grpo_step"]
    step.__globals__["json_reward"] = reward = lambda completions, person, **_: [
        sum(map(ord, reply[0]["content"])) % 7 + number for reply, number in zip(completions, person, strict=True)
    ]
    rows = [{"prompt": [{"role": "user", "content": text}], "person": at} for at, text in enumerate(runs.PROMPTS[:4])]
    options = {"num_generations": 8, "per_device_train_batch_size": 32, "max_completion_length": 40, "max_steps": 1}
    expected = runs.first_gradient(
        runs.grpo(rewards=reward, rows=rows, shuffle_dataset=False, stop_token_ids=None, **options)
    )
    engine, seen = engine_of(), []
    engine.optimizer.register_step_pre_hook(lambda *_: seen.append(naive.gradient(engine.model)))
    step(engine, rows)
    assert naive.relative_error(seen[0], expected) < 1e-5


@pytest.mark.parametrize("build", [engine_of, runs.grpo, lambda: runs.preference("DPO"), lambda: runs.sft(runs.PAIRS)])
def test_nothing_needs_the_garbage_collector_to_be_freed(build):
    gc.disable()
    try:
        owner = build()
        if isinstance(owner, Engine):
            train(owner, 1)
        else:
            owner.train()
        references = weakref.ref(owner), weakref.ref(getattr(owner, "engine", owner))
        del owner
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_subclass_of_a_method_changes_the_trainers_loss():
    class Doubled(trunkline.methods.GRPO):
        def advantages(self, rewards):
            return 3 * super().advantages(rewards)

        def objective(self, batch, ratio, advantage):
            return -2 * ratio * advantage

    class DoubledTrainer(trunkline.GRPOTrainer):
        method_class = Doubled

    def build(**options):
        args = trunkline.GRPOConfig(**runs.OPTIONS | {"output_dir": "own"} | options)
        return DoubledTrainer(tiny.model(), runs.spread_reward, args, runs.ROWS, processing_class=tiny.tokenizer())

    assert naive.relative_error(runs.first_gradient(build()), 6 * runs.first_gradient(runs.grpo())) < 1e-5
    for options in ({"loss_type": "vespo"}, {"scale_rewards": "gdpo"}):
        with pytest.raises(TrunklineError, match="would bypass your"):
            build(**options)
