"""What a checkpoint takes for granted about its model: the frozen weights, and the adapter's settings."""

from typing import Any

import torch
import xxhash

from trunkline.model.loading import is_peft
from trunkline.model.shards import whole, whole_weights

_SAMPLED = 256  # values read from each frozen tensor
_ADAPTER_SETTINGS = ("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def identity(model: Any) -> dict[str, str]:
    digest = xxhash.xxh3_64()
    for weight in model.parameters():
        if not weight.requires_grad and weight.is_floating_point():
            values = whole(weight).flatten()
            values = values[:: max(1, len(values) // _SAMPLED)]
            digest.update(values.sign().to(torch.int8).cpu().numpy().tobytes())  # signs survive a change of precision
    config = model.active_peft_config if is_peft(model) else None
    settings = {name: getattr(config, name, None) for name in _ADAPTER_SETTINGS}
    plain = {name: f"{value:g}" if isinstance(value, int | float) else str(value) for name, value in settings.items()}
    return {"frozen weights": digest.hexdigest(), **plain}


def weights_checksum(model: Any) -> str:
    digest = xxhash.xxh3_128()
    for name, weight in whole_weights(model):
        digest.update(name.encode())
        digest.update(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest() + repr(identity(model))
