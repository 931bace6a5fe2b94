"""Tests that long rows and chats get the same tokens as when processed in one piece, with bounded work."""

import random
import tracemalloc

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tests import tiny
from tests.data.test_render_templates import TOOLS, call, inference, renderer_on, say, source_of, spans
from trunkline.data import pairs, supervised
from trunkline.data.chat import dialogue, encoder
from trunkline.data.prompts import PromptEncoder
from trunkline.data.render import Renderer
from trunkline.data.rows import Row
from trunkline.data.supervised import Recipe
from trunkline.rollout.environment import Response
from trunkline.rollout.transcript import Limits, Transcript, dummy_turn
from trunkline.sampling.sampler import Request, sequences_of

PROSE = "The sun rose at 6:05,  and déjà vu\n\n\tset in. 雨が降る 😀 <|end|> "
TEXTS = {
    "prose": "".join(random.Random(0).choices(PROSE.split(" ") + [" "] * 9, k=3000)),
    "one letter": "x " + "a" * 6001,
    "digits": "".join(random.Random(0).choices("012", k=6000)),
    "runs": "".join(piece * count for count in (1, 90, 700) for piece in ("a", " ", "1", "雨", "\n", "ab ")),
}
DIGITS_IN_THREES = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)|\s+"), "isolated")


