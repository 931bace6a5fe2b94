"""The ids that a reward model reads, the same when it is trained and when it scores."""

from typing import Any

import jinja2
import numpy as np

from trunkline.data.chat.tokens import encode, special_tokens
from trunkline.data.clock import apply_template
from trunkline.errors import TrunklineError, first_line
from trunkline.types import Ints

CLOSED = "reward_text_ends_with_eos"  # in the config of a model that was trained so


def classifier_ids(
    tokenizer: Any,
    prompt: Any,
    reply: Any,
    closed: bool,
    tools: Any = None,
    template_kwargs: dict[str, Any] | None = None,
) -> Ints:
    """A `closed` plain text gets the tokenizer's special tokens and one EOS. An encoder always gets its own."""
    encoder, text = tokenizer.cls_token is not None, prompt + reply
    if isinstance(text, str):
        eos = "" if encoder or not closed else tokenizer.eos_token or ""
        text, special = text.removesuffix(eos) + eos, closed or encoder
    elif not tokenizer.chat_template:
        raise TrunklineError("the prompts are chats, and the reward model's tokenizer has no chat template")
    else:
        try:
            text = apply_template(tokenizer, text, tools=tools, tokenize=False, **template_kwargs or {})
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise TrunklineError(f"the chat template refused these messages ({first_line(error)})") from error
        special = encoder and not text.startswith(tokenizer.cls_token)
    before, after = (np.array(ids, np.int64) for ids in (special_tokens(tokenizer) if special else ([], [])))
    ids = np.concatenate([before, encode(tokenizer, text), after])
    doubled = special and ids[-2:].tolist() == [tokenizer.eos_token_id] * 2  # this tokenizer closes a text by itself
    return ids[:-1] if doubled else ids
