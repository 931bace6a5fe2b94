"""Run by `test_colocated.py` in vLLM's environment."""

import json
from functools import partial
from pathlib import Path

import torch
import vllm

from tests import runs
from tests.sampling.vllm import servers
from trunkline import TrunklineError

if __name__ == "__main__":
    asleep = []
    vllm.LLM = partial(vllm.LLM, kv_cache_memory_bytes=1_500_000)  # a small card: a token takes 1,024 bytes
    torch.set_float32_matmul_precision("high")

    class Watch(runs.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            asleep.append(trainer._vllm._llm.llm_engine.is_sleeping())

    trainer = runs.grpo(
        servers.model(),
        servers.share_of_low_ids,
        [{"prompt": servers.LONG + prompt} for prompt in runs.PROMPTS],
        [Watch],
        use_vllm=True,
        vllm_enable_sleep_mode=True,
        vllm_gpu_memory_utilization=0.15,
        max_steps=8,
        prompts_per_step=3,
        num_generations=8,
        lr_scheduler_type="constant",
        stop_token_ids=None,
        max_completion_length=6,
    )
    trainer.train()
    built_in = runs.grpo(trainer.model, stop_token_ids=None)
    seen = {"asleep": asleep, "context": trainer._vllm.facts[0].context, "tf32": torch.get_float32_matmul_precision()}
    try:
        trainer.generate(["x" * 1900], max_new_tokens=6)
    except TrunklineError as error:
        seen["too long"] = str(error)
    prompts = ["Rain is", servers.LONG * 2]  # longer than any that it trained on
    seen["replies"] = [one.generate(prompts, do_sample=False, max_new_tokens=6) for one in (trainer, built_in)]
    Path("seen.json").write_text(json.dumps(seen))
