"""Qwen3-VL-MoE is published with transposed experts, which transformers turns as it loads and does not turn back."""

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from tests import runs, tiny
from trunkline.sampling.vllm.weights import chunks

TEXTS = [{"text": "Rain is wet."}] * 2
WEIGHTS = "model.safetensors"


@pytest.fixture
def publish(monkeypatch):
    def write(width):
        text, vision = tiny.MULTIMODAL["qwen3_vl"]
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width}
        monkeypatch.setitem(tiny.MULTIMODAL, "qwen3_vl_moe", (text | experts, vision))
        tiny.model("qwen3_vl_moe").save_pretrained("base")
        stored = {n: (t.mT if ".experts." in n else t).contiguous() for n, t in load_file(f"base/{WEIGHTS}").items()}
        save_file(stored, f"base/{WEIGHTS}", {"format": "pt"})
        return load_file(f"base/{WEIGHTS}")

    return write


@pytest.mark.parametrize("width", [24, 16], ids=["oblong", "square"])
def test_an_export_has_the_layout_of_the_published_files(publish, width):
    published = publish(width)
    runs.sft(TEXTS, "base").save_model("saved")
    torch.testing.assert_close(load_file(f"saved/{WEIGHTS}"), published, atol=0, rtol=0)


def test_vllm_gets_that_layout_from_under_an_adapter_on_the_experts(publish):
    published = publish(24)
    trainer = runs.sft(TEXTS, "base", arguments={"peft_config": LoraConfig(target_modules="all-linear")})
    [sent] = chunks(trainer.model, torch.float32)
    torch.testing.assert_close(sent, published, atol=0, rtol=0)


def test_an_adapter_on_a_model_that_the_caller_loaded_is_saved_without_a_copy_of_the_base(publish, tmp_path):
    publish(24)
    model, lora = AutoModelForImageTextToText.from_pretrained("base"), LoraConfig(target_modules=["q_proj"])
    runs.sft(TEXTS, model, arguments={"peft_config": lora}).save_model(tmp_path / "saved")
    assert [file.name for file in (tmp_path / "saved").rglob("*.safetensors")] == ["adapter_model.safetensors"]
