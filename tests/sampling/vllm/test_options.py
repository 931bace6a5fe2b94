"""What is refused before any weights load, and ms-swift's spellings. These need no server."""

import importlib.util
import shlex
from types import SimpleNamespace

import pytest
import torch
from peft import IA3Config, LoraConfig

from tests import runs, tiny
from tests.sampling.vllm.servers import free_port
from trunkline import GRPOConfig, RFTConfig
from trunkline.cli.flags import given
from trunkline.cli.rlhf import SwiftRewardFlags
from trunkline.compat.swift.command import translate
from trunkline.config.vllm import Correction
from trunkline.errors import TrunklineError
from trunkline.model.loading import ModelSource
from trunkline.sampling.vllm.servers import _why_not_native

SERVER = {"use_vllm": True, "vllm_mode": "server"}


@pytest.mark.parametrize(
    ("options", "urls"),
    [
        ({}, ["http://127.0.0.1:8000"]),
        ({"vllm_server_port": [1, 2]}, ["http://127.0.0.1:1", "http://127.0.0.1:2"]),
        ({"vllm_server_host": ["a", "::1"], "vllm_server_port": [1, 2]}, ["http://a:1", "http://[::1]:2"]),
        ({"vllm_server_base_url": "https://a/v1/", "vllm_server_host": "b"}, ["https://a"]),
    ],
)
def test_addresses(options, urls):
    assert GRPOConfig(**SERVER | options).vllm_urls == urls


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (SERVER | {"vllm_server_base_url": "host:8000"}, "like http://host:8000"),
        (SERVER | {"vllm_server_base_url": ["http://a", "http://a/"]}, "named once"),
        (SERVER | {"vllm_server_host": ["a", "b"], "vllm_server_port": [1, 2, 3]}, "equally many"),
        (SERVER | {"ds3_gather_for_generation": False}, "ds3_gather_for_generation=False"),
        (SERVER | {"generation_kwargs": {"temperature": 3}}, "at most 2"),
        (SERVER | {"async_generate": True, "vllm_importance_sampling_correction": False}, "older weights"),
        (SERVER | {"vllm_importance_sampling_clip_min": 1, "vllm_importance_sampling_cap": 0.5}, "must be below"),
        (SERVER | {"vllm_structured_outputs_regex": "a+"}, "grammar"),
        ({"use_vllm": True, "vllm_server_base_url": "http://a"}, "Set vllm_mode='server'"),
        ({"use_vllm": True, "vllm_tensor_parallel_size": 2}, "must be 1"),
        ({"use_vllm": True, "async_generate": True}, "vllm_mode='server'"),
    ],
)
def test_options_that_cannot_be_honoured(options, message):
    with pytest.raises(TrunklineError, match=message):
        GRPOConfig(**options)


def test_rft_cannot_sample_ahead():
    with pytest.raises(TrunklineError, match="async_generate=True is not supported"):
        RFTConfig(**SERVER, async_generate=True)


def test_the_correction_is_trls_with_vllm_and_ms_swifts_where_that_is_set():
    assert GRPOConfig().correction is None
    assert GRPOConfig(**SERVER).correction == Correction("sequence_mask", None, 3.0)
    swifts = GRPOConfig(**SERVER, rollout_importance_sampling_mode="token_mask")
    assert swifts.correction == Correction("token_mask", None, 2.0)


@pytest.mark.parametrize(
    ("family", "more", "message"),
    [
        ("t5", {}, "encoder-decoder"),
        ("llama", {"peft_config": LoraConfig(use_dora=True)}, "has use_dora"),
        ("llama", {"peft_config": IA3Config()}, "IA3Config"),
        ("llama", {}, "did not come up within vllm_server_timeout=0"),
    ],
)
def test_refusals_come_before_the_weights(family, more, message, monkeypatch):
    monkeypatch.setattr(ModelSource, "load", lambda *_, **__: pytest.fail("the weights were loaded"))
    with pytest.raises(TrunklineError, match=message):
        runs.grpo(tiny.model(family), **SERVER, vllm_server_port=free_port(), vllm_server_timeout=0, **more)


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_colocate_without_vllm_says_how_to_install_it():
    with pytest.raises(TrunklineError, match="pip install vllm=="):
        runs.grpo(use_vllm=True)


def swift(flags):
    base = "--rlhf_type grpo --model m --dataset d --reward_funcs format --use_vllm true"
    return translate(given(shlex.split(f"{base} {flags}")), SwiftRewardFlags)[3]


def test_ms_swifts_flags():
    config = swift("--vllm_server_host a b --vllm_server_port 1 2 --vllm_server_group_port 7 8 --async_generate true")
    assert (config.vllm_mode, config.vllm_urls, config.vllm_group_port) == ("server", ["http://a:1", "http://b:2"], 7)
    assert config.async_generate and config.correction
    config = swift("--sleep_level 1 --vllm_max_model_len 99 --vllm_enforce_eager true")
    assert (config.vllm_mode, config.vllm_enable_sleep_mode, config.vllm_max_model_length) == ("colocate", True, 99)
    assert config.correction is None
    with pytest.raises(TrunklineError, match="--vllm_quantization is not supported"):
        swift("--vllm_quantization fp8")


def test_the_native_transfer_says_how_to_install_a_missing_vllm(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    assert "pip install vllm==" in _why_not_native([SimpleNamespace(transport="nccl")], torch.device("cuda"))
