"""`RFTTrainer`, with `GRPOTrainer`'s constructor."""

from functools import partial
from typing import Any

from trunkline.config.rft import RFTConfig
from trunkline.data.corpus import items_in
from trunkline.engine.optim import check_optimizer
from trunkline.errors import TrunklineError
from trunkline.methods.rft import RFT
from trunkline.rollout.task import Task
from trunkline.trainers.legacy_kwargs import takes_older_names
from trunkline.trainers.online import OnlineTrainer


class RFTTrainer(OnlineTrainer):
    """Fine-tunes `model` on the best of its own completions. It takes the rewards and tools of `GRPOTrainer`."""

    config_class = RFTConfig
    args: RFTConfig

    @takes_older_names
    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: RFTConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
    ) -> None:
        setup = self._open(model, args, processing_class, quantization_config, peft_config)
        if self.args.max_steps <= 0:
            check_optimizer(self.args, None)
        task = Task(setup, reward_funcs, reward_processing_classes, tools, environment_factory)
        prompts = self._read(task, train_dataset, eval_dataset)
        if (data := prompts.survey.data).streaming:
            raise TrunklineError(
                f"{data.name} is a stream, and each round of RFT samples every prompt. Pass a Dataset."
            )
        _, collector = self._load_for_sampling()
        self._start(RFT(self.args, collector, partial(items_in, prompts)), callbacks, optimizers)
