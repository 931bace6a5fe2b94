"""Tests that features which a template supports are trained exactly as stock `apply_chat_template` writes them."""

import pytest

from tests import tiny
from tests.data.test_render_templates import (
    CALLING,
    FIRST,
    ONE,
    RESULT,
    SECOND,
    TOOLS,
    TWO,
    call,
    inference,
    real,
    renderer_on,
    say,
    source_of,
    spans,
    trained,
)

THOUGHT = {"reasoning_content": "XhmmX"}
PLAN, ANSWER = CALLING | THOUGHT, FIRST | {"reasoning_content": "XwellX"}
PARALLEL = PLAN | {"tool_calls": [call("weather", "XosloX"), call("weather", "XromeX")]}
CHATS = {
    "reasoning": [say("system", "XsystemX"), ONE, ANSWER, TWO, SECOND | THOUGHT],
    "a call": [ONE, PLAN],
    "rounds": [ONE, PLAN, RESULT, PLAN, RESULT, ANSWER, TWO, PLAN, RESULT, ANSWER],
    "parallel": [ONE, PARALLEL, RESULT, RESULT, ANSWER],
}
# The tokens that end a turn with text, and one with a call.
ENDINGS = {
    **dict.fromkeys(["qwen3", "qwen3_5_think", "qwen3_6", "qwen3_8"], ("<|im_end|>", "<|im_end|>")),
    **dict.fromkeys(["nemotron_3_nano", "nemotron_3_ultra", "nemotron_3_5_lightning"], ("<|im_end|>", "<|im_end|>")),
    **dict.fromkeys(["lfm2_2_5", "lfm2_2_5_v2"], ("<|im_end|>", "<|im_end|>")),
    **dict.fromkeys(["gemma4_v5", "diffusion_gemma"], ("<turn|>", "<|tool_response>")),
    "glm4moe": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "muse_glimmer": ("<|eot|>", "<|eot|>"),
}
EARLY_GEMMA = ["gemma4", "gemma4_v3", "gemma4_v4"]  # these show reasoning only before a call
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>XosloX<|"|>}<tool_call|>'
GEMMA_PLAN = f"<|channel>thought\nXhmmX\n<channel|>{GEMMA_CALL}<|tool_response>"


def stock(renderer, messages, **options):
    return renderer.tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False, **options)


def turns_of(renderer, messages):
    found = [span for sample in renderer.chat(messages, tools=TOOLS) for span in spans(sample)]
    return zip([at for at, message in enumerate(messages) if message["role"] == "assistant"], found, strict=True)


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name in ENDINGS for kind in CHATS if (name, kind) != ("gptoss", "parallel")]
)
def test_each_turn_is_what_the_unchanged_template_writes(name, kind):
    messages = CHATS[kind]
    renderer = real(name, messages, TOOLS)
    assert renderer.tokenizer.chat_template == source_of(name)
    for at, (context, reply) in turns_of(renderer, messages):
        assert context == inference(renderer, messages[:at], TOOLS)
        text, ending = renderer.text(reply, special=True), ENDINGS[name]["tool_calls" in messages[at]]
        stops = [renderer.text([token], special=True) for token in reply if token in renderer.stop_ids]
        assert stops == [ending] and text.rstrip().endswith(ending)
        written = stock(renderer, messages[: at + 1]) + (ending if name == "glm4moe" else "")
        if name == "gptoss":  # a final answer takes the earlier reasoning out of the text before it
            assert written.endswith("<|start|>assistant" + text)
        else:
            assert written == renderer.text(context + reply, special=True)


@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.parametrize("name", EARLY_GEMMA)
def test_early_gemma_4_templates_train_the_turns_of_the_current_one(name, kind, said):
    messages = CHATS[kind]
    renderer = real(name, messages, TOOLS)
    assert (renderer.tokenizer.chat_template, said()) == (source_of(name), "")
    for at, (context, reply) in turns_of(renderer, messages):
        assert context == inference(renderer, messages[:at], TOOLS)
        prompt, text = renderer.text(context, special=True), renderer.text(reply, special=True)
        current = stock(renderer, messages[: at + 1], chat_template=source_of("gemma4_v5"))
        assert text.startswith("<|channel>thought\n") and current.endswith(text)
        if "tool_calls" in messages[at]:
            assert prompt + text == stock(renderer, messages[: at + 1])


