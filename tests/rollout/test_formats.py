"""Tool calls as real chat templates write them."""

import pytest

from tests.data.test_render_templates import CALLING, NAMES, ONE, RESULT, real
from trunkline import TrunklineError
from trunkline.rollout.formats import OPENERS, call_format

TYPES = {"code": "string", "digits": "string", "sizes": "array", "fast": "boolean"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs.", "parameters": PARAMETERS}}]
ARGUMENTS = {"code": "x = {1} < 2", "digits": "42", "sizes": [1, 2], "fast": True}
CALLS = [{"type": "function", "function": {"name": "run", "arguments": ARGUMENTS}}]
UNREAD = [name for name in NAMES if name.startswith(("gptoss", "gemma4", "diffusion", "muse"))]


def written(renderer):
    [sample] = renderer.chat([ONE, CALLING | {"tool_calls": CALLS}], start=1, tools=TOOLS)
    return renderer.text(sample.target_ids, special=True)


def read(renderer, text):
    message, calls = renderer.parse_reply(text), call_format(renderer)
    return calls(message, TOOLS) if calls else message


@pytest.mark.parametrize("name", [name for name in NAMES if name not in UNREAD and "training" not in name])
def test_a_call_is_read_back_as_the_template_wrote_it(name):
    renderer = real(name, [ONE, CALLING, RESULT], TOOLS)
    assert read(renderer, written(renderer))["tool_calls"] == CALLS


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "deepseekv3", "lfm2_2_5"])
def test_a_broken_call_stays_in_the_content_to_be_reported(name):
    renderer = real(name, [ONE, CALLING, RESULT], TOOLS)
    text = written(renderer)
    message = read(renderer, text[: text.index("42")])
    assert not message["tool_calls"] and any(opener in message["content"] for opener in OPENERS)


@pytest.mark.parametrize("name", ["gptoss", "gemma4"])
def test_a_format_that_cannot_be_read_is_refused(name):
    with pytest.raises(TrunklineError, match="response_template"):
        call_format(real(name, [ONE, CALLING, RESULT], TOOLS))
