"""The trainer object that `trlx.train` returns, and the links that give checkpoints trlX's folder names."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from trunkline import distributed
from trunkline._util.files import writing
from trunkline.compat.trlx import generation
from trunkline.compat.trlx.data.configs import TrainConfig, TRLConfig
from trunkline.compat.trlx.eval_callback import Evaluation
from trunkline.compat.trlx.generation import continue_ids, padded, unpadded
from trunkline.compat.trlx.options import rollout_kwargs
from trunkline.engine.sampling import GENERATING
from trunkline.engine.sealed import MANIFEST, manifest
from trunkline.errors import TrunklineError
from trunkline.model.sharding.shards import is_sharded
from trunkline.train.checkpoints import Checkpoints

BEST, MODEL = "best_checkpoint", "hf_model"


class Trainer:
    """The methods of a trlX trainer, implemented on `native`, the trunkline trainer that did the training."""

    def __init__(self, native: Any, config: TRLConfig, evaluation: Evaluation) -> None:
        self.native, self.config, self._evaluation = native, config, evaluation
        self.model, self.tokenizer = _Wrapper(native.model), native.processing_class
        self.reward_fn, self.metric_fn = evaluation.reward_fn, evaluation.metric_fn
        self._calls = 0

    @property
    def iter_count(self) -> int:
        return int(self.native.state.global_step)

    @property
    def accelerator(self) -> Any:
        return self.native.accelerator

    def save_pretrained(self, directory: str | os.PathLike[str] | None = None, **kwargs: Any) -> None:
        """Saves the model or its adapter, its heads and the tokenizer, by default to `hf_model` in `checkpoint_dir`."""
        if refused := [name for name, value in kwargs.items() if (name, value) != ("safe_serialization", True)]:
            raise TrunklineError(
                f"save_pretrained does not support {', '.join(refused)}. Use trainer.model.save_pretrained."
            )
        folder = Path(directory or Path(self.config.train.checkpoint_dir) / MODEL)
        self.native.save_model(folder)

    def evaluate(self) -> dict[str, float]:
        return self._evaluation(self.native)

    def generate(self, input_ids: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        """Samples with the settings of training.

        For token ids it returns a tensor laid out as in transformers, and for strings it returns strings.
        """
        return self._generate(input_ids, attention_mask, rollout_kwargs(self.config)[0] | _checked(kwargs))

    def generate_eval(self, input_ids: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        """Samples like `generate`, but with `gen_kwargs` even if `gen_experience_kwargs` are set."""
        return self._generate(
            input_ids, attention_mask, generation.unswept(self.config.method.gen_kwargs) | _checked(kwargs)
        )

    def _generate(self, given: Any, attention_mask: Any, setting: dict[str, Any]) -> Any:
        texts = self._evaluation.texts
        count = setting.pop("num_return_sequences", 1)
        if isinstance(given, str) or not isinstance(count, int) or count < 1:
            raise TrunklineError(
                "generate takes input_ids or a list of strings, and num_return_sequences of 1 or more."
            )
        if isinstance(given, list | tuple) and all(isinstance(prompt, str) for prompt in given):
            prompts = [texts.renderer.prompt(prompt) for prompt in given]
            return [texts.output(ids) for ids in self._sample(prompts, count, setting)]
        input_ids = torch.as_tensor(given)
        pad = self.tokenizer.pad_token_id
        start = texts.renderer.decoder_start
        prompts = unpadded(input_ids, attention_mask, None if pad == self.tokenizer.eos_token_id else pad)
        starts = input_ids if start is None else input_ids.new_full((len(input_ids), 1), start)
        return padded(starts.repeat_interleave(count, 0), self._sample(prompts, count, setting), pad or 0)

    def _sample(self, prompts: list[list[int]], count: int, setting: dict[str, Any]) -> list[list[int]]:
        self._calls += 1
        repeated = [ids for ids in prompts for _ in range(count)]
        key = (GENERATING, self.iter_count, self._calls)
        return continue_ids(self.native, self._evaluation.method, repeated, setting, key)


def _checked(kwargs: dict[str, Any]) -> dict[str, Any]:
    if "max_length" in kwargs and "max_new_tokens" not in kwargs:
        raise TrunklineError(
            "generate does not support max_length, since max_new_tokens overrides it. Pass max_new_tokens."
        )
    return kwargs


class _Wrapper(torch.nn.Module):
    """`trainer.model`, whose `base_model` is the whole language model, as in trlX.

    On a transformers model, `base_model` is the model without its head.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.base_model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._check_whole("forward")
        return self.base_model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        model = vars(self).get("_modules", {}).get("base_model")
        if name in ("generate", "save_pretrained", "push_to_hub"):
            self._check_whole(name)
        return model if name == "base_model" else getattr(model, name)

    def _check_whole(self, name: str) -> None:
        if is_sharded(self.base_model):
            raise TrunklineError(
                f"trainer.model.{name} needs whole weights, but they are sharded. Call trainer.generate or "
                "trainer.save_pretrained on every rank."
            )


