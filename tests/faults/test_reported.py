"""Small inputs on which users of post-training libraries have seen wrong results, mostly without a message."""

import json
import math
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import naive, tiny
from tests.distributed.launch import assert_same_run, free_port
from tests.methods.test_grpo import naive_gradient, rows_of, watch
from tests.methods.test_ppo import ppo
from tests.rollout.stage import encode, script
from tests.runs import Recorder, first_gradient, grpo, lines, sft, spread_reward
from trunkline import RFTConfig, RFTTrainer, TrunklineError, distributed
from trunkline.model.probe import build_policy
from trunkline.rewards import accuracy
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.sampler import Request
from trunkline.types import Sample, SamplingSpec

GAP = "sampling/sampling_logp_difference/max"


def trains_on(trainer, rows, family="llama"):
    """`rows` are (ids, labels), for transformers' own loss."""
    return naive.relative_error(first_gradient(trainer), naive.supervised_gradient(tiny.model(family), rows)) < 1e-4


def labelled(*pieces):
    """Texts that are context and target in turn."""
    labels = [token if at % 2 else -100 for at, piece in enumerate(pieces) for token in encode(piece)]
    return [token for piece in pieces for token in encode(piece)], labels


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.mark.parametrize("family", ["llama", "falcon-alibi"])
def test_an_eos_that_is_also_the_pad_is_attended_and_trained_beside_a_shorter_row(family):
    rows, model = [[5, 2, 6, 2], [7, 2]], tiny.model(family, pad_token_id=tiny.EOS)
    expected = naive.supervised_gradient(tiny.model(family, pad_token_id=tiny.EOS), [(row, row) for row in rows])
    trainer = sft([{"input_ids": row} for row in rows], model, tiny.tokenizer(pad_token="<|end|>"))
    assert naive.relative_error(first_gradient(trainer), expected) < 1e-4


@pytest.mark.parametrize("other", ["ab", "abcdefg"], ids=["no padding", "padded"])
def test_ppos_score_is_the_return_of_every_token_up_to_eos(monkeypatch, other):
    reward = Recorder(lambda completions, **_: [1.0] * len(completions))
    options = {"gamma": 1, "lam": 1, "init_kl_coef": 0, "per_device_train_batch_size": 2, "max_steps": 1}
    rows = [{"prompt": "One"}, {"prompt": "Two"}]
    trainer = ppo(tiny.model("falcon-alibi"), reward, rows, stop_token_ids=None, **options)
    script(monkeypatch, {"One": ["ab"], "Two": [other]})
    trainer.train()
    [logged] = lines("out/metrics.jsonl")
    assert [*encode("ab"), tiny.EOS] in reward.calls[0]["completion_ids"]
    assert (logged["returns/min"], logged["returns/max"]) == pytest.approx((1, 1), abs=1e-5)


def test_the_answer_is_trained_whatever_stands_before_its_marker():
    prompts = ["Reply: ", "Say it.Reply: ", "Say it\nReply: ", "Reply: yes\nReply: "]
    trainer = sft([{"prompt": prompt, "completion": "yes"} for prompt in prompts])
    assert trains_on(trainer, [labelled(prompt, "yes<|end|>") for prompt in prompts])


@pytest.mark.parametrize("family", ["llama", "falcon-alibi"], ids=["fast path", "fallback"])
def test_assistant_turns_alone_are_trained_under_a_template_without_markers(family):
    trainer = sft([{"messages": chat("a", "b", "c", "d")}], tiny.model(family), assistant_only_loss=True)
    asked = "<|start|>user\n{}<|end|>\n<|start|>assistant\n".format
    assert trains_on(trainer, [labelled(asked("a"), "b<|end|>\n", asked("c"), "d<|end|>\n")], family)
    assert trainer.processing_class.chat_template == tiny.CHATML


