"""`GRPOTrainer`, with TRL's constructor."""

from dataclasses import asdict, replace
from typing import Any

from trunkline.config.grpo import GRPOConfig
from trunkline.config.online import OnlineConfig
from trunkline.data.corpus import Corpus
from trunkline.data.prompts import RENDERED, Prompt, PromptEncoder
from trunkline.data.rows import open_splits
from trunkline.data.survey import Survey
from trunkline.methods.grpo import GRPO
from trunkline.methods.replay import Replay
from trunkline.methods.rollouts import Rollouts
from trunkline.notices import notice
from trunkline.rewards.calling import Rewards
from trunkline.trainers.base import Trainer
from trunkline.trainers.guards import refuse
from trunkline.trainers.setup import Prepared, Setup


class GRPOTrainer(Trainer):
    """Trains `model` to raise `reward_funcs` on the prompts of `train_dataset`.

    `model` is a Hub name, a folder, a transformers model or a PEFT model. Each reward function is called with
    `prompts`, `completions` and the data's other columns as keywords, and returns a number or None for each
    completion.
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
        refuse(
            "GRPOTrainer",
            eval_dataset=eval_dataset,
            reward_processing_classes=reward_processing_classes,
            tools=tools,
            rollout_func=rollout_func,
            environment_factory=environment_factory,
        )
        self.train_dataset = train_dataset
        setup = self._open(model, args, processing_class, quantization_config, peft_config)
        args, renderer = self.args, setup.renderer
        rewards = Rewards(reward_funcs, args.reward_weights)
        self.reward_funcs = list(rewards.functions.values())
        self.reward_weights, self.num_generations = rewards.weights.tolist(), args.num_generations
        data = prepare(setup, train_dataset)
        notice("\n".join(data.report()))
        rewards.check_signatures(list(data.train.items[0].columns))
        spec = args.sampling_spec(renderer.stop_ids)
        shape, notes = args.rollout_shape()
        prompts = data.train.__iter__ if data.train.survey.data.streaming else data.train.items
        feed = setup.feed(prompts, shape.prompts, args.shuffle_dataset)
        if args.disable_dropout is False:
            notes.append("disable_dropout=False: dropout stays off, or sampler and trainer would disagree.")
        for note in notes:
            notice(note)

        policy = self._load(data.train.longest + spec.max_new_tokens, reference=bool(args.beta))
        rollouts = Rollouts(self._generator.sampler, spec, renderer, rewards, args.seed)
        self._method = GRPO(args, policy, rollouts, Replay(feed, shape))
        self._assemble(self._method, data.train, {}, callbacks, optimizers)
        rewards.trainer_state, rewards.around_calls = self.state, self._loop.interrupts.at_once

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"rollout": asdict(self._method.replay.shape)}


def prepare(setup: Setup, train_dataset: Any, eval_dataset: Any = None) -> Prepared[Prompt]:
    args = setup.args
    assert isinstance(args, OnlineConfig)
    spec = args.sampling_spec()
    setup.source.check_token_ids(suppress_tokens=spec.suppress_ids, stop_token_ids=spec.stop_ids)
    encoder = PromptEncoder(setup.renderer, spec.max_new_tokens, setup.source.context, setup.source.vocabulary)

    def corpus(survey: Survey) -> Corpus[Prompt]:
        return Corpus.of(survey, replace(encoder, columns=[] if args.remove_unused_columns else survey.columns), "")

    return setup.prepare(open_splits(train_dataset, eval_dataset, args, "prompt"), corpus, RENDERED)
