"""What each rank runs: `python -m tests.ranks.worker JOB SETTINGS`."""

import json
import sys
import traceback
from pathlib import Path

import torch.distributed as dist

from tests.ranks import scenarios
from trunkline import ranks


def describe(trainer):
    weight = trainer.model.get_input_embeddings().weight
    return {
        "world": dist.get_world_size() if dist.is_initialized() else 1,
        "wrapper": [cls.__name__ for cls in type(trainer.model_wrapped).__mro__],
        "stage": getattr(trainer.model_wrapped, "zero_optimization_stage", lambda: None)(),
        "weight": "partitioned" if hasattr(weight, "ds_tensor") else type(weight).__name__,
    }


def every_scenario(folder, models, options, names=None):
    for name in names or scenarios.SCENARIOS:
        try:
            trainer = scenarios.play(name, scenarios.Builder(models, folder / name, **options))
            found = describe(trainer)
            if name != "reward":
                found["replies"] = trainer.generate(["Rain is", "Why?"][: 2 - ranks.rank()], max_new_tokens=4)
        except Exception:
            found = {"error": traceback.format_exc()}
        (folder / f"{name}.{ranks.rank()}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    settings = json.loads(sys.argv[2])
    globals()[sys.argv[1]](**settings | {"folder": Path(settings["folder"])})
