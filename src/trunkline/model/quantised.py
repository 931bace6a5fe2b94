"""Which layers bitsandbytes must leave as they are."""

import logging
import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from transformers.quantizers.base import get_keys_to_not_convert

from trunkline.errors import TrunklineError

# An 8-bit layer logs this in every forward, which for a large model is hundreds of lines a token.
logging.getLogger("bitsandbytes.autograd._functions").addFilter(lambda line: "will be cast" not in line.getMessage())


def sparing_trained_layers(quantization: Any, adapter: Any, build: Callable[[], Any]) -> Any:
    """Returns `quantization` so that it skips the head and the adapter's `modules_to_save`.

    transformers skips the head only while `llm_int8_skip_modules` is unset. A tied or new head then cannot run.
    `build` makes the model from its config.
    """
    asked, whole = getattr(quantization, "llm_int8_skip_modules", None), _trained_whole(adapter)
    if not hasattr(quantization, "llm_int8_skip_modules") or (asked is None and not whole):
        return quantization
    with torch.device("meta"):
        head = get_keys_to_not_convert(build())
    quantization = deepcopy(quantization)
    quantization.llm_int8_skip_modules = sorted({*(asked or ()), *head, *(rf".*{re.escape(name)}" for name in whole)})
    return quantization


def check_unquantised(model: Any, adapter: Any) -> None:
    """Refuses a model that came with quantised weights in a layer that the adapter trains whole."""
    for path, module in model.named_modules():
        if path.endswith(_trained_whole(adapter)) and not all(w.is_floating_point() for w in module.parameters()):
            raise TrunklineError(
                f"peft_config: modules_to_save trains {path}, which is quantised. Leave it out, or quantise the model "
                "with it in llm_int8_skip_modules."
            )


def _trained_whole(adapter: Any) -> tuple[str, ...]:
    return tuple(getattr(adapter, "modules_to_save", None) or ())
