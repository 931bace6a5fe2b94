"""Run by `test_names.py` in vLLM's environment. vLLM's own modules and loaders take what we send, with no forward."""

import json
import sys
import traceback
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.utils import initialize_model

from tests import tiny
from trunkline import GRPOConfig
from trunkline.model.adapters import with_new_adapter
from trunkline.model.export import save_model
from trunkline.model.origin import Origin, origin_of
from trunkline.model.repository import Repository
from trunkline.sampling.vllm import weights
from trunkline.sampling.vllm.colocated import engine_arguments

CPU = torch.device("cpu")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
for dense, more in (("qwen3_5", {"shared_expert_intermediate_size": 16}), ("qwen3_vl", ROPE)):
    text, vision = tiny.MULTIMODAL[dense]
    tiny.MULTIMODAL[f"{dense}_moe"] = text | EXPERTS | more, vision
for whole in ("qwen3_5", "qwen3_5_moe", "gemma3"):
    tiny.RECENT[f"{whole}_text"] = f"{whole}_text", tiny.MULTIMODAL[whole][0]


def served(folder, stored, **more):
    """vLLM's modules for the config in `folder`, with NaN for weights. The engine's arguments are a colocated one's."""
    inner = ("MistralForCausalLM", "Gemma3ForCausalLM", "Gemma4ForCausalLM")
    for name in (*stored.architectures, *inner):  # or each is inspected in a process of its own
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    arguments = engine_arguments(GRPOConfig(), stored, torch.float32, CPU)
    config = EngineArgs(str(folder), skip_tokenizer_init=True, **arguments | more).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, Path("store").resolve().as_uri(), 0, "gloo")
        destroy_model_parallel()
        initialize_model_parallel()
        model = initialize_model(config)
    CONFIG_MAPPING._extra_content.clear()
    for module in model.modules():
        if method := getattr(module, "quant_method", None):  # which would repack the weights for the CPU's kernels
            method.process_weights_after_loading = lambda _: None
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    return config, model


def adapted(model, targets):
    model = with_new_adapter(deepcopy(model), LoraConfig(target_modules=targets), ())
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.1)
    return model


def wrong_weights(model, folder, stored):
    """Names vLLM's weights that differ after a sync from those that it loads from our export of PEFT's own merge."""
    trained = adapted(model, "all-linear")
    save_model(deepcopy(trained).merge_and_unload(), Origin(), tiny.tokenizer(), (), folder / "merged", folder)
    more = {"enable_lora": stored.model_type == "gpt_oss"}  # without which the CPU build has no kernel for it
    (config, theirs), (_, ours) = served(folder, stored, **more), served(folder, stored, **more)
    merged = load_file(folder / "merged/model.safetensors")
    with set_current_vllm_config(config):
        theirs.load_weights(merged.items())
        initialize_layerwise_reload(ours)
        ours.load_weights(item for chunk in weights.chunks(trained, torch.float32) for item in chunk.items())
        finalize_layerwise_reload(ours, config.model_config)
    expected, got = ({n: w for n, w in one.named_parameters() if not w.is_meta} for one in (theirs, ours))
    assert expected
    return [
        name
        for name, weight in expected.items()
        if weight.isnan().all() or not torch.allclose(got[name], weight, atol=1e-6, equal_nan=True)
    ]


def dropped_factors(model, folder, stored):
    """Names the adapter's tensors that reach none of vLLM's layers."""
    origin = origin_of(model, Repository(str(folder), "model", {"trust_remote_code": False}), holds_weights=True)
    inside = set(model.get_decoder().modules())
    targets = [name for name, layer in model.named_modules() if layer in inside and type(layer) is torch.nn.Linear]
    trained = adapted(model, "|".join(targets))
    weights.write_adapter(SimpleNamespace(model=trained, origin=origin), folder / "adapter")
    config, engine = served(folder, stored, enable_lora=True)
    if config.model_config.is_moe:  # the CPU build cannot wrap experts, and no adapter on them is sent
        linear = (name for name, layer in engine.named_modules() if type(layer).__name__.endswith("Linear"))
        config.lora_config.target_modules = list(linear)
    with set_current_vllm_config(config):
        worker = WorkerLoRAManager(config, CPU, getattr(engine, "embedding_modules", {}))
        worker.create_lora_manager(engine, config)
        worker.add_adapter(LoRARequest("ours", 1, str(folder / "adapter")))
    held = [factor.flatten(0, -2)[:8] for layer in engine.modules() for factor in getattr(layer, "lora_a_stacked", ())]
    sent = {name: t for name, t in load_file(folder / "adapter/adapter_model.safetensors").items() if "lora_A" in name}
    assert len(sent) == len(targets)
    return [name for name, tensor in sent.items() if not any(torch.equal(tensor, factor) for factor in held)]


def findings(case):
    family, _, text_only = case.partition("+")
    model, folder = tiny.model(family), Path(case)
    model.save_pretrained(folder)
    stored, found = model.config, {}
    model = (AutoModelForCausalLM if text_only else type(model)).from_pretrained(folder)
    for check in (wrong_weights, dropped_factors):
        try:
            found[check.__name__] = check(model, folder, stored)
        except Exception:
            found[check.__name__] = traceback.format_exc()
    return found


if __name__ == "__main__":
    for part in ("", ".transforms", ".transforms.v2", ".transforms.v2.functional", ".transforms.functional"):
        sys.modules.setdefault(f"torchvision{part}", MagicMock())  # the build lacks it, and only images need it
    weights.CHUNK_BYTES = 20_000
    Path("found.json").write_text(json.dumps({case: findings(case) for case in sys.argv[1:]}))
