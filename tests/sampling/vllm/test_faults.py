"""Servers that are stale, wrong, slow, down or restarted."""

import re
import time
from pathlib import Path

import pytest
from peft import LoraConfig
from transformers import TrainerCallback

from tests import runs
from tests.sampling.vllm.servers import EXACT, LONG, NEEDS_VLLM, Proxy, grpo, metrics, model
from trunkline.errors import TrunklineError
from trunkline.types import GAP

pytestmark = NEEDS_VLLM


class AfterFirstStep(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            self.action()


def upset_later(proxy, upset):
    return [AfterFirstStep(lambda: setattr(proxy, "upset", upset))]


def is_rollout(path, body):
    """And not the check before it, which has no stop ids."""
    return path == "/v1/completions" and bool(body["stop_token_ids"])


@pytest.mark.parametrize("options", [{}, {"top_k": 5}], ids=["vllms-logprobs", "rescored"])
@pytest.mark.parametrize("lost", ["/collective_rpc", "/reset_prefix_cache"])
def test_stale_weights_or_a_stale_cache_stop_the_run_before_it_learns_from_them(proxy, lost, options):
    callbacks = upset_later(proxy, lambda path, _: (200, {"success": True}) if path == lost else None)
    with pytest.raises(TrunklineError, match="log-probs of the vLLM server at .* differ"):
        grpo(proxy, rows=[{"prompt": LONG}] * 2, callbacks=callbacks, max_steps=3, **options).train()
    assert len(metrics()) == 1 and Path("out/checkpoint-1").is_dir()


def test_weights_that_change_unannounced_in_mid_rollout_show_in_the_gap(proxy, server, served):
    def swap(path, body):
        if is_rollout(path, body):
            server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(served)})

    with pytest.raises(TrunklineError, match="vLLM and the trainer disagree") as raised:
        grpo(proxy, callbacks=upset_later(proxy, swap), max_steps=3).train()
    [gap] = metrics()  # the second update was not applied
    assert gap < EXACT and float(re.search(r"differ by (\S+)", str(raised.value))[1]) > 0.1


def test_a_model_with_another_config_is_refused_at_the_start(server):
    with pytest.raises(TrunklineError, match="another model or config"):
        grpo(server, model(rms_norm_eps=0.1)).train()
    assert not Path("out/metrics.jsonl").exists()


def test_an_adapter_is_not_trained_over_another_base(server, served):
    server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(served)})
    server.post("/update_weight_version", new_version="default")
    with pytest.raises(TrunklineError, match="another model or config"):
        grpo(server, model(seed=1), peft_config=LoraConfig(target_modules="all-linear")).train()


def test_a_reset_that_answers_200_and_fails_is_an_error(proxy):
    proxy.upset = lambda path, _: (200, {"success": False}) if path == "/reset_prefix_cache" else None
    with pytest.raises(TrunklineError, match="could not be cleared.*vllm_server_retries=1"):
        grpo(proxy, vllm_server_retries=1).train()
    assert len(proxy.bodies("/reset_prefix_cache")) == 2


def test_requests_that_fail_or_hang_are_tried_again_and_change_nothing(proxy, said):
    grpo(proxy, output_dir="calm").train()
    faults = [Proxy.DROP, (503, {}), (200, {"choices": []}), "hang"]

    def upset(path, body):
        fault = faults.pop(0) if faults and is_rollout(path, body) else None
        return time.sleep(4) or Proxy.DROP if fault == "hang" else fault

    proxy.upset = upset
    grpo(proxy, vllm_request_timeout=3).train()
    assert runs.lines("out/completions.jsonl") == runs.lines("calm/completions.jsonl")
    assert not faults and "did not answer /v1/completions within vllm_request_timeout=3" in said()


def test_retries_are_bounded(proxy):
    callbacks = upset_later(proxy, lambda *request: (503, {}) if is_rollout(*request) else None)
    with pytest.raises(TrunklineError, match="503.*last try under vllm_server_retries=2"):
        grpo(proxy, callbacks=callbacks, vllm_server_retries=2, prompts_per_step=1).train()
    assert sum(is_rollout(*request) for request in proxy.seen) == 1 + 3 and Path("out/checkpoint-1").is_dir()


def test_a_server_that_stays_down_leaves_a_checkpoint_that_resumes(proxy, server):
    with pytest.raises(TrunklineError, match=f"{proxy.url} did not answer.*vllm_server_timeout=0.5"):
        grpo(proxy, callbacks=[AfterFirstStep(proxy.stop)], vllm_server_timeout=0.5).train()
    grpo(server).train(resume_from_checkpoint=True)
    assert len(metrics()) == 2 and max(metrics(f"{GAP}/max")) < EXACT


@pytest.mark.parametrize("lora", [None, LoraConfig(target_modules="all-linear")], ids=["full", "lora"])
def test_weights_that_are_lost_between_two_requests_are_sent_again(proxy, server, served, said, lora):
    """What a restart leaves, with no failed request to give it away."""
    once = [True]

    def forget(path, body):
        if is_rollout(path, body) and once and once.pop():
            if lora:
                server.post("/v1/unload_lora_adapter", lora_name=body["model"])
            server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(served)})
            server.post("/update_weight_version", new_version="default")

    grpo(proxy, callbacks=upset_later(proxy, forget), peft_config=lora, prompts_per_step=1).train()
    assert "has lost this run's weights" in said() and max(metrics(f"{GAP}/max")) < EXACT


def test_a_server_that_is_killed_in_mid_rollout_and_restarted_gets_the_weights_again(plain, said):
    proxy, once = Proxy(plain.url), [True]

    def restart(path, body):
        if is_rollout(path, body) and once and once.pop():
            plain.kill()
            plain.start()
        try:
            plain.get("/health")
        except Exception:
            return Proxy.DROP

    try:
        grpo(proxy, callbacks=upset_later(proxy, restart), prompts_per_step=1, max_steps=3).train()
    finally:
        proxy.stop()
    assert not once and "Trying again" in said() and len(metrics()) == 3 and max(metrics()) < 0.05