def test_the_fast_path_and_the_plain_one_give_a_chat_the_same_loss_and_gradient():
    def step(plain):
        trainer = sft([{"prompt": chat("Why?"), "completion": chat("", "Because.")[1:]}])
        policy = trainer.engine.policy
        assert policy.fallback is None
        if plain:
            policy.fallback, policy.fast_layers = "this test asks for it", False
        return first_gradient(trainer), trainer.state.log_history[0]["loss"]

    (fast, fast_loss), (plain, plain_loss) = step(False), step(True)
    ids, labels = labelled("<|start|>user\nWhy?<|end|>\n<|start|>assistant\n", "Because.<|end|>\n")
    stock = tiny.model()(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
    assert naive.relative_error(fast, plain) < 1e-4 and [fast_loss, plain_loss] == pytest.approx([stock] * 2, 1e-5)


SHARED = {"conversations": [{"from": who, "value": who[0]} for who in ("system", "human", "gpt")]}


def test_a_row_keeps_its_system_turn_alone_and_in_a_file_and_an_unknown_role_names_its_line():
    text = "<|start|>system\ns<|end|>\n<|start|>user\nh<|end|>\n<|start|>assistant\n"
    others = [{"instruction": "q", "input": "", "output": "a"}, {"messages": chat("x", "y"), "extra": {"k": 1}}]
    for rows in ([SHARED], write("mixed.jsonl", [SHARED, *others])):
        trainer = sft(
            rows, assistant_only_loss=True, train_sampling_strategy="sequential", per_device_train_batch_size=1
        )
        assert trains_on(trainer, [labelled(text, "g<|end|>\n")])
    with pytest.raises(TrunklineError, match="told.jsonl, line 2: .*'narrator' is unknown"):
        sft(write("told.jsonl", [SHARED, {"conversations": [{"from": "narrator", "value": "n"}]}]))


@pytest.mark.parametrize("new", [32, 40])
def test_new_tokens_that_leave_no_room_for_a_prompt_are_refused_before_weights_load(new):
    tiny.model().config.save_pretrained("weightless")
    tiny.tokenizer().save_pretrained("weightless")
    with pytest.raises(TrunklineError, match=f"seq_length=32 with max_new_tokens={new}"):
        grpo("weightless", seq_length=32, max_completion_length=new)


@pytest.mark.parametrize("family", ["llama", "lfm2-hybrid", "mamba", "linear attention"])
def test_a_row_does_not_move_when_its_neighbour_changes(family, monkeypatch):
    linear = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "mlp_only_layers": [0, 1]}
    linear |= {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
    monkeypatch.setitem(tiny.FAMILIES, "linear attention", ("qwen3_next", tiny.FAMILIES["llama"][1] | linear))
    policy, row = build_policy(model := tiny.model(family)), Sample.of([90, 91], [92, 93, 94])
    alone = naive.logprobs(model, row).detach()
    for neighbour in (Sample.of([5, 6], [7, 8, 9, 10]), Sample.of([40, 41], [42, 43, 44, 45])):
        assert len(list(policy.batches([neighbour, row]))) == 1
        assert np.allclose(policy.score([neighbour, row])[1].logprobs, alone, atol=1e-5)


def test_ppos_first_ratio_is_one_with_learned_positions_and_prompts_of_unlike_length():
    rows = [{"prompt": "ab"}, {"prompt": "abcdefghi"[::-1]}]
    trainer = ppo(tiny.model("gpt2"), reward := Recorder(), rows, per_device_train_batch_size=2, max_steps=1)
    trainer.train()
    [logged], [call] = lines("out/metrics.jsonl"), reward.calls
    samples = [Sample.of(encode(p), ids) for p, ids in zip(call["prompts"], call["completion_ids"], strict=True)]
    logits = torch.cat([naive.logits(tiny.model("gpt2"), sample) for sample in samples])
    unbatched = torch.distributions.Categorical(logits=logits).entropy().mean().item()
    assert (logged["ratio"], logged["entropy"]) == pytest.approx((1, unbatched), abs=1e-5) and logged[GAP] < 1e-4


def test_dapo_divides_by_the_tokens_of_the_update_and_not_of_the_rollout():
    sizes = {"per_device_train_batch_size": 4, "steps_per_generation": 4, "gradient_accumulation_steps": 2}
    _, [call], gradients, models = watch(tiny.model(), loss_type="dapo", **sizes)
    assert len(rows := rows_of(call)) == 16
    for step, gradient in enumerate(gradients):
        assert naive.relative_error(gradient, naive_gradient(models[step], rows[8 * step :][:8], models[0])) < 1e-4


@pytest.mark.parametrize(("batch", "accumulation"), [(4, 1), (1, 4)])
def test_accumulation_leaves_the_gradient_of_very_unequal_rows_alone(batch, accumulation):
    rows = [list(range(50 + length, 51 + 2 * length)) for length in (1, 3, 10, 30)]
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    trainer = sft([{"input_ids": row} for row in rows], max_tokens_per_microbatch=batch**3, **sizes)
    assert trains_on(trainer, [(row, row) for row in rows])


def test_one_token_at_half_temperature_has_the_same_log_prob_in_sampler_and_trainer():
    trainer, [call], [gradient], _ = watch(tiny.model(), temperature=0.5, max_completion_length=1, max_steps=1)
    assert trainer.state.log_history[0][GAP] < 1e-5
    assert naive.relative_error(gradient, naive_gradient(tiny.model(), rows_of(call), temperature=0.5)) < 1e-4


@pytest.mark.parametrize("narrowing", [{"top_k": 2}, {"top_p": 0.7}], ids=str)
def test_narrowed_sampling_leaves_the_ratio_at_one(narrowing):
    def three_tokens():
        model = tiny.model("phi")
        with torch.no_grad():
            model.lm_head.weight.zero_()
            model.lm_head.bias.fill_(-40)[50:53] = torch.tensor([0.5, 0.3, 0.2]).log()
        return model

    trainer, [call], [gradient], _ = watch(three_tokens(), num_iterations=2, max_steps=1, **narrowing)
    assert {token for ids in call["completion_ids"] for token in ids} == {50, 51}
    assert naive.relative_error(gradient, naive_gradient(three_tokens(), rows_of(call))) < 1e-4
    assert trainer.state.log_history[0][GAP] < 1e-5


def test_the_rollout_after_a_large_update_comes_from_the_new_weights():
    trainer, calls, _, (old, new) = watch(tiny.model(), learning_rate=0.1)
    sample = rows_of(calls[1])[0][0]
    assert (naive.logprobs(old, sample) - naive.logprobs(new, sample)).abs().max() > 0.5
    assert trainer.state.log_history[1][GAP] < 1e-4


def test_an_encoder_decoder_that_starts_at_the_pad_scores_just_its_output(monkeypatch):
    trainer = ppo(tiny.model("t5"), rows=[{"prompt": "Why?"}], per_device_train_batch_size=1, max_steps=1)
    script(monkeypatch, ["x"])
    trainer.train()
    source, output = torch.tensor([encode("Why?")]), torch.tensor([[*encode("x"), tiny.EOS]])
    entropies = torch.distributions.Categorical(logits=tiny.model("t5")(source, labels=output).logits).entropy()
    [logged] = lines("out/metrics.jsonl")
    assert logged["completions/mean_length"] == 2 and logged[GAP] < 1e-4
    assert logged["entropy"] == pytest.approx(entropies.mean().item(), abs=1e-5)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_greedy_decoding_uses_the_cache_under_gradient_checkpointing(checkpointing):
    expected = tiny.model().generate(torch.tensor([[5, 6]]), max_new_tokens=16, do_sample=False, eos_token_id=None)
    model, fed = tiny.model().train(), []
    if checkpointing:
        model.activation_checkpointing_enable()
    sampler = build_sampler(build_policy(model), tiny.tokenizer().decode)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: fed.append(x[0].numel()))
    [[sample]] = sampler.sample([Request((5, 6), 1, (0,))], SamplingSpec(16, temperature=0))
    assert sample.ids.tolist() == expected[0].tolist() and sum(fed) == 2 + 15


def test_a_streams_groups_each_hold_one_prompt():
    scores = Recorder(lambda **_: [0.0, 1.0, 10.0, 11.0])
    options = {"num_generations": 2, "per_device_train_batch_size": 4, "scale_rewards": "none", "max_steps": 1}
    grpo(rewards=scores, rows=({"prompt": prompt} for prompt in "AB"), shuffle_dataset=False, **options).train()
    found = [(line["group"], line["prompt"], line["advantage"]) for line in lines("out/completions.jsonl")]
    assert found == [(0, "A", -0.5), (0, "A", 0.5), (1, "B", -0.5), (1, "B", 0.5)]


def test_a_completion_without_a_score_is_counted_and_leaves_the_baseline():
    options = {"num_generations": 3, "per_device_train_batch_size": 3, "scale_rewards": "none", "max_steps": 1}
    grpo(rewards=lambda **_: [-1, -3, None], **options).train()
    assert [line["advantage"] or 0 for line in lines("out/completions.jsonl")] == [1, -1, 0]
    assert lines("out/metrics.jsonl")[0]["rewards/unscored"] == 1


def test_one_none_from_one_of_two_rewards_gives_a_finite_update():
    trainer = grpo(rewards=[spread_reward, lambda **_: [None] + [1.0] * 7], max_steps=1)
    gradient = first_gradient(trainer)
    assert gradient.isfinite().all() and gradient.any() and math.isfinite(trainer.state.log_history[0]["loss"])


