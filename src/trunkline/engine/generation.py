"""`Trainer.generate`: prompts to replies, on the sampler that training uses."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any

from trunkline import distributed
from trunkline.config.data import DataOptions
from trunkline.config.online import SamplingOptions
from trunkline.data.corpus import Corpus
from trunkline.data.prompts import RENDERED, Prompt, PromptEncoder
from trunkline.data.render import Chat
from trunkline.data.rows import open_data
from trunkline.engine.setup import Setup
from trunkline.errors import TrunklineError
from trunkline.model.memory import room_for
from trunkline.model.policy import Policy
from trunkline.rollout.collector import GENERATING
from trunkline.rollout.transcript import plain_text
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.sampler import LogitsHook, Request, Sampler
from trunkline.types import SamplingSpec

NEW_TOKENS = 256  # for a trainer that has no sampling options of its own


class Generator:
    def __init__(self, setup: Setup, policy: Policy, cache_tokens: int | None = None) -> None:
        self.setup, self.policy, self._cache_tokens = setup, policy, cache_tokens
        self._step, self._calls = 0, 0

    @cached_property
    @room_for("the sampler")
    def sampler(self) -> Sampler:
        renderer, args = self.setup.renderer, self.setup.args
        decode = partial(renderer.text, special=True)
        limit = getattr(args, "max_cache_tokens", None) or self._cache_tokens
        return build_sampler(self.policy, decode, renderer.decoder_start, limit, args.ds3_gather_for_generation)

    def __call__(
        self,
        prompts: Sequence[str | Chat],
        count: int,
        step: int,
        options: dict[str, Any],
        hook: LogitsHook | None = None,
    ) -> list[str]:
        if isinstance(prompts, str | Mapping) or not isinstance(count, int) or count < 1:
            raise TrunklineError("generate takes a list of prompts, and num_return_sequences of 1 or more.")
        setup, spec = self.setup, self._spec(dict(options))
        encoded = self._encoded(prompts, spec.max_new_tokens)
        spec = replace(spec, stop_ids=(*setup.renderer.stop_ids, *spec.stop_ids))
        # Each call draws afresh, from a stream that is not training's, and a resumed run repeats it.
        self._step, self._calls = step, self._calls + 1 if step == self._step else 1
        key = setup.args.seed, GENERATING, step, self._calls
        requests = [Request(prompt.ids, count, (*key, at)) for at, prompt in enumerate(encoded)]
        return [plain_text(ids, setup.renderer) for ids in self.sample(requests, spec, step, hook)]

    def sample(
        self, requests: Sequence[Request], spec: SamplingSpec, step: int, hook: LogitsHook | None
    ) -> list[list[int]]:
        """Every reply's ids. A rank with no request comes here too, since opening a sampler may need them all."""
        groups = self.sampler.sample(requests, spec, step, hook)
        if self.policy.gathered_model:  # the other ranks may still need this one's shards
            distributed.barrier("generate")
        return [one.target_ids for group in groups for one in group]

    def _encoded(self, prompts: Sequence[str | Chat], new_tokens: int) -> list[Prompt]:
        if not len(prompts):
            return []
        setup = self.setup
        encoder = PromptEncoder(setup.renderer, new_tokens, setup.source.context, setup.source.vocabulary)
        data = open_data([{"prompt": prompt} for prompt in prompts], DataOptions(), "prompt", "prompts")
        [corpus] = setup.corpora([data], lambda survey: Corpus.of(survey, encoder, ""), RENDERED)
        return list(corpus)

    def _spec(self, options: dict[str, Any]) -> SamplingSpec:
        args, context = self.setup.args, self.setup.source.context
        own: dict[str, Any] = {"max_completion_length": min(NEW_TOKENS, context // 2) if context else NEW_TOKENS}
        if isinstance(args, SamplingOptions):
            own = {field.name: getattr(args, field.name) for field in fields(SamplingOptions)}
        if "max_completion_length" in options:
            options["max_new_tokens"] = options.pop("max_completion_length")
        return generation_spec(options, **own)


def generation_spec(options: Mapping[str, Any], **own: Any) -> SamplingSpec:
    """`generate`'s options over the `SamplingOptions` in `own`. Unlike training's, they may ask for greedy replies."""
    options = dict(options)
    if greedy := not options.pop("do_sample", True) or options.get("temperature") == 0:
        options.pop("temperature", None)
    own["generation_kwargs"] = (own.get("generation_kwargs") or {}) | options
    spec = SamplingOptions(**own).sampling_spec()
    return replace(spec, temperature=0.0) if greedy else spec