def checkpoint_to_resume(train: TrainConfig, *, overwrite: bool) -> str | None:
    """Returns the checkpoint to resume, if any. Refuses a `checkpoint_dir` that holds another run's work."""
    checkpoints = Checkpoints(train.checkpoint_dir)
    resume = train.resume_from_checkpoint
    if foreign := [path.name for path in _named_folders(checkpoints.folder) if not _is_ours(path)]:
        raise TrunklineError(
            f"train.checkpoint_dir={str(train.checkpoint_dir)!r} holds {foreign[0]}, which trunkline did not write. "
            "Choose another checkpoint_dir."
        )
    if isinstance(resume, str | os.PathLike) and (Path(resume) / MODEL / MANIFEST).exists():
        resume = str(Path(resume) / MODEL)
    found = checkpoints.find(resume)
    try:
        if not overwrite:
            checkpoints.check_unused(manifest(found)["run"] if found else None)
    except TrunklineError:
        raise TrunklineError(
            f"train.checkpoint_dir={str(train.checkpoint_dir)!r} holds the checkpoints of an earlier run. Choose "
            f"another checkpoint_dir, resume with train.resume_from_checkpoint={str(train.checkpoint_dir)!r}, or "
            "delete them with train.trainer_kwargs={'overwrite_output_dir': True}."
        ) from None
    return str(found.resolve()) if found else None


class CheckpointLinks(TrainerCallback):
    """Links each checkpoint under trlX's names, `checkpoint_<step>/hf_model` and `best_checkpoint/hf_model`.

    A checkpoint that was saved only as the best so far is deleted when a better one is saved.
    """

    def __init__(self, train: TrainConfig) -> None:
        self._checkpoints = Checkpoints(train.checkpoint_dir)
        self._interval = int(train.checkpoint_interval)
        self._digits = 1
        self._best = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._digits = len(str(state.max_steps))
        self._best = state.best_global_step or 0
        self.on_save(args, state, control)  # the run may have been killed between saving and linking

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        distributed.run_on_rank0(lambda: self._update_links(state))

    def _update_links(self, state: Any) -> None:
        with writing(f"to checkpoint_dir {self._checkpoints.folder}"):
            if state.global_step and self._checkpoints.path(state.global_step).is_dir():
                self._link_latest(state)
            self._remove_stale()

    def _link_latest(self, state: Any) -> None:
        step, checkpoints = state.global_step, self._checkpoints
        if step % self._interval == 0 or step >= state.max_steps:
            for name in {f"checkpoint_{step}", f"checkpoint_{step:0{self._digits}}"}:  # trlX pads the number
                _link(checkpoints.folder / name, checkpoints.path(step))
        if state.best_global_step == step:
            _link(checkpoints.folder / BEST, checkpoints.path(step))
            named = (checkpoints.folder / f"checkpoint_{self._best}").exists()
            if self._best != step and not named and checkpoints.path(self._best).is_dir():
                checkpoints.remove(checkpoints.path(self._best))
            self._best = step

    def _remove_stale(self) -> None:
        """Removes the links to checkpoints that `overwrite_output_dir` or `save_total_limit` has deleted."""
        live = [manifest(path) for path in self._checkpoints.all()]
        for folder in _named_folders(self._checkpoints.folder):
            if _is_ours(folder) and manifest(folder / MODEL) not in live:
                _unlink(folder)
                if not any(folder.iterdir()):
                    folder.rmdir()


def _named_folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if re.fullmatch(rf"checkpoint_[0-9]+|{BEST}", path.name))


def _is_ours(folder: Path) -> bool:
    model = folder / MODEL
    return model.is_symlink() or (model / MANIFEST).exists() or (folder.is_dir() and not any(folder.iterdir()))


def _link(folder: Path, checkpoint: Path) -> None:
    folder.mkdir(exist_ok=True)
    _unlink(folder)
    try:
        (folder / MODEL).symlink_to(Path("..") / checkpoint.name, target_is_directory=True)
    except OSError:  # Windows without the privilege, and some mounts
        shutil.copytree(checkpoint, folder / MODEL, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _unlink(folder: Path) -> None:
    if (model := folder / MODEL).is_symlink():
        model.unlink()
    elif model.exists():
        shutil.rmtree(model)
