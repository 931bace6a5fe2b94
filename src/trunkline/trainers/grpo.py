"""`GRPOTrainer` and `RLOOTrainer`, with TRL's constructor."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from trunkline.config.grpo import GRPOConfig, RLOOConfig
from trunkline.data.corpus import Corpus
from trunkline.data.feed import ListFeed
from trunkline.data.prompts import Prompt
from trunkline.data.rows import Data
from trunkline.methods.grpo import GRPO
from trunkline.methods.method import Update
from trunkline.methods.replay import Replay
from trunkline.notices import notice
from trunkline.trainers.base import Trainer
from trunkline.trainers.guards import refuse
from trunkline.trainers.task import Task


class GRPOTrainer(Trainer):
    """Trains `model` to raise `reward_funcs` on the prompts of `train_dataset`.

    `model` is a Hub name, a folder, a transformers model or a PEFT model. A reward is a built-in's name, a reward
    model, or a function that is called with `prompts`, `completions` and the data's other columns as keywords, and
    returns a number or None for each completion.
    """

    config_class, kind = GRPOConfig, "prompt"
    args: GRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        refuse(type(self).__name__, rollout_func=rollout_func)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        setup = self._open(model, args, processing_class, quantization_config, peft_config)
        self._task = task = Task(setup, reward_funcs, reward_processing_classes, tools, environment_factory)
        args, rewards, data = self.args, task.rewards, task.prepare(train_dataset, eval_dataset)
        self.reward_funcs = list(rewards.functions.values())
        self.reward_weights, self.num_generations = rewards.weights.tolist(), args.num_generations
        notice("\n".join(data.report()))
        replay = self._replay(data.train)

        longest = min(data.train.longest, task.encoder.room[0] or data.train.longest) + task.encoder.new_tokens
        policy = self._load(longest, reference=bool(args.beta))
        self._method = GRPO(args, policy, task.rollouts(self._generator.sampler), replay)
        eval_sets = {prefix: self._updates(corpus) for prefix, corpus in data.eval.items()}
        self._assemble(self._method, data.train, eval_sets, callbacks, optimizers)
        rewards.trainer_state, rewards.around_calls = self.state, self._loop.interrupts.at_once

    def _replay(self, prompts: Corpus[Prompt]) -> Replay:
        args = self.args
        shape, notes = args.rollout_shape()
        if args.disable_dropout is False:
            notes.append("disable_dropout=False: dropout stays off, or sampler and trainer would disagree.")
        if args.loss_type == "cispo" and args.epsilon_high is not None and args.epsilon_high < 1:
            notes.append(
                f"For cispo, epsilon_high={args.epsilon_high} is the cap itself, and below 1 it caps every token."
            )
        for note in notes:
            notice(note)
        if prompts.survey.data.streaming:
            return Replay(self._setup.feed(prompts.__iter__, shape.prompts, args.shuffle_dataset), shape)
        feed = self._setup.feed(prompts.items, shape.prompts, args.shuffle_dataset)
        return Replay(feed, shape, ListFeed(prompts.items, args.order_seed + 1))

    def _eval_set(self, data: Data) -> Callable[[int], Iterable[Update]]:
        corpus = self._task.held_out(data)
        notice("\n".join(corpus.report()))
        return self._updates(corpus)

    def _updates(self, corpus: Corpus[Prompt]) -> Callable[[int], Iterable[Update]]:
        return lambda step: self._method.evaluation(list(corpus), step)

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"rollout": asdict(self._method.replay.shape)}


class RLOOTrainer(GRPOTrainer):
    """REINFORCE with a leave-one-out baseline (Ahmadian et al., 2024): GRPO's steps under `RLOOConfig`'s defaults."""

    config_class = RLOOConfig
