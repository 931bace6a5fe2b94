"""Builds a tokenizer and rows of made-up words, which give the workloads the same token counts as GSM8K does."""

import random
from itertools import count, islice, product
from string import ascii_lowercase

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.workloads import SYSTEM, Rows

# The tokens in each of GSM8K's first 24 questions and answers, under SmolLM2's tokenizer.
QUESTIONS = (39, 34, 61, 56, 27, 65, 62, 107, 112, 68, 76, 95, 41, 71, 31, 70, 56, 80, 64, 64, 73, 50, 63, 57)
ANSWERS = (44, 44, 68, 95, 51, 119, 66, 95, 108, 283, 132, 108, 67, 61, 63, 137, 92, 187, 111, 77, 62, 103, 74, 117)
SMALLEST_VOCABULARY = 1024
SPECIAL = PAD, START, END, UNKNOWN = "<|pad|>", "<|start|>", "<|end|>", "<|unknown|>"
# As in SmolLM2, "assistant" is two tokens, and a chat without a system message gets one of 16 tokens.
_PIECES = r"ass| ?[A-Za-z]+|#+| ?\S|\s"
_DEFAULT_SYSTEM = "You are a model with random weights, and your replies are made of random words"
_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|start|>system\n" + _DEFAULT_SYSTEM + "<|end|>\n{% endif %}"
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def _words(number: int) -> list[str]:
    """Returns the shortest words, each after a space. Their lengths differ, so a length reward ties no group."""
    spellings = (letters for length in count(1) for letters in product(ascii_lowercase, repeat=length))
    return [" " + "".join(letters) for letters in islice(spellings, number)]


def tokenizer(vocabulary: int) -> PreTrainedTokenizerFast:
    """Returns a tokenizer with a word for every id that a model with this vocabulary size can sample."""
    splitter = pre_tokenizers.Split(Regex(_PIECES), "isolated")
    fixed = "\n".join(["system", "user", "assistant", SYSTEM["content"], _DEFAULT_SYSTEM])
    pieces = dict.fromkeys([*SPECIAL, *(piece for piece, _ in splitter.pre_tokenize_str(fixed)), *_words(vocabulary)])
    core = Tokenizer(models.WordLevel(dict(zip(pieces, range(vocabulary), strict=False)), UNKNOWN))
    core.pre_tokenizer, core.decoder = splitter, decoders.Fuse()
    special = {"pad_token": PAD, "eos_token": END, "unk_token": UNKNOWN, "extra_special_tokens": [START]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **special)


def rows() -> Rows:
    draw, words = random.Random(0), _words(SMALLEST_VOCABULARY - 64)  # the other ids are for the template's text
    return [
        {"question": "".join(draw.choices(words, k=question)), "answer": "".join(draw.choices(words, k=answer))}
        for question, answer in zip(QUESTIONS, ANSWERS, strict=True)
    ]