def test_groups_that_differ_from_each_other_but_not_within_are_said_to_give_no_signal():
    options = {"num_generations": 2, "per_device_train_batch_size": 4, "max_steps_without_signal": 2, "max_steps": 3}
    with pytest.raises(TrunklineError, match="No learning signal .*group"):
        grpo(rewards=lambda **_: [1, 1, 5, 5], **options).train()


def test_seven_is_seven_in_a_worker_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(accuracy, ["7", "8"], ["7", "7"]).result() == [1, 0]


def test_a_thousand_small_updates_add_up_on_a_half_precision_model():
    options = {"learning_rate": 1e-5, "lr_scheduler_type": "constant", "weight_decay": 0}
    trainer = sft([{"text": "Rain is wet."}], tiny.model().bfloat16(), **options)
    trainer.train()
    weight = trainer.model.model.norm.weight
    for _ in range(1000):
        weight.grad = torch.ones_like(weight)
        trainer.optimizer.step()
    trainer.save_model("saved")
    stored = type(trainer.model).from_pretrained("saved").model.norm.weight
    assert stored.tolist() == pytest.approx([0.99] * len(stored), abs=2e-4)


SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "max_steps": 1}


def group_of_eight(batch):
    options = {"num_generations": 8, "per_device_train_batch_size": batch, "prompts_per_step": 1}
    return lambda out: grpo(tiny.model(initializer_range=1e-3), output_dir=out, **SGD | options)


def short_rows(*lengths):
    def build(out):
        rows = [{"input_ids": list(range(10 * length, 11 * length + 1))} for length in lengths]
        return sft(rows, output_dir=out, per_device_train_batch_size=6 // distributed.world_size(), **SGD)

    return build


def best_of_six(out):
    options = {"n_generations_per_prompt": 6, "start_percentile": 0.95, "max_completion_length": 4, "use_cpu": True}
    config = RFTConfig(out, save_strategy="no", **SGD | options)
    return RFTTrainer(tiny.model(), lambda **_: [7, 8, 9, 0, 2, 1], config, [{"prompt": "A"}], None, tiny.tokenizer())


SPLIT = {"eight-1": group_of_eight(1), "eight-3": group_of_eight(3), "best": best_of_six}
SPLIT |= {"unequal": short_rows(3, 7), "idle": short_rows(3)}


def train_each(count, rank=0, port=None):
    if count > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for name, build in SPLIT.items():
        (trainer := build(f"{count}/{name}")).train()
        trainer.save_model(f"{count}/{name}/model")


def test_the_number_of_workers_changes_no_sample_no_choice_and_no_update():
    train_each(1)
    for count in (2, 3):
        fork, port = multiprocessing.get_context("fork"), free_port()
        workers = [fork.Process(target=train_each, args=(count, rank, port), daemon=True) for rank in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(300)
        assert [worker.exitcode for worker in workers] == [0] * count
        for name in SPLIT:
            assert_same_run(Path(str(count), name), Path("1", name))
        assert_same_run(Path(str(count), "eight-3"), Path("1/eight-1"))
        assert len({line["completion"] for line in lines(f"{count}/eight-1/completions.jsonl")}) == 8
        [chosen] = lines(f"{count}/best/metrics.jsonl")
        assert (chosen["len_samples_selected"], chosen["scores_selected_mean"]) == (1, 9)
