"""What every training command does before and after it builds its trainer."""

from pathlib import Path
from typing import Any

from trunkline import distributed
from trunkline.config.training import TrainingConfig
from trunkline.errors import TrunklineError


def check_output_dir(config: TrainingConfig, model: str) -> None:
    """Refuses a folder that is used, in use or read-only before the weights load. A command knows if it resumes."""
    from trunkline._util.output_lock import check_free
    from trunkline.engine.folders import check_no_model
    from trunkline.train.checkpoints import Checkpoints

    folder = Path(config.output_dir)
    if folder.is_dir() and Path(model).expanduser().resolve() == folder.resolve() and not config.overwrite_output_dir:
        raise TrunklineError(
            f"output_dir is the model's own folder, {model}. Change it, or add --overwrite_output_dir."
        )
    if distributed.rank() == 0:
        check_free(folder)
    if not (config.resume_from_checkpoint or config.overwrite_output_dir):
        Checkpoints(config.output_dir).check_unused()
        check_no_model(folder)


def train_and_save(trainer: Any) -> dict[str, float]:
    """Returns the run's totals."""
    try:
        totals = trainer._train(None).metrics  # `train` would end by saying how to save
        trainer.save_model()
    finally:
        trainer._loop.lock.release()
    distributed.barrier("save_model")  # the next command may read the folder
    return totals
