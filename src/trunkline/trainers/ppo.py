"""`PPOTrainer`, with `GRPOTrainer`'s constructor and a value model."""

from typing import Any

import transformers
from torch import nn

from trunkline._util.notices import notice
from trunkline.config.ppo import PPOConfig
from trunkline.errors import TrunklineError
from trunkline.methods.ppo import PPO
from trunkline.model.heads import ValueHead, ValueModel, mlp
from trunkline.model.loading import ModelSource
from trunkline.model.policy import Policy
from trunkline.model.probe import build_policy
from trunkline.model.reward_model import Classifier
from trunkline.rollout.task import Task
from trunkline.trainers.legacy_kwargs import takes_older_names
from trunkline.trainers.online import OnlineTrainer


class PPOTrainer(OnlineTrainer):
    """Trains `model` with PPO, on the rewards that `GRPOTrainer` takes.

    A reward function may also return a list for a completion, with one reward for each token.

    `value_model` is a language model or a one-label causal classifier with the policy's tokenizer, or its name. Without
    one, a value head reads the policy's own hidden states.
    """

    config_class = PPOConfig
    args: PPOConfig

    @takes_older_names
    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: PPOConfig | None = None,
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
        value_model: Any = None,
    ) -> None:
        setup = self._open(model, args, processing_class, quantization_config, peft_config)
        args, self._critic = self.args, setup.companion("value_model", value_model)
        task = Task(setup, reward_funcs, reward_processing_classes, tools, environment_factory)
        self._read(task, train_dataset, eval_dataset)
        replay = self._replay(*args.rollout_shape(), shuffle_passes=True)
        engine, collector = self._load_for_sampling()
        self._start(PPO(args, engine, collector, replay), callbacks, optimizers)

    def _heads(self, policy: Policy) -> dict[str, nn.Module]:
        return {"value": self._value_model(self._critic, policy) if self._critic else ValueHead(policy.width)}

    def _value_model(self, source: ModelSource, policy: Policy) -> nn.Module:
        source.loader = transformers.AutoModelForSequenceClassification if source.is_classifier else None
        self.value_model = model = source.load(policy.device, to_shard=self._strategy.plan.shards_weights)
        backbone = Classifier(model, policy.dtype) if source.is_classifier else build_policy(model, policy.dtype)
        if backbone.head.layer is None or (source.is_classifier and model.config.num_labels != 1):
            raise TrunklineError("value_model must be a language model, or a causal classifier with one label.")
        if backbone.fallback and not policy.fallback:
            notice(f"Training in padded batches, because of the value model: {backbone.fallback}.")
        policy.fallback = backbone.fallback = policy.fallback or backbone.fallback
        return ValueModel(backbone, backbone.head.layer if source.is_classifier else mlp(backbone.width, 1))
