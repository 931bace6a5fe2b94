"""bitsandbytes' optimizers and quantised layers, on its CPU back end."""

import bitsandbytes
import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests import naive, runs, tiny
from trunkline import SFTConfig, TrunklineError
from trunkline.engine.optim import build_optimizer, decay_groups

TEXTS = [{"text": "Rain is wet."}] * 2


def stepped(model, optimizer):
    for weight in model.parameters():
        weight.grad = weight.detach().sin()
    optimizer.step()
    return optimizer


def test_embeddings_keep_32_bit_moments_and_no_later_optimizer_is_affected():
    model = tiny.model()
    embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
    ours = stepped(model, build_optimizer(SFTConfig(optim="adamw_8bit"), model))
    assert [ours.state[weight]["state1"].dtype for weight in (embedding, head)] == [torch.float32, torch.uint8]
    stock = stepped(model, bitsandbytes.optim.AdamW8bit(model.parameters()))
    assert stock.state[embedding]["state1"].dtype == torch.uint8


@pytest.mark.filterwarnings("ignore:Paged optimizers")
@pytest.mark.parametrize("optim", ["paged_adamw_8bit", "paged_adamw_32bit"])
def test_a_resume_puts_the_moments_back_into_the_paged_buffers(optim):
    first, second, args, buffers = tiny.model(), tiny.model(), SFTConfig(optim=optim, learning_rate=0.1), []
    unbroken, resumed = stepped(first, build_optimizer(args, first)), build_optimizer(args, second)
    allocate = resumed.get_state_buffer
    resumed.get_state_buffer = lambda *given: buffers.append(allocate(*given)) or buffers[-1]
    second.load_state_dict(first.state_dict())
    resumed.load_state_dict(unbroken.state_dict())
    assert {state[name] for state in resumed.state.values() for name in ("state1", "state2")} == set(buffers)
    stepped(first, unbroken)
    stepped(second, resumed)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
@pytest.mark.parametrize(("skipped", "whole"), [(["mlp.down_proj"], None), (None, ["mlp"])], ids=["skipped", "trained"])
def test_the_tied_head_and_layers_trained_whole_are_not_quantised(bits, skipped, whole):
    tiny.model("qwen3", hidden_size=64).save_pretrained("base")
    quantization = BitsAndBytesConfig(**{bits: True}, llm_int8_skip_modules=skipped)
    lora = LoraConfig(target_modules=["q_proj"], modules_to_save=whole)
    trainer = runs.sft(
        TEXTS, "base", tiny.tokenizer(), arguments={"peft_config": lora, "quantization_config": quantization}
    )
    trainer.train()
    kinds = {name.rpartition(".")[2]: type(layer) for name, layer in trainer.model.named_modules()}
    assert kinds["lm_head"] is kinds["down_proj"] is torch.nn.Linear is not kinds["o_proj"]
    assert quantization.llm_int8_skip_modules == skipped


def test_a_layer_that_came_quantised_cannot_be_trained_whole(model_folder):
    model = AutoModelForCausalLM.from_pretrained(
        model_folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True)
    )
    lora = LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    with pytest.raises(TrunklineError, match="modules_to_save trains model.layers.0.mlp.down_proj, which is quantised"):
        runs.sft(TEXTS, model, arguments={"peft_config": lora})


def test_an_embedding_that_was_saved_with_8_bit_moments_resumes_with_them():
    first, second = tiny.model(), tiny.model()
    stock = stepped(first, bitsandbytes.optim.AdamW8bit(decay_groups(first, 0.0), lr=0.1))
    resumed = build_optimizer(SFTConfig(optim="adamw_8bit"), second)
    second.load_state_dict(first.state_dict())
    resumed.load_state_dict(stock.state_dict())
    stepped(first, stock)
    stepped(second, resumed)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_quantised_run_has_the_gradient_that_stock_peft_gives_its_saved_adapter(bits, caplog):
    tiny.model("qwen3", hidden_size=64).save_pretrained("base")
    ids, quantization = list(range(40, 60)), BitsAndBytesConfig(**{bits: True})
    lora = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    arguments = {"peft_config": lora, "quantization_config": quantization}
    trainer = runs.sft([{"input_ids": ids}], "base", tiny.tokenizer(), arguments=arguments)
    trainer.save_model("adapter")
    ours = runs.first_gradient(trainer)
    assert "MatMul8bitLt" not in caplog.text
    base = AutoModelForCausalLM.from_pretrained("base", quantization_config=quantization)
    stock = PeftModel.from_pretrained(base, "adapter", is_trainable=True).train()
    stock(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
    torch.testing.assert_close(ours, naive.gradient(stock))
