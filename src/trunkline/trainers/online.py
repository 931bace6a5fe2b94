"""What the trainers that sample and score share."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from trunkline._util.notices import notice
from trunkline.config.grpo import RolloutShape
from trunkline.data.corpus import Corpus, announce, feed_by_epoch, token_bytes
from trunkline.data.feed import ListFeed, StreamFeed
from trunkline.data.prompts import Prompt
from trunkline.data.rows import Data
from trunkline.engine.setup import Setup
from trunkline.engine.vllm import WeightWatcher, connect
from trunkline.methods.method import Update
from trunkline.methods.online import Replay
from trunkline.model.policy import Policy
from trunkline.model.reward_model import RewardModel
from trunkline.rollout.collector import RolloutCollector
from trunkline.rollout.task import Task
from trunkline.sampling.vllm.sampler import VllmSampler
from trunkline.train.resume import Provenance
from trunkline.trainers.base import Trainer
from trunkline.trainers.weak import weakly


class OnlineTrainer(Trainer):
    """After `_open`, a subclass calls `_read`, then `_load_for_sampling`, and hands its method to `_start`."""

    kind = "prompt"

    def _open(self, model: Any, args: Any, tokenizer: Any, quantization: Any = None, peft_config: Any = None) -> Setup:
        setup = super()._open(model, args, tokenizer, quantization, peft_config)
        self._vllm = connect(setup, self.args) if self.args.use_vllm else None
        return setup

    def _read(self, task: Task, train_dataset: Any, eval_dataset: Any) -> Corpus[Prompt]:
        self.train_dataset, self.eval_dataset, self._task = train_dataset, eval_dataset, task
        self.reward_funcs, self.reward_weights = list(task.rewards.functions.values()), task.rewards.weights.tolist()
        self._prepared = task.prepare(train_dataset, eval_dataset)
        announce(self._prepared.train, *self._prepared.eval.values())
        return self._prepared.train

    def _replay(self, shape: RolloutShape, notes: list[str], *, shuffle_passes: bool = False) -> Replay:
        args, prompts = self.args, self._prepared.train
        for note in notes:
            notice(note)
        seed = args.order_seed if shuffle_passes else None
        if prompts.survey.data.streaming:
            order = args.order_seed if args.shuffle_dataset else None
            return Replay(
                StreamFeed(prompts.in_epoch, args.dataloader_drop_last, token_bytes, order), shape, None, seed
            )
        feed_of = partial(self._setup.feed, batch=shape.prompts, shuffle=args.shuffle_dataset)
        spares = feed_by_epoch(prompts, lambda items: ListFeed[Prompt](items, args.order_seed + 1))
        return Replay(feed_by_epoch(prompts, feed_of), shape, spares, seed)

    def _load_for_sampling(self) -> tuple[Policy, RolloutCollector]:
        policy = self._load(task=self._task)
        if self._vllm:
            decode, max_gap = partial(self._setup.renderer.text, special=True), self.args.vllm_max_logprob_gap
            self._generator.sampler = VllmSampler(self._vllm, policy, decode, max_gap, weakly(self._waiting))
        return policy, self._task.collector(self._generator.sampler, weakly(self._waiting))

    def _waiting(self) -> AbstractContextManager[None]:
        return self._loop.interrupts.at_once()

    def _start(self, method: Any, callbacks: Any, optimizers: Any) -> None:
        """`method` is a `Method` that also has `evaluation(prompts, step)`."""
        self._method, rewards = method, self._task.rewards
        eval_sets = {prefix: self._updates(corpus) for prefix, corpus in self._prepared.eval.items()}
        if isinstance(sampler := self._generator.sampler, VllmSampler):
            callbacks = [WeightWatcher(sampler), *(callbacks or ())]  # first, since a user's callback may sample
        for model in (one for one in rewards.functions.values() if isinstance(one, RewardModel)):
            self._setup.companions.append(model.source)
            model.clock = self._setup.renderer.clock
        provenance = Provenance.of(self._prepared.train, self._prepared.eval, rewards.functions)
        provenance = provenance.with_tools(self._task.environments.code)
        self._assemble(method, self._prepared.train, eval_sets, callbacks, optimizers, provenance)
        rewards.trainer_state = self.state

    def _encode_again(self) -> None:
        for corpus in (self._prepared.train, *self._prepared.eval.values()):
            corpus.encode_again()

    def _description(self) -> dict[str, Any]:
        own: dict[str, Any] = {"sampler": self._generator.sampler.name, "rewards": list(self._task.rewards.functions)}
        own["tools"] = [schema["function"]["name"] for schema in self._task.environments.schemas or ()]
        return own | {"reward_checksums": self._loop.saver.provenance.rewards} | super()._description()

    def _eval_set(self, data: Data) -> Callable[[int], Iterable[Update]]:
        corpus = self._task.held_out(data)
        announce(corpus)
        return self._updates(corpus)

    def _updates(self, corpus: Corpus[Prompt]) -> Callable[[int], Iterable[Update]]:
        method = self._method
        return lambda step: method.evaluation(list(corpus), step)
