"""Options that the methods share, under the names of transformers' `TrainingArguments`."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from trunkline import distributed
from trunkline.config.data import DataOptions
from trunkline.config.idle import ON_CUDA, Condition, if_config, if_on, if_run
from trunkline.config.options import (
    Count,
    Fraction,
    Keywords,
    NonNegative,
    Options,
    PathText,
    Positive,
    Rules,
    UnsupportedOption,
    option,
)
from trunkline.config.publishing import PublishingOptions
from trunkline.config.strategies.options import StrategyOptions
from trunkline.config.unsupported_options import TRAINING, TRAINING_VALUES


@dataclass(kw_only=True)
class ReferenceOptions(Options):
    """Reference policy"""

    sync_ref_model: bool = option(False, "Move the reference towards the policy now and then.")
    ref_model_sync_steps: Count = option(512, "Steps between those moves.", when=if_on("sync_ref_model"))
    ref_model_mixup_alpha: Fraction = option(
        0.6, "The policy's share of the new reference.", when=if_on("sync_ref_model")
    )

    def syncs_after(self, steps: int) -> bool:
        return self.sync_ref_model and steps % self.ref_model_sync_steps == 0


Optimizer = Literal[
    "adamw_torch_fused",
    "adamw_torch",
    "adamw_8bit",
    "adamw_bnb_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
    "adafactor",
    "sgd",
    "adagrad",
    "rmsprop",
]
Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "warmup_stable_decay",
]
IntervalStrategy = Literal["no", "steps", "epoch"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Limit = Annotated[int | None, AfterValidator(lambda limit: None if limit and limit < 0 else limit)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

OWN_OPTIMIZER = (
    Condition(lambda c, run, name: name not in run.not_in_optimizer, "the trainer was given an optimizer"),
)
_ADAM = OWN_OPTIMIZER + if_config(lambda c: "adamw" in c.optim, "optim is not AdamW")
_WARMUP = if_run(lambda run: not run.has_scheduler, "the trainer was given a scheduler")
_SCHEDULER = _WARMUP + if_run(lambda run: not run.has_deepspeed_schedule, "the DeepSpeed config has a scheduler")
_RESUMES = if_run(lambda run: run.resumes, "the run does not resume")
_SAVES = if_config(lambda c: c.writes_checkpoints, "save_strategy is 'no'")
_EVALUATES = if_config(lambda c: c.eval_strategy != "no" or c.eval_on_start, "eval_strategy is 'no'")
_LOGS_BY_STEPS = if_config(
    lambda c: c.logging_strategy == "steps" or (c.eval_strategy == "steps" and not c.as_given("eval_steps")),
    "logging_strategy is not 'steps'",
)
BY_EPOCHS = if_run(lambda run: run.counts_epochs, "the caller decides when the run ends") + if_config(
    lambda c: c.max_steps <= 0, "max_steps sets the length of the run"
)
_NO_ORDERED_STREAM = (
    Condition(
        lambda c, run, name: not run.streams or getattr(c, "shuffle_dataset", False),
        "a stream is taken in its own order",
    ),
)
_BY_PROMPTS = "prompts_per_step sets the size of an update"
# The default of eval_strategy is "no", as in transformers, and yet a "no" that the user gives must be told from it.
# So the default is a string object of its own, which HfArgumentParser also hands back as it is.
_LEFT_OUT = "".join(["n", "o"])


def _none_if_left_out(value: Any) -> Any:
    return None if value is _LEFT_OUT else value


@dataclass(kw_only=True)
class OptimizerOptions(Options):
    """Optimizer and schedule"""

    learning_rate: NonNegative = option(5e-5, "Peak learning rate.", when=OWN_OPTIMIZER)
    lr_scheduler_type: Schedule = option("linear", "Shape of the learning rate over the run.", when=_SCHEDULER)
    lr_scheduler_kwargs: Keywords = option(None, "Arguments of that schedule, such as min_lr.", when=_SCHEDULER)
    warmup_steps: NonNegative = option(0, "Steps of warm-up. Below 1, a share of the run.", when=_WARMUP)
    warmup_ratio: Fraction | None = option(None, "Warm-up as a share of the run.", when=_WARMUP)
    optim: Optimizer = option(
        "adamw_torch_fused", "The optimizer. The 8-bit and paged ones need bitsandbytes.", when=OWN_OPTIMIZER
    )
    optim_args: str | None = option(
        None, "More arguments of the optimizer, as 'momentum=0.9,nesterov=True'.", when=OWN_OPTIMIZER
    )
    weight_decay: NonNegative = option(0.0, "Applies to all weights but biases and norms.", when=OWN_OPTIMIZER)
    adam_beta1: Beta = option(0.9, "Decay of Adam's first moment.", when=_ADAM)
    adam_beta2: Beta = option(0.999, "Decay of Adam's second moment.", when=_ADAM)
    adam_epsilon: Positive = option(1e-8, "Added to Adam's denominator.", when=_ADAM)
    max_grad_norm: NonNegative | None = option(1.0, "Clips the gradient to this norm. 0 or None turns it off.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.warmup_steps and self.warmup_ratio:
            yield "warmup_steps and warmup_ratio are both set. Give one."
        if self.lr_scheduler_type == "constant" and (self.warmup_steps or self.warmup_ratio):
            yield "lr_scheduler_type='constant' has no warm-up. Use 'constant_with_warmup', or drop warmup_steps."

    def get_warmup_steps(self, total_steps: int) -> int:
        if self.warmup_steps >= 1:
            return int(self.warmup_steps)
        return math.ceil(total_steps * (self.warmup_ratio or self.warmup_steps))


@dataclass(kw_only=True)
class HardwareOptions(Options):
    """Model, precision and memory"""

    model_init_kwargs: Keywords = option(None, "Passed to from_pretrained when the model is given by name.")
    num_layers_unfrozen: Annotated[int, Field(ge=-1)] = option(-1, "Train only this many top blocks. -1 trains all.")
    trust_remote_code: bool = option(False, "Allow the model's repository to run its own code.")
    use_cpu: bool = option(False, "Stay on the CPU even if CUDA or MPS is there.")
    bf16: bool | None = option(None, "Compute in bfloat16. By default, on a GPU that has it.")
    fp16: bool = option(False, "Compute in float16, with loss scaling. Unless it is set, a GPU without bfloat16 does.")
    tf32: bool | None = option(None, "Allow TensorFloat-32 products on CUDA while training.", when=ON_CUDA)
    full_determinism: bool = option(False, "Use only deterministic kernels, which is slower on a GPU.")
    max_tokens_per_microbatch: Count | None = option(
        None, "Bounds memory and never changes the result. By default worked out from the model and the device."
    )
    gradient_checkpointing: bool | None = option(None, "Recompute activations. By default, when memory needs it.")
    gradient_checkpointing_kwargs: Keywords = option(
        None,
        "Passed to the model's checkpointing.",
        when=if_run(lambda run: run.checkpoints_activations, "gradient checkpointing is off"),
    )

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.bf16 and self.fp16:
            yield "bf16 and fp16 are both set. Give one."
        if self.num_layers_unfrozen >= 0 and (self.gradient_checkpointing_kwargs or {}).get("use_reentrant"):
            yield "With num_layers_unfrozen, use_reentrant in gradient_checkpointing_kwargs would lose the gradient."


@dataclass(kw_only=True)
class OutputOptions(PublishingOptions):
    """Logs and checkpoints"""

    output_dir: PathText = option("trainer_output", "Folder for the config, metrics, completions and checkpoints.")
    overwrite_output_dir: bool = option(False, "Let a run replace the model and checkpoints of an earlier one.")
    resume_from_checkpoint: bool | PathText | None = option(
        None, "A checkpoint folder, true for the latest, or auto for the latest if there is one."
    )
    ignore_data_skip: bool = option(
        False, "On a resume, start the data afresh. This allows different data.", when=_RESUMES
    )
    restore_callback_states_from_checkpoint: bool = option(
        False, "On a resume, restore stateful callbacks.", when=_RESUMES
    )
    save_strategy: Literal[IntervalStrategy, "best"] = option(
        "steps", "When to write a checkpoint. 'steps' also writes one at the end."
    )
    save_steps: NonNegative = option(
        500,
        "Steps between checkpoints. Below 1, a share of the run.",
        when=if_config(lambda c: c.save_strategy == "steps", "save_strategy is not 'steps'"),
    )
    save_total_limit: Limit = option(None, "Keep only this many of the newest checkpoints. Below 1, all.", when=_SAVES)
    save_only_model: bool = option(False, "Leave out the optimizer. Such a checkpoint cannot be resumed.", when=_SAVES)
    logging_strategy: IntervalStrategy = option("steps", "When to report. metrics.jsonl gets every step regardless.")
    logging_steps: NonNegative = option(10, "Steps between reports. Below 1, a share of the run.", when=_LOGS_BY_STEPS)
    logging_first_step: bool = option(False, "Also report the first step.")
    disable_tqdm: bool | None = option(None, "Print plain lines. By default a terminal gets a progress bar.")

    def __post_init__(self) -> None:
        self.output_dir = self.output_dir or "trainer_output"
        if isinstance(self.output_dir, str):
            self.output_dir = os.path.expanduser(self.output_dir)  # no shell does it for a YAML file

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.logging_strategy == "steps" and not self.logging_steps:
            yield "logging_steps=0 would never report. Give a number of steps, or logging_strategy='no'."
        for name in ("save_steps", "logging_steps", "eval_steps"):
            if (value := getattr(self, name, None) or 0) > 1 and value % 1:
                yield f"{name}={value} is neither a whole number of steps nor a share below 1."


@dataclass(kw_only=True)
class EvaluationOptions(Options):
    """Evaluation"""

    aliases: ClassVar[dict[str, str]] = {"evaluation_strategy": "eval_strategy"}

    eval_strategy: Annotated[IntervalStrategy | None, BeforeValidator(_none_if_left_out)] = option(
        _LEFT_OUT,
        "When to evaluate. If it is left out, rows that are held out are evaluated each epoch or at eval_steps.",
    )
    eval_steps: NonNegative | None = option(
        None,
        "Steps between evaluations. By default logging_steps.",
        when=if_config(lambda c: c.eval_strategy == "steps", "eval_strategy is not 'steps'"),
    )
    eval_delay: NonNegative = option(
        0,
        "Steps or epochs before the first evaluation.",
        when=if_config(lambda c: c.eval_strategy != "no", "eval_strategy is 'no'"),
    )
    eval_on_start: bool = option(False, "Also evaluate before the first step.")
    metric_for_best_model: str | None = option(
        None, "Keep the checkpoint that is best by this evaluation metric.", when=_EVALUATES
    )
    greater_is_better: bool | None = option(
        None,
        "By default true, unless that metric is a loss.",
        when=_EVALUATES + if_config(lambda c: c.metric_for_best_model, "there is no metric_for_best_model"),
    )
    load_best_model_at_end: bool = option(False, "End with the weights of the best checkpoint.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.load_best_model_at_end and self.eval_strategy == "no":
            yield "load_best_model_at_end needs an eval_strategy."


@dataclass(kw_only=True)
class TrainingConfig(EvaluationOptions, OutputOptions, StrategyOptions, HardwareOptions, OptimizerOptions, DataOptions):
    """Length of the run and size of an update"""

    aliases: ClassVar[dict[str, str]] = {
        "activation_checkpointing": "gradient_checkpointing",
        "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
        "no_cuda": "use_cpu",
        "per_gpu_train_batch_size": "per_device_train_batch_size",
        "push_to_hub_model_id": "hub_model_id",
        "push_to_hub_token": "hub_token",
    }
    unsupported: ClassVar[dict[str, UnsupportedOption]] = TRAINING
    refused_values: ClassVar[dict[str, dict[str, str]]] = TRAINING_VALUES
    main_metric: ClassVar[str] = "loss"
    _derived: ClassVar[Rules] = {
        "eval_strategy": lambda c, given: given or (c.held_out_strategy if c.eval_fraction else "no"),
        # The rest are as transformers fills them in, since callbacks read them.
        "eval_steps": lambda c, given: given or (c.logging_steps if c.eval_strategy == "steps" else given),
        "metric_for_best_model": lambda c, given: (
            given or (c.main_metric if c.load_best_model_at_end or c.save_strategy == "best" else given)
        ),
        "greater_is_better": lambda c, given: (
            not str(c.metric_for_best_model).endswith("loss") if given is None and c.metric_for_best_model else given
        ),
    }

    num_train_epochs: Positive = option(3.0, "Passes over the data.", when=BY_EPOCHS)
    max_steps: int = option(-1, "Optimizer steps. If positive, it overrides num_train_epochs.")
    per_device_train_batch_size: Count = option(
        8,
        "With gradient_accumulation_steps, sets the size of an update.",
        when=if_config(lambda c: not getattr(c, "prompts_per_step", None), _BY_PROMPTS),
    )
    gradient_accumulation_steps: Count = option(
        1,
        "Multiplies the size of an update. Neither sets memory use.",
        when=if_config(
            lambda c: not getattr(c, "prompts_per_step", None) or getattr(c, "steps_per_generation", None), _BY_PROMPTS
        ),
    )
    dataloader_drop_last: bool = option(False, "Leave out the short batch at the end of each epoch.")
    seed: Seed = option(42, "Seeds sampling, the order of the data and new weights.")
    data_seed: Seed | None = option(
        None,
        "Seeds the order of the data alone.",
        when=_NO_ORDERED_STREAM + if_config(lambda c: c.shuffles, "the rows are taken in order"),
    )

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.save_strategy == "best" and self.eval_strategy == "no":
            yield "save_strategy='best' needs an eval_strategy."
        if self.eval_strategy == "steps" and not self.eval_steps:
            yield "eval_strategy='steps' needs eval_steps, since logging_steps is 0."

    @property
    def held_out_strategy(self) -> IntervalStrategy:
        """When rows that exist only to be evaluated on are evaluated, unless `eval_strategy` says."""
        return "steps" if self.as_given("eval_steps") else "epoch"

    @property
    def writes_checkpoints(self) -> bool:
        keeps_best = self.metric_for_best_model and (self.eval_strategy != "no" or self.eval_on_start)
        return bool(self.save_strategy != "no" or keeps_best)

    @property
    def shuffles(self) -> bool:
        """Whether `order_seed` decides anything."""
        return True

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        """The other ranks run the block after the first. All share its disk, so `local` changes nothing."""
        if self.world_size > 1:
            distributed.start(self.device, self.ddp_backend, self.ddp_timeout)
        if self.process_index:
            distributed.barrier("main_process_first")
        yield
        if not self.process_index:
            distributed.barrier("main_process_first")

    def get_process_log_level(self) -> int:
        """For a script's own loggers."""
        import transformers

        level = self.log_level_replica if self.process_index else self.log_level
        return int(transformers.logging.log_levels.get(level, transformers.logging.get_verbosity()))

    @property
    def world_size(self) -> int:
        return distributed.world_size()

    @property
    def process_index(self) -> int:
        return distributed.rank()

    @property
    def local_process_index(self) -> int:
        return distributed.local_rank()

    @property
    def should_save(self) -> bool:
        return self.process_index == 0

    should_log = should_save

    @property
    def device(self) -> Any:
        return distributed.device(self.use_cpu)

    @property
    def n_gpu(self) -> int:
        return int(self.device.type != "cpu")

    @property
    def train_batch_size(self) -> int:
        return self.per_device_train_batch_size

    @property
    def eval_batch_size(self) -> int:
        return int(self.per_device_eval_batch_size)

    @property
    def rows_per_update(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * self.world_size

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed
