"""Tests the renderer on every chat template that the installed TRL ships."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import tiny
from trunkline.data.render import Needs, Renderer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MARKER = re.compile(r"<\|?\w+\|>|<\|\w+>|<｜[^｜]+｜>|<\w+_of_\w+>|</s>")
WORD = re.compile(r"X[a-z]+X")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, value):
    return {"type": "function", "function": {"name": name, "arguments": {"city": value}}}


PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "where"}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "XpurposeX", "parameters": PARAMETERS}}]
ONE, TWO, THREE = say("user", "XoneX"), say("user", "XtwoX"), say("user", "XthreeX")
FIRST, SECOND, THIRD = say("assistant", "XfirstX"), say("assistant", "<b>XsecondX"), say("assistant", "XthirdX")
CALLING = say("assistant", "", tool_calls=[call("weather", "XosloX")])
RESULT = say("tool", "XrainX", name="weather")
CHATS = {
    "plain": [say("system", "XsystemX"), ONE, FIRST, TWO, SECOND, THREE, THIRD],
    "roles": [say("developer", "XruleX"), ONE, FIRST, say("system", "XlateX"), TWO, SECOND],
    "reasoning": [ONE, FIRST | {"reasoning_content": "XhmmX"}, TWO, SECOND | {"reasoning_content": "XwellX"}],
    "inline": [ONE, say("assistant", "<think>XhmmX</think>XfirstX"), TWO, say("assistant", "XwellX</think>XsecondX")],
    "tools": [ONE, CALLING, RESULT, FIRST, TWO, SECOND],
    "everything": [
        say("system", "XsystemX"),
        ONE,
        say("assistant", "XlookingX", tool_calls=[call("weather", "XosloX"), call("weather", "XromeX")]),
        RESULT,
        say("tool", "XsunX", name="weather"),
        FIRST | {"reasoning_content": "XhmmX"},
        TWO,
        say("assistant", "", reasoning_content="XwellX", tool_calls=[call("weather", "XbernX")]),
    ],
}


def real(name, messages=(), tools=None, **kwargs):
    return renderer_on(source_of(name), messages, tools, **kwargs)


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def renderer_on(source, messages=(), tools=None, **kwargs):
    """Returns a renderer with the template's markers as single tokens, adapted to `messages`."""
    tokenizer = tiny.tokenizer(bos=True, template=source, eos_token="<eos>")
    tokenizer.add_tokens(sorted({*MARKER.findall(source), "<|user|>", "<|eot|>"}), special_tokens=True)
    renderer, needs = Renderer(tokenizer, template_kwargs=kwargs), Needs()
    needs.note(list(messages), tools)
    renderer.adapt(needs)
    return renderer


def inference(renderer, messages, tools=None, **kwargs):
    return renderer.tokenizer.apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False, **kwargs
    )


def spans(sample):
    """Returns the context and the ids of each contiguous run of targets."""
    flags = [False, *(sample.weights > 0), False]
    edges = [at for at in range(len(flags) - 1) if flags[at] != flags[at + 1]]
    return [(sample.ids[:a].tolist(), sample.ids[a:b].tolist()) for a, b in zip(edges[::2], edges[1::2], strict=True)]


def trained(renderer, samples):
    return [renderer.text(ids, special=True) for sample in samples for _, ids in spans(sample)]


@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_each_turn_follows_its_inference_prompt_and_nothing_is_lost(name, kind):
    messages, tools = CHATS[kind], TOOLS if kind in ("tools", "everything") else None
    renderer = real(name, messages, tools)
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    found = [span for sample in renderer.chat(messages, tools=tools) for span in spans(sample)]

    assert len(found) == len(turns)
    for at, (context, reply) in zip(turns, found, strict=True):
        assert context == inference(renderer, messages[:at], tools) == renderer.prompt(messages[:at], tools)
        assert context.count(tiny.BOS) <= 1
        prompt, text = renderer.text(context, special=True), renderer.text(reply, special=True)
        assert sorted(WORD.findall(text)) == sorted(WORD.findall(repr(messages[at])))
        given = [message for message in messages[:at] if message["role"] != "assistant"]
        assert set(WORD.findall(repr([given, tools]))) <= set(WORD.findall(prompt))
        assert set(reply[-3:]) & set(renderer.stop_ids)
        assert text.count("</think>") <= 1
        if prompt.rstrip().endswith("<think>"):
            assert "</think>" in text and "<think>" not in text

    words = WORD.findall("".join(trained(renderer, renderer.chat(messages, tools=tools, train="all"))))
    assert sorted(words) == sorted(WORD.findall(repr([messages, tools])))


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(("llava", "idefics", "smolvlm"))])
def test_plain_chats_leave_the_template_unmodified(name, said):
    renderer = real(name, CHATS["plain"][1:])
    assert renderer.tokenizer.chat_template == (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    assert said() == ""


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen2_5", "plain"), ("qwen2_5", "tools"), ("llama3", "plain"), ("gemma3", "plain")]
)
def test_ordinary_templates_give_the_tokens_and_labels_of_trl(name, kind):
    messages, tools = CHATS[kind], TOOLS if kind == "tools" else None
    renderer = real(name, messages, tools)
    marked = (FOLDER / f"{name}_training.jinja").read_text(encoding="utf-8")
    theirs = renderer.tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=marked, return_assistant_tokens_mask=True
    )
    (ours,), (whole,) = renderer.chat(messages, tools=tools), renderer.chat(messages, tools=tools, train="all")
    assert ours.ids.tolist() == whole.ids.tolist() == theirs["input_ids"]
    assert whole.weights[1:].all()
    # TRL's marked Qwen template also trains the newline that ends the generation prompt.
    extra = [at for at, flag in enumerate(theirs["assistant_masks"]) if flag != ours.weights[at]]
    assert all(not ours.weights[at] and ours.weights[at + 1] for at in extra)
    assert renderer.text(ours.ids[extra]) in ("", "\n\n\n")


@pytest.mark.parametrize(
    ("name", "kind", "replies"),
    [
        ("qwen3", "inline", "<think>\nXwellX\n</think>\n\nXsecondX<|im_end|>\n"),
        ("qwen3_8", "inline", "XwellX\n</think>\n\nXsecondX<|im_end|>\n"),
        ("deepseek_r1_distill", "inline", "XwellX\n</think>\n\nXsecondX<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill", "plain", "\n</think>\n\nXthirdX<｜end▁of▁sentence｜>"),
        ("gptoss", "plain", "<|channel|>final<|message|>XthirdX<|return|>"),
        ("glm4moe", "plain", "\n<think></think>\nXthirdX<|user|>"),
    ],
)
def test_the_last_reply_is_in_the_models_own_format(name, kind, replies, said):
    renderer = real(name, CHATS[kind])
    assert trained(renderer, renderer.chat(CHATS[kind]))[-1] == replies
    assert said() == ""


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "phi3", "deepseek_r1_distill", "qwen2_5"])
def test_weights_follow_messages_where_history_is_rewritten(name):
    messages = [ONE, FIRST | {"loss_weight": 0}, TWO | {"loss_weight": 2}, SECOND, THREE | {"loss_weight": 3}]
    renderer = real(name, messages)
    samples = renderer.chat(messages, train="all")
    words = {
        weight: WORD.findall("".join(renderer.text(sample.ids[sample.weights == weight]) for sample in samples))
        for weight in (1, 2, 3)
    }
    assert words == {1: ["XoneX", "XsecondX"], 2: ["XtwoX"], 3: ["XthreeX"]}


def test_a_header_is_trained_once_where_history_is_rewritten():
    messages = CHATS["reasoning"]
    renderer = real("qwen3", messages)
    assert trained(renderer, renderer.chat(messages, train="all"))[1] == (
        "<|im_start|>user\nXtwoX<|im_end|>\n<|im_start|>assistant\n<think>\nXwellX\n</think>\n\n<b>XsecondX<|im_end|>\n"
    )


@pytest.mark.parametrize("kind", ["reasoning", "inline"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "nemotron_3_nano"])
def test_reasoning_with_thinking_switched_off_is_refused_unless_the_row_switches_it_on(name, kind):
    renderer = real(name, CHATS[kind], enable_thinking=False)
    with pytest.raises(ValueError, match="enable_thinking"):
        renderer.chat(CHATS[kind])
    assert "XwellX" in trained(renderer, renderer.chat(CHATS[kind], template_kwargs={"enable_thinking": True}))[1]


def test_a_late_row_that_would_change_earlier_ones_is_refused():
    renderer = real("qwen3_5_nothink", CHATS["plain"])
    before = renderer.fingerprint
    with pytest.raises(ValueError, match="already rendered"):
        renderer.chat(CHATS["reasoning"])
    assert renderer.fingerprint == before


@pytest.mark.parametrize("name", NAMES)
def test_a_prefill_is_context_and_its_continuation_is_trained(name):
    messages = [ONE, say("assistant", "XbegunX and"), say("assistant", " XendedX")]
    renderer = real(name, messages)
    ((context, reply),) = spans(*renderer.chat(messages, start=2))
    assert context == renderer.tokenizer.apply_chat_template(messages[:2], continue_final_message=True)["input_ids"]
    assert renderer.text(reply).startswith(" XendedX")


@pytest.mark.parametrize(("turn", "new"), [(FIRST, TWO), (CALLING, RESULT)], ids=["user", "tool"])
@pytest.mark.parametrize("name", NAMES)
def test_a_bridge_is_the_end_of_the_next_prompt_from_the_closing_marker_on(name, turn, new):
    renderer = real(name, [ONE, turn, new])
    following = inference(renderer, [ONE, turn, new])
    unclosed, closed = (renderer.bridge([ONE, turn], [new], closed=flag) for flag in (False, True))
    assert following[-len(unclosed) :] == unclosed
    assert unclosed[0] in renderer.tokenizer.added_tokens_decoder
    assert closed == unclosed[1:]
    assert WORD.findall(renderer.text(closed)) == [new["content"]]


def test_stop_ids_include_the_marker_that_ends_a_tool_call():
    assert real("gptoss").text(real("gptoss").stop_ids, special=True) == "<eos><|return|><|call|>"
    assert real("glm4moe").text(real("glm4moe").stop_ids, special=True) == "<eos><|user|><|observation|>"


def test_a_response_template_reads_the_models_own_format():
    from trl.chat_template_utils import add_response_schema

    message = CALLING | {"reasoning_content": "XhmmX"}
    renderer = real("qwen3_6", [ONE, message])
    add_response_schema(renderer.tokenizer)
    prompt = renderer.text(renderer.prompt([ONE]), special=True)
    assert renderer.parse_reply(*trained(renderer, renderer.chat([ONE, message])), prompt=prompt) == message
