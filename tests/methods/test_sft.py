"""The gradient of an SFT step, beside the stock model's own loss row by row, and beside TRL."""

import datasets
import pytest
import trl

from tests import naive, tiny
from tests.runs import Gradients, first_gradient, sft
from trunkline import TrunklineError

NO_DROPOUT = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "opt": {"dropout": 0.0},
    "t5": {"dropout_rate": 0.0},
    "roberta-decoder": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "phimoe": {"router_jitter_noise": 0.0},
}
PAIRS = [("Reply: ", "yes"), ("Reply: ", "no, not today"), ("Say more, please.\n", "Rain is wet. " * 3), ("Hm", "?")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]


def ids(text):
    return tiny.tokenizer()(text)["input_ids"]


def labelled(prompt, completion):
    return ids(prompt) + ids(completion) + [tiny.EOS], [-100] * len(ids(prompt)) + ids(completion) + [tiny.EOS]


def check(trainer, rows, family="llama"):
    expected = naive.supervised_gradient(tiny.model(family), rows)
    assert naive.relative_error(first_gradient(trainer), expected) < 1e-4


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "phimoe"])  # it routes at random
@pytest.mark.parametrize("packing", [None, "bfd", "wrapped"])
def test_packed_or_not_the_gradient_is_the_stock_models(family, packing):
    options = {"packing": True, "packing_strategy": packing, "max_length": 64} if packing else {}
    rows = [(ids(p), [*ids(c), tiny.EOS]) if family == "t5" else labelled(p, c) for p, c in PAIRS]
    check(sft(ROWS, tiny.model(family, **NO_DROPOUT.get(family, {})), router_aux_loss_coef=0, **options), rows, family)


@pytest.mark.parametrize(("batch", "accumulation", "budget"), [(4, 1, 1), (1, 4, 30), (2, 2, 999)])
def test_no_split_changes_it(batch, accumulation, budget):
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    check(sft(ROWS, max_tokens_per_microbatch=budget, **sizes), [labelled(*pair) for pair in PAIRS])


def test_a_text_gets_one_eos_which_is_trained_though_it_is_the_pad():
    trainer = sft(
        [{"body": "Rain is wet."}, {"body": "Dry<|end|>"}],
        None,
        tiny.tokenizer(pad_token="<|end|>"),
        dataset_text_field="body",
    )
    check(trainer, [([*ids(text), tiny.EOS],) * 2 for text in ("Rain is wet.", "Dry")])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input_ids": [5, 2, 6, 2]}, ([5, 2, 6, 2], [5, 2, 6, 2])),
        ({"input_ids": [5, 6, 7, 8], "labels": [-100, 9, -100, 8]}, ([5, 6, 7, 8], [-100, 9, -100, 8])),
        ({"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}, ([5, 6, 7, 8], [-100, -100, 7, 8])),
        ({"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}, ([5, 6], [5, 6])),
    ],
)
def test_tokenised_rows(row, expected):
    check(sft([row]), [expected])


@pytest.mark.parametrize(("mode", "span"), [("keep_start", slice(12)), ("keep_end", slice(-12, None))])
def test_long_rows_are_cut_and_counted(mode, span, said):
    rows = [[column[span] for column in labelled(*pair)] for pair in PAIRS]
    check(sft(ROWS, max_length=12, truncation_mode=mode), [row for row in rows if set(row[1]) != {-100}])
    counts = (
        ["3 of 4 rows used", "1 cut to max_length=12", "1 dropped"] if mode == "keep_start" else ["4 of 4", "2 cut"]
    )
    assert all(count in said() for count in counts)


def test_a_split_row_loses_no_target():
    text = [*ids("abcdefghijklmnopq"), tiny.EOS]
    trainer = sft([{"text": "abcdefghijklmnopq"}], packing=True, packing_strategy="bfd_split", max_length=8)
    check(trainer, [(text[start : start + 8],) * 2 for start in (0, 7, 14)])


def test_no_target_left_is_an_error():
    with pytest.raises(TrunklineError, match="(?s)No row has a target.*max_length=16"):
        sft([{"prompt": "x" * 40, "completion": "yes"}], max_length=16)


def test_a_message_weight_scales_its_tokens():
    def chat(weight):
        return [
            {
                "messages": [
                    {"role": "user", "content": "Hi"},
                    {"role": "assistant", "content": "Yo", "loss_scale": weight},
                ]
            }
        ]

    half, whole = (first_gradient(sft(chat(weight), assistant_only_loss=True)) for weight in (0.5, 1))
    assert naive.relative_error(half, whole / 2) < 1e-6


def turn(role, content):
    return [{"role": role, "content": content}]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (ROWS, {}),
        (ROWS, {"completion_only_loss": False, "loss_type": "dft"}),
        ([{"text": p + c} for p, c in PAIRS], {"max_length": 20}),
        ([{"prompt": turn("user", p), "completion": turn("assistant", c)} for p, c in PAIRS], {}),
        ([{"messages": (turn("user", p) + turn("assistant", c)) * 2} for p, c in PAIRS], {}),
    ],
)
def test_two_steps_and_an_evaluation_beside_trl(rows, options, model_folder):
    options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "logging_steps": 1, "use_cpu": True, **options}
    data, ours, theirs = datasets.Dataset.from_list(rows), Gradients(), Gradients()
    trainer = sft(data, arguments={"callbacks": [ours], "eval_dataset": data}, **options)
    config = trl.SFTConfig("trl", bf16=False, save_strategy="no", **options)
    peer = trl.SFTTrainer(str(model_folder), config, train_dataset=data, eval_dataset=data, callbacks=[theirs])
    for one in (trainer, peer):
        one.train()
        one.evaluate()
    assert len(ours.seen) == 2
    for mine, other in zip(ours.seen, theirs.seen, strict=True):
        assert naive.relative_error(mine, other) < 1e-4
    for at, prefix in [(0, ""), (1, ""), (3, "eval_")]:
        for name in (f"{prefix}{name}" for name in ("loss", "entropy", "mean_token_accuracy")):
            assert trainer.state.log_history[at][name] == pytest.approx(peer.state.log_history[at][name], 1e-3), name
    assert trainer.state.log_history[1]["num_tokens"] == peer.state.log_history[1]["num_tokens"]