def learned(kind):
    """Returns a tokenizer of the given design, trained on the test texts so that it has long tokens."""
    options = {"vocab_size": 400, "special_tokens": ["<unk>", "<s>", "<|end|>"], "show_progress": False}
    core, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(**options, max_token_length=12)
    if kind == "bytes":
        core.normalizer = normalizers.NFC()
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        core.pre_tokenizer = pre_tokenizers.Sequence([DIGITS_IN_THREES, as_bytes])
        core.post_processor = processors.ByteLevel(trim_offsets=True)
    elif kind == "unsplit":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        core.decoder = decoders.Metaspace(prepend_scheme="first")
    elif kind == "unigram":
        core, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(**options, unk_token="<unk>")
        core.pre_tokenizer = pre_tokenizers.Metaspace()
    else:
        core, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.train_from_iterator([text[:400] for text in TEXTS.values()], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(encoder, "WINDOW", 601)
    monkeypatch.setattr(encoder, "MARGIN", 64)


@pytest.fixture
def work(monkeypatch):
    """Records the number of characters in each call that renders, tokenises or decodes."""
    sizes = {"apply_chat_template": [], "__call__": [], "decode": []}

    def count(name):
        stock = getattr(PreTrainedTokenizerFast, name)

        def counted(self, given, *args, **kwargs):
            result = stock(self, given, *args, **kwargs)
            sizes[name].append(len(result if isinstance(result, str) else given))
            return result

        monkeypatch.setattr(PreTrainedTokenizerFast, name, counted)

    for name in sizes:
        count(name)
    return sizes


def spent(work, action, *arguments):
    for sizes in work.values():
        sizes.clear()
    action(*arguments)
    return sum(map(sum, work.values()))


@pytest.mark.parametrize("kind", ["bytes", "unsplit", "unigram", "wordpiece"])
def test_windows_give_the_ids_of_the_whole_text(kind, small_windows, work):
    tokenizer = learned(kind)
    for name, text in TEXTS.items():
        whole = tokenizer(text, add_special_tokens=False)["input_ids"]
        work["__call__"].clear()
        assert encoder.encode(tokenizer, text).tolist() == whole
        if name == "prose" or kind in ("bytes", "unsplit"):
            assert max(work["__call__"]) < len(text) / 2


def listed(encoded):
    def plain(sample):
        return sample.ids.tolist(), sample.weights.tolist()

    items = [[plain(one) for one in item] if isinstance(item, list) else item.ids for item in encoded.items]
    return items, encoded.length, encoded.outcome


def long_rows(text):
    """Builds each kind of row, with `text` in each possible place, and the function that encodes it."""
    ask, long_ask, answer, long_answer = (say(role, one) for role in ("user", "assistant") for one in ("su", text))

    def prompt(strategy):
        return lambda row, renderer, _: PromptEncoder(renderer, 1, None, max_length=64, strategy=strategy)(row)

    return [
        (supervised.encode, {"text": text}),
        (supervised.encode, {"prompt": text + "s", "completion": "un"}),
        (supervised.encode, {"prompt": "s", "completion": "un" + text}),
        (supervised.encode, {"messages": [long_ask, answer, ask, long_answer]}),
        (pairs.encode_replies, {"prompt": text, "chosen": "a", "rejected": "b"}),
        (pairs.encode_replies, {"prompt": [ask], "chosen": [long_answer], "rejected": [answer]}),
        (pairs.encode_scored, {"prompt": text, "chosen": "a", "rejected": "b"}),
        (prompt("left"), {"prompt": text}),
        (prompt("right"), {"prompt": text}),
        (prompt("left"), {"prompt": [long_ask]}),
    ]


@pytest.mark.parametrize("keep_end", [False, True])
def test_a_long_row_is_never_tokenised_at_once_and_keeps_the_same_ids(keep_end, work, request):
    renderer, recipe = Renderer(tiny.tokenizer(bos=True)), Recipe(64, keep_end=keep_end)

    def encode_all():
        return [listed(encode(Row(row, ""), renderer, recipe)) for encode, row in long_rows("The sun rose. " * 400)]

    whole = encode_all()
    assert max(work["__call__"]) >= 5600
    request.getfixturevalue("small_windows")
    work["__call__"].clear()
    assert encode_all() == whole
    assert max(work["__call__"] + work["decode"]) < 1000


def test_a_cut_row_takes_a_few_bytes_a_token_and_keeps_none(monkeypatch):
    monkeypatch.setattr(encoder, "WINDOW", 8192)
    renderer, row = Renderer(tiny.tokenizer()), Row({"text": "sun " * 100_000}, "")
    renderer.document("a")
    tracemalloc.start()
    try:
        encoded = supervised.encode(row, renderer, Recipe(1024))
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 30 * encoded.length and kept < encoded.length


def chat_of(turns, calls=0.0, reasoning=0.0, weights=(1,)):
    """Returns a chat in which the given fractions of the turns call a tool and have reasoning."""
    draw, messages = random.Random(0), [say("system", "Be brief."), say("user", "Begin.")]
    for number in range(turns):
        more = {"loss_weight": draw.choice(weights)}
        more |= {"reasoning_content": f"Think {number:03}."} if draw.random() < reasoning else {}
        if draw.random() < calls:
            calling = say("assistant", "", tool_calls=[call("weather", f"{number:03}")], **more)
            messages += [calling, say("tool", f"Rain {number:03}.", name="weather")]
        else:
            messages += [say("assistant", f"Answer {number:03}.", **more), say("user", f"Question {number:03}?")]
    return [*messages, say("assistant", "The end.")]


def chatml(old, new):
    assert old in tiny.CHATML
    return tiny.CHATML.replace(old, new)


SWITCH = "{% set said = messages | map(attribute='content') | join %}"
# These templates write a turn in a way that depends on messages long before it.
FAR_SIGHTED = {
    "numbered": chatml("{{ message.role }}", "{{ message.role }} {{ loop.index }}"),
    "numbered prompt": chatml("assistant\n{% endif", "assistant {{ messages | length }}\n{% endif"),
    "switched": SWITCH
    + chatml("assistant\n{% endif", "assistant\n{{ '!' if '002?' in said and '015?' not in said else '.' }}{% endif"),
}
TEMPLATES = {"chatml": tiny.CHATML} | {
    name: source_of(name) for name in ("qwen3", "gemma4", "gptoss", "glm4moe", "nemotron_3_nano", "deepseekv3")
}
SHAPES = {
    "plain": {},
    "agent": {"calls": 1, "reasoning": 1},
    "mixed": {"calls": 0.6, "reasoning": 0.6, "weights": (1, 1, 0.5, 0)},
    "last turn only": {"calls": 0.3, "weights": (0,)},
}


def fitted(source, messages):
    tools = TOOLS if any(message["role"] == "tool" for message in messages) else None
    return renderer_on(source, messages, tools), tools


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, "mixed") for name in TEMPLATES),
        *((name, "plain") for name in FAR_SIGHTED),
        *((name, "last turn only") for name in ("qwen3", "numbered")),
        ("qwen3", "agent"),
    ],
)
def test_excerpts_give_the_samples_of_the_whole_chat(name, shape, monkeypatch):
    messages = chat_of(20, **SHAPES[shape])
    renderer, tools = fitted((TEMPLATES | FAR_SIGHTED)[name], messages)
    row = Row({"messages": messages, "tools": tools}, "")
    turns = [
        at for at, message in enumerate(messages) if message["role"] == "assistant" and message.get("loss_weight", 1)
    ]
    contexts = [context for sample in renderer.chat(messages, tools=tools) for context, _ in spans(sample)]
    assert contexts == [inference(renderer, messages[:at], tools) for at in turns]

    in_excerpts = listed(supervised.encode(row, renderer, Recipe()))
    monkeypatch.setattr(dialogue, "SHORT_CHAT", len(messages))
    monkeypatch.setattr("trunkline.data.chat.excerpt._AT_ONCE", len(messages))
    assert in_excerpts == listed(supervised.encode(row, renderer, Recipe()))


