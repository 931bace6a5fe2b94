"""What we send for each family, as vLLM's own modules, name mappers and LoRA manager take it."""

import json
import re

import pytest

from tests.sampling.vllm.servers import BUILT_VLLM, run_beside_vllm

pytestmark = [BUILT_VLLM, pytest.mark.xdist_group("vllm-names")]
# "+text" trains the text-only class of a multimodal checkpoint, and "_text" is a checkpoint without towers.
RELOADED = [
    *("qwen3_5", "qwen3_5+text", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe+text", "qwen3_5_moe_text"),
    *("qwen3_vl", "qwen3_vl_moe", "qwen3-moe", "gemma3", "gemma3_text", "gemma4", "gemma4-vision", "mistral3"),
]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    run_beside_vllm("names_run", *RELOADED, "gpt-oss", folder=(folder := tmp_path_factory.mktemp("names")))
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("family", RELOADED)
def test_a_sync_gives_vllm_the_weights_that_peft_merges(found, family):
    assert found[family]["wrong_weights"] == []


@pytest.mark.parametrize("family", [*RELOADED, "gpt-oss"])
def test_every_tensor_of_an_adapter_reaches_a_layer(found, family):
    assert found[family]["dropped_factors"] == []


def test_vllm_keeps_the_old_experts_and_sinks_of_gpt_oss_which_is_why_they_are_refused(found):
    kept = {re.search(r"experts|sinks|$", name)[0] for name in found["gpt-oss"]["wrong_weights"]}
    assert kept == {"experts", "sinks"}
