"""Makes any model play the same tool episode in both libraries.

A turn is `FREE` tokens that the model samples, so that episodes differ, and then a tool call that a mask on the logits
forces. The model runs for every token, and each library parses the call, runs the tool and builds the next turn
as it always does.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.resources import files
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoTokenizer, LogitsProcessorList

from benchmarks.common import DEVICE

TURNS, FREE = 8, 8
CALL = '\n<tool_call>\n{"name": "hint", "arguments": {}}\n</tool_call>'


def hint() -> str:
    """Gives a hint."""
    return "Check the sum again."


def tool_tokenizer(model: str) -> Any:
    """Returns the model's tokenizer with Qwen2.5's chat template, which adds tools to SmolLM2's ChatML format."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen2_5.jinja").read_text(encoding="utf-8")
    return tokenizer


def token_by_token() -> AbstractContextManager[Any]:
    """Turns multi-step decoding off for a trainer that is built in this context, as the mask is made on the host."""
    return patch.dict("trunkline.sampling.choose.STEPS_PER_SYNC", clear=True)


class Script:
    def __init__(self, tokenizer: Any) -> None:
        self.call = [*tokenizer.encode(CALL, add_special_tokens=False), tokenizer.eos_token_id]
        words = [token for token in range(len(tokenizer)) if tokenizer.decode([token]).strip(" ").isalnum()]
        self.words = torch.tensor(words, device=DEVICE)
        self.episode_tokens = 0

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        """Returns an arbitrary score, so that no group is tied."""
        self.episode_tokens += sum(map(len, completion_ids))
        return [sum(ids) % 1009 / 1009 for ids in completion_ids]

    def mask(self, logits: Tensor, written: Sequence[int]) -> Tensor:
        """Masks [rows, vocabulary] logits. `written` is the number of tokens that each row has in its turn so far."""
        masked = torch.full_like(logits, -torch.inf)
        for row, count in enumerate(written):
            if count < FREE:
                masked[row, self.words] = logits[row, self.words]
            else:
                masked[row, self.call[min(count - FREE, len(self.call) - 1)]] = 0
        return masked

    @contextmanager
    def forcing(self, library: str, model: Any) -> Iterator[None]:
        stock = model.generate

        def steer(logits: Tensor, rows: Sequence[Any], *_: Any) -> Tensor:
            return self.mask(logits, [row.turn_length for row in rows])

        def generate(input_ids: Tensor, **options: Any) -> Tensor:
            def process(ids: Tensor, logits: Tensor) -> Tensor:
                return self.mask(logits, [ids.shape[1] - input_ids.shape[1]] * len(ids))

            return stock(input_ids=input_ids, logits_processor=LogitsProcessorList([process]), **options)

        ours = library == "trunkline"
        with patch("trunkline.sampling.draw._steer", steer) if ours else patch.object(model, "generate", generate):
            yield

    def check(self, logged: dict[str, float]) -> None:
        found = logged["completions/mean_length"], logged["tools/call_frequency"], logged["tools/failure_frequency"]
        if found != (wanted := (TURNS * (FREE + len(self.call)), TURNS - 1, 0)):
            raise RuntimeError(f"Tokens, calls and failures of an episode were {found}, and the script has {wanted}.")
