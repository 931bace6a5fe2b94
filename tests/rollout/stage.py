"""A tiny model that runs episodes, and a way to put words in its mouth."""

import json
from dataclasses import replace

import numpy as np
import torch

from tests import naive, tiny
from trunkline.config.online import TurnOptions
from trunkline.data.prompts import Prompt
from trunkline.data.render import Renderer
from trunkline.model.probe import build_policy
from trunkline.rollout.environments import Environments
from trunkline.rollout.episodes import EpisodeRunner
from trunkline.rollout.swift_turns import environment_of
from trunkline.sampling.choose import build_sampler
from trunkline.types import SamplingSpec

TOKENIZER = tiny.tokenizer()
CONTEXT = 2048
PATIENCE = 30  # seconds before a wait that should end at once fails its test
SCRIPTED = SamplingSpec(900, stop_ids=(tiny.EOS,))
RANDOM = SamplingSpec(14, temperature=0.8, stop_ids=(tiny.EOS, *range(30, 60)))


def encode(text):
    return TOKENIZER(text)["input_ids"]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b


def script(monkeypatch, turns):
    """Decides the draws, and leaves the log-probs the model's own.

    `turns` lists the replies, or maps a piece of the prompt to such a list. A reply is text, which EOS follows, or
    ids. "~" is a digit of the model's choice.
    """

    def steer(logits, rows, spec):
        allowed = torch.full_like(logits, -torch.inf)
        for at, row in enumerate(rows):
            prompt = TOKENIZER.decode(row.prompt)
            replies = turns if isinstance(turns, list) else next(turns[key] for key in turns if key in prompt)
            reply = replies[min(int((np.diff(row.weights) < 0).sum()), len(replies) - 1)]
            token = ([*encode(reply), tiny.EOS] if isinstance(reply, str) else reply)[row.turn_length]
            allowed[at, encode("0123456789") if [token] == encode("~") else token] = 0
        return logits + allowed

    monkeypatch.setattr("trunkline.sampling.draw._steer", steer)


def model(family="llama"):
    return tiny.model(family, max_position_embeddings=CONTEXT)


class Stage:
    def __init__(self, family="llama", *, tools=None, factory=None, scheduler=None, context=CONTEXT, **options):
        options = TurnOptions(**options)
        custom = scheduler and environment_of(scheduler, options)
        self.environments = Environments(options, tools=tools, environment_factory=factory, custom=custom)
        self.model, start = model(family), tiny.PAD if family == "t5" else None
        self.renderer = Renderer(tiny.tokenizer(), decoder_start=start)
        self.renderer.adapt(self.environments.needs)
        self.sampler = build_sampler(build_policy(self.model), self.renderer.text, start)
        self.runner = EpisodeRunner(self.sampler, self.renderer, self.environments, context)

    def prompt(self, text, **columns):
        chat, tools = [{"role": "user", "content": text}], self.environments.schemas
        return Prompt(chat, tuple(self.renderer.prompt(chat, tools)), columns, f"row {text}", tools)

    def run(self, *prompts, count=1, spec=SCRIPTED, **changes):
        with self.runner.open(replace(spec, **changes), 0) as batch:
            for at, prompt in enumerate(prompts):
                batch.submit(self.prompt(prompt) if isinstance(prompt, str) else prompt, count, (at,))
            return [episode for _ in prompts for episode in batch.next_group()]

    def count_tokens(self):
        """A list that gains the size of each forward from now on."""
        fed = []
        self.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: fed.append(x[0].numel()))
        return fed

    def assert_stock(self, episodes, temperature=1.0):
        for episode in episodes:
            stock = naive.logprobs(self.model, episode.sample, temperature).detach()
            assert np.allclose(episode.sample.sampler_logprobs, stock, atol=2e-4)


def observations(episode):
    return [message["content"] for message in episode.reply if message["role"] != "assistant"]
