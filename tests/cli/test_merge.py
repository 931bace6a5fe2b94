from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from tests import tiny
from tests.runs import sft
from trunkline.cli.main import main

CHAT = [{"messages": [{"role": "user", "content": "Hi <a>"}, {"role": "assistant", "content": "Yo <c>"}]}]


@pytest.mark.parametrize(
    ("family", "adapter", "added"),
    [
        ("llama", {}, False),
        ("t5", {}, False),
        ("qwen3", {"target_modules": ["q_proj", "lm_head"]}, False),
        ("qwen3", {"target_modules": ["q_proj", "embed_tokens"]}, True),
        ("qwen3", {"modules_to_save": ["lm_head"]}, True),
        ("llama", {"use_dora": True, "modules_to_save": ["embed_tokens", "lm_head"]}, True),
        ("qwen3", None, True),
    ],
)
def test_an_export_reloads_to_the_same_logits_template_and_stop_ids(family, adapter, added):
    loader = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    tiny.model(family).save_pretrained("base")
    model, tokenizer = loader.from_pretrained("base"), tiny.tokenizer(template=tiny.CHATML.replace("<|end|>", "<s>"))
    if added:
        tokenizer.add_tokens(["<a>", "<b>", "<c>"])
        model.resize_token_embeddings(len(tokenizer))
    arguments = {"peft_config": None if adapter is None else LoraConfig(**adapter)}
    trainer = sft(CHAT, model, tokenizer, arguments=arguments, max_steps=3, learning_rate=1e-2)
    trainer.train()
    trainer.save_model("plain" if adapter is None else "adapter")
    assert adapter is None or main(["merge", "adapter", "plain"]) == 0

    reloaded, ids = loader.from_pretrained("plain"), torch.tensor([[5, len(tokenizer) - 1, 7]])
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if family == "t5" else {})
    assert torch.allclose(reloaded(**inputs).logits, trainer.model.eval()(**inputs).logits, atol=1e-4)
    assert not Path("plain/adapter_config.json").exists() and set(reloaded.generation_config.eos_token_id) == {1, 2}
    assert AutoTokenizer.from_pretrained("plain").chat_template == tokenizer.chat_template


def test_merge_refuses_a_plain_model_and_a_used_folder(model_folder, capsys):
    assert main(["merge", str(model_folder), "new"]) == 2 and "nothing to merge" in capsys.readouterr().err
    assert main(["merge", "any", str(model_folder)]) == 2 and "is not empty" in capsys.readouterr().err
