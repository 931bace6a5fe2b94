"""A checkpoint is loaded whole or refused, and a saved model keeps what its base had."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests import naive, runs, tiny
from tests.saved.trips import MTP, assert_same, by_card, declared_class, publish, rewrite, stored, trained, trainer_of
from trunkline import TrunklineError
from trunkline.cli.main import main
from trunkline.model.loading import ModelSource


@pytest.mark.parametrize("adapter", [None, LoraConfig()])
@pytest.mark.parametrize("method", ["SFT", "Reward"])
def test_misnamed_tensors_are_refused_by_name(method, adapter):
    rewrite(publish("llama"), lambda tensors: {n.replace(".1.mlp.", ".1.ffn."): t for n, t in tensors.items()})
    with pytest.raises(TrunklineError, match=r"lacks .*layers\.1\.mlp\.down_proj\.weight.* holds .*layers\.1\.ffn\."):
        trainer_of(method, "base", adapter)


def test_a_reward_or_reference_with_missing_tensors_is_refused():
    trained("Reward", publish("llama"), output_dir="scorer")
    rewrite("scorer", lambda tensors: {name: t for name, t in tensors.items() if name != "score.weight"})
    with pytest.raises(TrunklineError, match=r"scorer lacks .*score\.weight"):
        runs.grpo("base", "scorer")
    rewrite(publish("llama", "reference"), lambda tensors: {n: t for n, t in tensors.items() if "lm_head" not in n})
    with pytest.raises(TrunklineError, match=r"reference lacks .*lm_head\.weight"):
        trainer_of("DPO", "base", ref_model="reference")


def test_files_with_the_language_model_alone_load_as_that():
    rewrite(publish("qwen3_5"), lambda tensors: {name: t for name, t in tensors.items() if "visual" not in name})
    live = trained("SFT", "base").model
    assert type(live).__name__ == "Qwen3_5ForCausalLM"
    assert_same(by_card(), live)


def test_unused_tensors_are_kept_through_a_resume_and_a_model_object():
    rewrite(publish("qwen3"), lambda tensors: tensors | MTP)
    trained("SFT", AutoModelForCausalLM.from_pretrained("base"), output_dir="first")
    resumed = trainer_of("SFT", "first/checkpoint-2", max_steps=3)
    resumed.train(resume_from_checkpoint="first/checkpoint-2")
    shutil.rmtree("first")
    resumed.save_model()
    assert stored("out").keys() == stored("base").keys()
    assert torch.equal(stored("out")["mtp.fc.weight"], MTP["mtp.fc.weight"])


def test_layers_that_the_user_cut_do_not_come_back():
    trained("SFT", publish("llama"), model_init_kwargs={"num_hidden_layers": 1})
    assert not [name for name in stored("out") if ".1." in name]


@pytest.mark.parametrize("adapter", [None, LoraConfig()])
@pytest.mark.parametrize(
    ("settings", "dropped"),
    [
        ({"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1, "max_new_tokens": 9}, {"temperature"}),
        ({"top_p": 0.8, "temperature": 0.6, "do_sample": True, "suppress_tokens": [5], "theirs": "x"}, set()),
        ({"length_penalty": 2.0, "num_beams": 3, "num_return_sequences": 2, "do_sample": False, "top_k": 3}, {"top_k"}),
    ],
)
def test_every_valid_generation_setting_is_kept(settings, dropped, adapter):
    Path(publish("llama"), "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": 1}))
    trained("SFT", "base", adapter)
    assert adapter is None or main(["merge", "out", "merged"]) == 0
    for saved in (by_card().generation_config, GenerationConfig.from_pretrained("merged" if adapter else "out")):
        saved.validate(strict=True)
        assert {name for name, value in settings.items() if getattr(saved, name) != value} == dropped
        assert set(saved.eos_token_id) == {1, tiny.EOS}


def test_a_processor_that_is_given_is_saved():
    def save(folder):
        Path(folder, "processor_config.json").write_text('{"own": 1}')

    processor = SimpleNamespace(
        tokenizer=tiny.tokenizer(template=None), chat_template=tiny.CHATML, save_pretrained=save
    )
    trained("SFT", tiny.model("gemma3"), tokenizer=processor)
    assert Path("out/processor_config.json").read_text() == '{"own": 1}'
    assert AutoTokenizer.from_pretrained("out").chat_template == tiny.CHATML


@pytest.mark.parametrize("takes_text", [True, False])
def test_the_processors_template_is_trained_and_saved_if_it_takes_plain_text(takes_text):
    blocks = "{% for block in message.content %}{{ block.text }}{% endfor %}"
    template = tiny.CHATML.replace("{{ message.content }}", "> {{ message.content }}" if takes_text else blocks)
    Path(publish("mistral3"), "chat_template.json").write_text(json.dumps({"chat_template": template}))
    trained("SFT", "base")
    assert AutoTokenizer.from_pretrained("out").chat_template == (template if takes_text else tiny.CHATML)


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
def test_the_commands_train_merge_and_evaluate_a_multimodal_model(family, capsys):
    Path("rows.jsonl").write_text('{"prompt": "2 + 2 =", "completion": " 4", "answer": "4"}\n')
    data = ["--dataset", "rows.jsonl"]
    assert (
        main(["sft", "--model", publish(family), *data, "--output_dir", "out", "--use_peft", "--max_steps", "1"]) == 0
    )
    assert main(["merge", "out", "merged"]) == 0 and declared_class("merged") is declared_class("base")
    for model in ("out", "merged"):
        assert (
            main(["eval", "--model", model, *data, "--reward_funcs", "accuracy", "--max_completion_length", "3"]) == 0
        )


@pytest.mark.parametrize("family", ["gemma4", "gemma4-vision"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"num_layers_unfrozen": 1, "beta": 0.1},
    ],
)
def test_gemma4_trains_with_the_stock_gradient(family, options):
    reward = runs.Recorder()
    trainer = runs.grpo(tiny.model(family), reward, max_steps=1, loss_type="dapo", scale_rewards="none", **options)
    stock = tiny.model(family)
    for theirs, ours in zip(stock.parameters(), trainer.model.parameters(), strict=True):
        theirs.requires_grad_(ours.requires_grad)
    gradient = runs.first_gradient(trainer)
    [call], tokenizer = reward.calls, trainer.processing_class
    rewards = torch.tensor(call["rewards"]).view(-1, 4)
    advantages, tokens = (rewards - rewards.mean(1, keepdim=True)).flatten(), sum(map(len, call["completion_ids"]))
    for prompt, ids, advantage in zip(call["prompts"], call["completion_ids"], advantages, strict=True):
        start = tokenizer(prompt)["input_ids"]
        sample = SimpleNamespace(ids=start + ids, weights=[0] * len(start) + [1] * len(ids), source_ids=None)
        (-advantage * naive.logprobs(stock, sample).sum() / tokens).backward()
    assert naive.relative_error(gradient, naive.gradient(stock)) < 1e-4
    assert trainer.engine.policy.fallback is None


def test_a_merged_ilql_adapter_keeps_its_guidance(said):
    trained("ILQL", publish("llama"), LoraConfig())
    Path("rows.jsonl").write_text('{"prompt": "Rain is"}\n')
    assert main(["merge", "out", "merged"]) == 0
    assert main(["sample", "--model", "merged", "--dataset", "rows.jsonl", "--max_completion_length", "3"]) == 0
    assert "guided by the ILQL heads in merged" in said()


@pytest.mark.parametrize("adapter", [None, LoraConfig()])
@pytest.mark.parametrize("resume", [None, "auto"])
def test_an_output_dir_that_holds_another_model_is_refused(adapter, resume):
    before = stored(publish("llama", "out", tiny.model(seed=1)))
    with pytest.raises(TrunklineError, match="already holds a model.*overwrite_output_dir"):
        trainer_of("SFT", publish("llama"), adapter).train(resume)
    torch.testing.assert_close(stored("out"), before, atol=0, rtol=0)
    live = trained("SFT", "base", adapter, overwrite_output_dir=True).model
    assert_same(by_card(), live)


def test_a_run_replaces_its_own_model_even_after_a_resume():
    trainer = trained("SFT", publish("llama"), LoraConfig())
    trainer.save_model()
    live = trained("SFT", "base", LoraConfig(), max_steps=3, resume_from_checkpoint=True).model
    assert_same(by_card(), live)
    assert not Path("out/earlier-1").exists()


@pytest.mark.parametrize("adapter", [None, LoraConfig()])
def test_another_runs_model_in_the_folder_of_a_save_moves_aside_whole(adapter):
    first = trained("SFT", tiny.model(seed=1), adapter, output_dir="final").model
    second = trainer_of("SFT", publish("llama"), adapter)
    second.train()
    second.save_model("final")
    assert_same(by_card("final"), second.model)
    assert_same(ModelSource("final/earlier-1").load_frozen(torch.device("cpu")), first)
    assert AutoTokenizer.from_pretrained("final/earlier-1").chat_template == tiny.CHATML


@pytest.mark.parametrize("family", ["qwen3-moe", "gemma3"])
def test_a_model_that_was_trained_from_a_checkpoint_is_saved_under_the_bases_names(family):
    trained("SFT", publish(family))
    live = trained("SFT", "out/checkpoint-2", output_dir="more").model
    assert stored("more").keys() == stored("base").keys()
    assert_same(by_card("more"), live)


@pytest.mark.parametrize("family", ["mistral3", "gemma4"])
def test_a_base_with_no_classifier_class_is_refused_as_a_reward_model(family):
    with pytest.raises(TrunklineError, match="transformers has no sequence classifier for .*'base'"):
        trainer_of("Reward", publish(family))


@pytest.mark.parametrize("tied", [False, True])
def test_the_text_only_class_is_saved_as_the_declared_one(tied):
    model = tiny.model("qwen3_5", tie_word_embeddings=tied)
    model.config.tie_word_embeddings = tied
    model.tie_weights()
    live = trained("SFT", AutoModelForCausalLM.from_pretrained(publish("qwen3_5", model=model))).model
    ours, theirs = stored("out"), stored("base")
    assert declared_class("out") is type(model) and ours.keys() == theirs.keys() and ("lm_head.weight" in ours) != tied
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs if name.startswith(("mtp", "model.visual")))
    for loaded in (
        type(model).from_pretrained("out"),
        by_card(),
        AutoModelForCausalLM.from_pretrained("out/checkpoint-2"),
    ):
        assert_same(loaded, live)