@pytest.mark.parametrize("keep_end", [False, True])
def test_the_samples_of_a_rewritten_chat_are_cut_as_if_written_out(keep_end):
    messages = chat_of(20, reasoning=1)
    renderer, _ = fitted(TEMPLATES["qwen3"], messages)
    span = slice(-200, None) if keep_end else slice(200)
    whole = renderer.chat(messages, train="all")
    cut = [(sample.ids[span].tolist(), [0, *sample.weights[span][1:]]) for sample in whole]
    [found], length, _ = listed(
        supervised.encode(Row({"messages": messages}, ""), renderer, Recipe(200, keep_end=keep_end))
    )
    assert found == [(ids, weights) for ids, weights in cut if any(weights)]
    assert length == len(whole[-1].ids)


@pytest.mark.parametrize(
    ("name", "shape"), [("chatml", "plain"), ("gemma4", "mixed"), *(("qwen3", one) for one in SHAPES)]
)
def test_five_times_the_turns_cost_about_five_times(name, shape, work):
    costs = []
    for turns in (16, 80):
        messages = chat_of(turns, **SHAPES[shape])
        renderer, tools = fitted(TEMPLATES[name], messages)
        renderer.chat(messages[:3], tools=tools)
        row = Row({"messages": messages, "tools": tools}, "")
        costs.append(spent(work, supervised.encode, row, renderer, Recipe(256)))
    assert costs[1] < 7 * costs[0]


def test_a_long_pair_costs_in_proportion_to_its_turns(work):
    costs = []
    for turns in (16, 80):
        messages = chat_of(turns, reasoning=1)
        renderer, _ = fitted(TEMPLATES["qwen3"], messages)
        renderer.chat(messages[:3])
        row = Row({"prompt": messages[:2], "chosen": messages[2:], "rejected": messages[4:]}, "")
        costs.append(spent(work, pairs.encode_replies, row, renderer, Recipe(256)))
    assert costs[1] < 7 * costs[0]


def answers_of(turns, calls):
    return [[message] for message in chat_of(turns, calls)[2:] if message["role"] != "assistant"]


def played(renderer, tools, answers):
    """Returns the ids between the turns of an episode in which `answers` follow the model's replies."""
    prompt, bridges = chat_of(0)[:2], []
    [row] = sequences_of(Request(tuple(renderer.prompt(prompt, tools)), 1, (0,)))
    transcript = Transcript(row, prompt, renderer, Limits(10**6, False, None, None), tools, None)
    for answer in answers:
        row.tokens, row.weights, row.finish_reason = [*row.tokens, 50, tiny.EOS], [*row.weights, 1.0, 1.0], "stop"
        length = len(row.tokens)
        assert transcript.take(Response(transcript.turn(None).message, answer))
        bridges.append(row.tokens[length:])
    return bridges


@pytest.mark.parametrize(
    ("name", "calls"), [("gemma4", 0.6), ("deepseekv3", 0.6), *((name, 0) for name in FAR_SIGHTED)]
)
def test_a_long_episode_has_the_bridges_of_the_whole_chat(name, calls):
    renderer, tools = fitted((TEMPLATES | FAR_SIGHTED)[name], chat_of(24, calls))
    answers, history, expected = answers_of(24, calls), chat_of(0)[:2], []
    for answer in answers:
        history.append(dummy_turn(answer))
        expected.append(renderer.bridge(history, answer, closed=tiny.EOS in renderer.stop_ids, tools=tools))
        history += answer
    assert played(renderer, tools, answers) == expected


@pytest.mark.parametrize(("name", "calls"), [("chatml", 0), ("qwen3", 1)])
def test_an_episode_costs_in_proportion_to_its_turns(name, calls, work):
    renderer, tools = fitted(TEMPLATES[name], chat_of(3, calls))
    played(renderer, tools, answers_of(2, calls))
    short, long = (spent(work, played, renderer, tools, answers_of(turns, calls)) for turns in (16, 80))
    assert long < 7 * short
