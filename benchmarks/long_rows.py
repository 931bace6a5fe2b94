"""Measures the CPU time and peak memory of encoding one huge row, or one chat of many turns, cut to 1,024 tokens.

Each case has its own process, whose peak includes torch and transformers. The chat templates come from TRL.
"""

import random
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

from transformers import AutoTokenizer

from benchmarks.common import apart, parser_for, peak_gb, print_row
from trunkline.data import pairs, supervised
from trunkline.data.prompts import PromptEncoder
from trunkline.data.render import Renderer
from trunkline.data.rows import Row
from trunkline.rollout.environment import Response
from trunkline.rollout.transcript import Limits, Transcript
from trunkline.sampling.sampler import Request, sequences_of

RECIPE = supervised.Recipe(1024, keep_end=True)
SENTENCES = ["The sun rose at 6:05. ", "Rain fell on the fields, ", "and nobody knew why.\n", "It was déjà vu. "]
ROWS = ["text", "prompt and completion", "chat", "pair", "prompt"]
CHATS = [("chat", "qwen2_5"), ("chat", "qwen3"), ("chat", "gemma4"), ("pair", "qwen3"), ("episode", "qwen3")]


def say(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def huge_row(kind: str, megabytes: int, renderer: Renderer) -> Callable[[], Any]:
    text = "".join(random.Random(0).choices(SENTENCES, k=megabytes * 10**6 // 21))
    question, yes, no = [say("user", text)], [say("assistant", "Yes.")], [say("assistant", "No.")]
    if kind == "prompt":
        encoder = PromptEncoder(renderer, 1, None, max_length=RECIPE.max_length, strategy="left")
        return partial(encoder, Row({"prompt": question}, ""))
    if kind == "pair":
        row = Row({"prompt": question, "chosen": yes, "rejected": no}, "")
        return partial(pairs.encode_replies, row, renderer, RECIPE)
    rows: dict[str, dict[str, Any]] = {
        "text": {"text": text},
        "prompt and completion": {"prompt": text, "completion": "Yes."},
        "chat": {"messages": question + yes},
    }
    return partial(supervised.encode, Row(rows[kind], ""), renderer, RECIPE)


def long_chat(kind: str, turns: int, renderer: Renderer) -> Callable[[], Any]:
    chat = [say(role, f"{turn}. {''.join(SENTENCES)}") for turn in range(turns) for role in ("user", "assistant")]
    if kind == "episode":
        return partial(play, chat, renderer)
    if kind == "pair":
        row = Row({"prompt": chat[:1], "chosen": chat[1:], "rejected": chat[3:]}, "")
        return partial(pairs.encode_replies, row, renderer, RECIPE)
    return partial(supervised.encode, Row({"messages": chat}, ""), renderer, RECIPE)


def play(chat: list[dict[str, str]], renderer: Renderer) -> None:
    """Does all of an episode's work except the sampling."""
    [row] = sequences_of(Request(tuple(renderer.prompt(chat[:1])), 1, (0,)))
    transcript = Transcript(row, chat[:1], renderer, Limits(10**9, False, None, None), None, None)
    reply = renderer.document(chat[1]["content"]).ids.tolist()
    for answer in chat[2::2]:
        row.tokens += reply
        row.weights += [1.0] * len(reply)
        row.finish_reason = "stop"
        transcript.take(Response(transcript.turn(None).message, [answer]))


def measure(model: str, template: str, make: Callable[[Renderer], Callable[[], Any]]) -> tuple[str, str]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text(encoding="utf-8")
    renderer = Renderer(tokenizer)
    long_chat("chat", 2, renderer)()  # probes the template
    work, start = make(renderer), time.process_time()
    work()
    return f"{time.process_time() - start:.2f} s", f"{peak_gb():.2f} GB"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[8])
    parser.add_argument("--turns", type=int, nargs="*", default=[30, 300])
    options = parser.parse_args()
    print_row("Row", "Size", "CPU time", "Peak memory", header=True)
    for kind in ROWS:
        for size in options.megabytes:
            print_row(kind, f"{size} MB", *apart(measure, options.model, "qwen2_5", partial(huge_row, kind, size)))
    for kind, template in CHATS:
        for turns in options.turns:
            costs = apart(measure, options.model, template, partial(long_chat, kind, turns))
            print_row(f"{kind}, {template}", f"{turns} turns", *costs)


if __name__ == "__main__":
    main()