@pytest.mark.parametrize("turn", [PLAN, CALLING | {"content": "<think>\nXhmmX\n</think>\n\n"}], ids=["field", "inline"])
@pytest.mark.parametrize("name", [*EARLY_GEMMA, "gemma4_v5"])
def test_gemma_4_trains_the_thought_channel_and_then_the_call(name, turn):
    messages = [ONE, turn, RESULT, FIRST]
    renderer = real(name, messages, TOOLS)
    [sample] = renderer.chat(messages, tools=TOOLS)
    assert trained(renderer, [sample]) == [GEMMA_PLAN, "XfirstX<turn|>\n"]
    whole = stock(renderer, [ONE, PLAN, RESULT, FIRST], chat_template=source_of(name))
    assert renderer.text(sample.ids, special=True) == whole


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5"])
def test_a_prompt_with_an_empty_thought_channel_gets_thinking_switched_on(name):
    """The larger Gemma 4 models close the channel in the generation prompt unless `enable_thinking` is set."""
    empty = "{%- if add_generation_prompt and not enable_thinking %}<|channel>thought\n<channel|>{% endif %}"
    messages = [ONE, PLAN, RESULT, ANSWER]
    renderer = renderer_on(source_of(name) + empty, messages, TOOLS)
    [sample] = renderer.chat(messages, tools=TOOLS)
    whole = stock(renderer, messages, chat_template=source_of("gemma4_v5"), enable_thinking=True)
    assert renderer.text(sample.ids, special=True) == whole


def test_reasoning_that_is_also_the_answer_is_kept():
    messages = [ONE, say("assistant", "It is 4.", reasoning_content="4")]
    renderer = real("gemma4", messages)
    assert trained(renderer, renderer.chat(messages)) == ["<|channel>thought\n4\n<channel|>It is 4.<turn|>\n"]


@pytest.mark.parametrize("name", ["gemma4_v2", "llama3_1", "qwen2_5", "lfm2_v2"])
def test_a_template_with_no_reasoning_keeps_its_calls_and_gets_the_tags_before_them(name):
    renderer = real(name, [ONE, PLAN, RESULT, ANSWER], TOOLS)
    prompt = stock(renderer, [ONE], chat_template=source_of(name), add_generation_prompt=True)
    own = stock(renderer, [ONE, CALLING], chat_template=source_of(name)).removeprefix(prompt)
    first, second = trained(renderer, renderer.chat([ONE, PLAN, RESULT, ANSWER], tools=TOOLS))
    assert first.endswith(own) and first.removesuffix(own).strip() == "<think>\nXhmmX\n</think>"
    assert second.startswith("<think>\nXwellX\n</think>\n\nXfirstX")


def test_inline_reasoning_is_not_text_beside_a_call():
    """Muse shows no text beside a call, and would otherwise lose its own format for calls."""
    inline = CALLING | {"content": "<think>XhmmX</think>"}
    renderer = real("muse_glimmer", [ONE, inline], TOOLS)
    [sample] = renderer.chat([ONE, inline], tools=TOOLS)
    assert renderer.text(sample.ids, special=True) == stock(
        renderer, [ONE, PLAN], chat_template=source_of("muse_glimmer")
    )


def test_a_template_that_takes_reasoning_as_a_block_gets_it_so():
    """Mistral's reasoning models expect reasoning in this form."""
    blocks = (
        "{% if message.content is string %}{{ message.content }}{% else %}{% for block in message.content %}"
        "{{ block.text if block.type == 'text' else '[THINK]' + block.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
    )
    renderer = renderer_on(tiny.CHATML.replace("{{ message.content }}", blocks), [ONE, ANSWER])
    assert trained(renderer, renderer.chat([ONE, ANSWER])) == ["[THINK]XwellX[/THINK]XfirstX<|end|>\n"]
