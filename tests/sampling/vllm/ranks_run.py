"""What each rank of `test_ranks.py` runs."""

import json
import sys
from pathlib import Path

from peft import LoraConfig

from tests import runs
from tests.distributed.launch import ENGINES
from tests.distributed.worker import describe
from trunkline import distributed
from trunkline.errors import TrunklineError

RUNS = {
    "ddp": {},
    "fsdp": ENGINES["fsdp"],
    "fsdp-async": ENGINES["fsdp"] | {"async_generate": True, "top_k": 50},
    "fsdp-adapter": ENGINES["fsdp"] | {"peft_config": LoraConfig(target_modules="all-linear")},
    "fsdp-folded": ENGINES["fsdp"] | {"peft_config": LoraConfig(r=16, target_modules="all-linear")},
}

if __name__ == "__main__":
    served, url, failing = sys.argv[1:]
    options = {"use_vllm": True, "vllm_mode": "server", "max_steps": 3, "prompts_per_step": 3}
    seen = {}
    for name, own in RUNS.items():
        trainer = runs.grpo(served, output_dir=name, vllm_server_base_url=url, **options | own)
        trainer.train()
        seen[name] = describe(trainer)
    try:
        runs.grpo(served, output_dir="failing", vllm_server_base_url=failing, vllm_server_retries=1, **options).train()
    except TrunklineError as error:
        seen["failing"] = str(error)
    Path(f"seen.{distributed.rank()}.json").write_text(json.dumps(seen))
