"""`GRPOTrainer`, with TRL's constructor."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from trunkline.config.grpo import GRPOConfig, RolloutShape
from trunkline.data.feed import Feed
from trunkline.data.prompts import Prompt, Prompts
from trunkline.data.render import Chat
from trunkline.data.rows import Row, read_rows
from trunkline.errors import TrunklineError
from trunkline.methods.grpo import GRPO
from trunkline.methods.replay import Replay
from trunkline.methods.rollouts import Rollouts
from trunkline.notices import notice
from trunkline.rewards.calling import Rewards
from trunkline.rollout.choose import build_sampler
from trunkline.trainers.base import Trainer, refuse


class GRPOTrainer(Trainer):
    """Trains `model` to raise `reward_funcs` on the prompts of `train_dataset`.

    `model` is a Hub name, a folder, a transformers model or a PEFT model. Each reward function is called with
    `prompts`, `completions` and the data's other columns as keywords, and returns a number or None for each
    completion.
    """

    config_class = GRPOConfig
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
        rows = read_rows(train_dataset)
        self._open(model, args, processing_class, quantization_config)
        args, renderer = self.args, self._renderer
        rewards = Rewards(reward_funcs, args.reward_weights)
        self.reward_funcs = list(rewards.functions.values())
        if args.remove_unused_columns:
            rows = [Row({k: v for k, v in row.values.items() if k == "prompt"}, row.where) for row in rows]
        spec = args.sampling_spec(renderer.stop_ids)
        self._source.check_token_ids(suppress_tokens=spec.suppress_ids, stop_token_ids=args.sampling_spec().stop_ids)
        prompts = Prompts(rows, renderer, spec.max_new_tokens, self._source.context)
        rewards.check_signatures(prompts.columns)
        shape, notes = args.rollout_shape()
        feed = self._feed(prompts, shape)
        for note in notes:
            notice(note)

        policy = self._load(peft_config, prompts.longest + spec.max_new_tokens, reference=bool(args.beta))
        sampler = build_sampler(policy, renderer.text, renderer.decoder_start, args.max_cache_tokens)
        rollouts = Rollouts(sampler, spec, renderer, rewards, args.seed)
        self._method = GRPO(args, policy, rollouts, Replay(feed, shape))
        self._assemble(policy, self._method, prompts.fingerprint, callbacks, optimizers)
        rewards.trainer_state, rewards.around_calls = self.state, self._loop.interrupts.at_once

    def generate(self, prompts: Sequence[str | Chat]) -> list[str]:
        """One reply to each prompt from the current weights, sampled as in training."""
        rollouts = self._method.rollouts
        rows = read_rows([{"prompt": prompt} for prompt in prompts], "prompts")
        checked = Prompts(rows, self._renderer, rollouts.spec.max_new_tokens, self._source.context)
        return [rollouts.text(sample) for sample in rollouts.sample(checked, 1, self.state.global_step, stream=1)]

    def _feed(self, prompts: Prompts, shape: RolloutShape) -> Feed[Prompt]:
        args = self.args
        left_over = len(prompts) % shape.prompts if args.dataloader_drop_last else 0
        if left_over == len(prompts):
            raise TrunklineError(
                f"dataloader_drop_last=True leaves nothing: an update takes {shape.prompts} prompts, and "
                f"train_dataset has {len(prompts)}."
            )
        if left_over:
            notice(f"dataloader_drop_last leaves out {left_over} of {len(prompts)} prompts in each epoch.")
        return Feed(prompts, args.order_seed if args.shuffle_dataset else None, len(prompts) - left_over)

    def _description(self) -> dict[str, Any]:
        return super()._description() | {"rollout": asdict(self._method.replay.shape)}
