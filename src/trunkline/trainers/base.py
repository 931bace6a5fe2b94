"""What every trainer shares: putting the parts together, and the methods that transformers' `Trainer` has."""

import json
import os
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from transformers import DefaultFlowCallback, TrainerControl, TrainerState, set_seed
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput

from trunkline import ranks
from trunkline.config.training import TrainingConfig
from trunkline.data.render import Renderer
from trunkline.errors import TrunklineError, first_line
from trunkline.methods.method import Method
from trunkline.model import export
from trunkline.model.hardware import check_precision, pick_device, pick_dtype, plan_memory
from trunkline.model.loading import ModelSource, base_of
from trunkline.model.modes import is_checkpointing, set_checkpointing
from trunkline.model.policy import Policy
from trunkline.model.probe import build_policy
from trunkline.notices import notice
from trunkline.run.learner import Learner
from trunkline.run.loop import Loop
from trunkline.run.optim import check_optimizer
from trunkline.run.saving import Saver


class Trainer:
    """A subclass's constructor calls `_open`, checks its data, calls `_load`, and hands a method to `_assemble`."""

    config_class: ClassVar[type[TrainingConfig]]

    def train(self, resume_from_checkpoint: bool | str | os.PathLike[str] | None = None) -> TrainOutput:
        """Runs to the end. `resume_from_checkpoint` is a checkpoint folder, or True for the latest in `output_dir`."""
        self.args.validate()
        resume = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        return self._loop.train(Path(resume) if isinstance(resume, os.PathLike) else resume, self._description())

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Writes a folder that `from_pretrained` opens: the model or its adapter, the tokenizer and the stop ids."""
        folder = Path(output_dir or self.args.output_dir)
        try:
            self._export(folder)
        except OSError as error:
            raise TrunklineError(f"Cannot write the model to {folder} ({first_line(error)}).") from error

    def save_state(self) -> None:
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        self.state.save_to_json(str(Path(self.args.output_dir) / "trainer_state.json"))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._loop.log(logs)

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        notice("\n".join([f"{split} metrics:", *(f"  {name} = {value}" for name, value in sorted(metrics.items()))]))

    def save_metrics(self, split: str, metrics: dict[str, float]) -> None:
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        (Path(self.args.output_dir) / f"{split}_results.json").write_text(json.dumps(metrics, indent=2, sort_keys=True))

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return ranks.rank() == 0

    is_local_process_zero = is_world_process_zero

    @property
    def state(self) -> TrainerState:
        return self._loop.state

    @property
    def control(self) -> TrainerControl:
        return self._loop.control

    @property
    def optimizer(self) -> Any:
        return self._loop.learner.optimizer

    @property
    def lr_scheduler(self) -> Any:
        return self._loop.learner.scheduler

    def _open(self, model: Any, args: Any, processing_class: Any, quantization_config: Any = None) -> None:
        """Reads the model's config and tokenizer, and makes every check that needs no weights or data."""
        if ranks.world_size() > 1:
            raise TrunklineError("Training runs in one process, and WORLD_SIZE is above 1. Launch with plain python.")
        if args is not None and not isinstance(args, self.config_class):
            raise TrunklineError(
                f"args must be trunkline's {self.config_class.__name__}, and is "
                f"{type(args).__module__}.{type(args).__name__}. Change its import."
            )
        self.args: Any = args or self.config_class()
        self.args.validate()
        self._device = pick_device(self.args.use_cpu)
        check_precision(self._device, self.args.bf16)
        check_optimizer(self.args, max(self.args.max_steps, 1))
        self._trackers = _trackers(self.args.report_to)
        init_kwargs = dict(self.args.model_init_kwargs or {})
        if quantization_config is not None:
            init_kwargs["quantization_config"] = quantization_config
        self._source = ModelSource(model, init_kwargs, self.args.trust_remote_code)
        self.processing_class = self._source.tokenizer(processing_class)
        self._renderer = Renderer(
            self.processing_class,
            self._source.stop_ids,
            self._source.decoder_start,
            getattr(self.args, "chat_template_kwargs", None),
        )

    def _load(self, peft_config: Any, longest: int, *, reference: bool = False) -> Policy:
        """Loads the weights, and sizes micro-batches for samples of up to `longest` tokens."""
        args = self.args
        set_seed(args.seed)
        self.model = model = self._source.load(self._device, peft_config)
        dtype = pick_dtype(model, self._device, args.bf16, args.fp16)
        policy = build_policy(model, dtype)
        asked = True if args.gradient_checkpointing is None and is_checkpointing(model) else args.gradient_checkpointing
        budget, checkpointing = plan_memory(model, dtype, longest, asked, copies=3 + reference)
        policy.budget = args.max_tokens_per_microbatch or budget
        if checkpointing != is_checkpointing(model) or args.gradient_checkpointing_kwargs:
            set_checkpointing(model, checkpointing, args.gradient_checkpointing_kwargs)
        name = type(base_of(model)).__name__
        if policy.fallback:
            notice(f"{name} trains in padded batches and not on the prefix tree, because {policy.fallback}.")
        if getattr(policy.text_config, "router_aux_loss_coef", None):
            notice(f"{name}'s router balancing loss is off, because it would depend on how batches are split.")
        return policy

    def _assemble(self, policy: Policy, method: Method, fingerprint: str, callbacks: Any, optimizers: Any) -> None:
        learner = Learner(policy, self.args, *(optimizers or ()))
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback, *self._trackers, *(callbacks or ())],
            self.model,
            self.processing_class,
            learner.optimizer,
            learner.scheduler,
        )
        saver = Saver(self.args, learner, partial(self._export, resumable=True), fingerprint)
        self._loop = Loop(self.args, method, saver, self.callback_handler)
        self._loop.tell("on_init_end")

    def _export(self, folder: Path, *, resumable: bool = False) -> None:
        export.save_model(self.model, self.processing_class, self._renderer.stop_ids, folder, resumable=resumable)

    def _description(self) -> dict[str, Any]:
        """What `run_config.json` says of this run."""
        policy = self._loop.policy
        return {
            "trainer": type(self).__name__,
            "model": self._source.name,
            "device": policy.device.type,
            "dtype": str(policy.dtype).removeprefix("torch."),
            "layout": "padded" if policy.fallback else "tree",
            "gradient_checkpointing": is_checkpointing(self.model),
            "options": self.args.to_dict(),
        }


def refuse(trainer: str, **arguments: Any) -> None:
    """For arguments of TRL's constructors that have no meaning here."""
    if given := [name for name, value in arguments.items() if value is not None]:
        raise TrunklineError(f"{trainer} cannot honour {', '.join(given)}.")


def _trackers(report_to: list[str] | None) -> list[Any]:
    names = [name for name in report_to or () if name != "none"]
    if not names:
        return []
    from transformers.integrations import get_reporting_integration_callbacks

    try:
        return [callback() for callback in get_reporting_integration_callbacks("all" if "all" in names else names)]
    except (ValueError, RuntimeError, ImportError) as error:
        raise TrunklineError(f"report_to={names} cannot be honoured ({first_line(error)}).") from error
