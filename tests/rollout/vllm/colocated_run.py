"""Run by `test_colocated.py` in vLLM's environment."""

import json
from pathlib import Path

from tests import runs
from tests.rollout.vllm import servers

if __name__ == "__main__":
    asleep = []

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
        vllm_max_model_length=512,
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
    replies = [one.generate(["Rain is"], do_sample=False, max_new_tokens=6) for one in (trainer, built_in)]
    Path("seen.json").write_text(json.dumps({"asleep": asleep, "replies": replies}))
