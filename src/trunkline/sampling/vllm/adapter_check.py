"""Finds the layers of an adapter that a server would leave out.

vLLM loads an adapter without complaint if the last part of each name is known. It then skips every layer that it has
under another path or has not wrapped, as with `--lora-target-modules`. No route tells which, so this tries them.
"""

import re
import shutil
import uuid
from collections import defaultdict
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch

from trunkline.errors import TrunklineError
from trunkline.model.policy import Policy
from trunkline.model.sharding.shards import shape_of
from trunkline.sampling.vllm import weights
from trunkline.sampling.vllm.backend import Drawn, Order, Trouble
from trunkline.sampling.vllm.client import Client, NotFound
from trunkline.sampling.vllm.transfer import PREFIX, SHARED_FOLDER
from trunkline.types import SamplingSpec

STRENGTH = 0.5  # the size of a trial adapter's output, relative to its input
LEAST_EFFECT = 1e-4  # on a log-prob. A layer that is skipped changes no arithmetic, so rounding plays no part
TOKENS = 8


def ignored_layers(client: Client, policy: Policy, root: Path) -> list[str]:
    """Returns the kinds of layer, such as `mlp.up_proj`, on which an adapter does not change the server's draws."""
    generator, kinds = torch.Generator().manual_seed(0), defaultdict[str, weights.Chunk](dict)
    for name, layer in weights.adapter_factors(policy).items():
        outputs, inputs = shape_of(layer.weight)
        kind = re.split(r"\.\d+\.", name.rpartition(".lora_")[0])[-1]
        kinds[kind][name] = torch.randn(outputs, inputs, generator=generator) / inputs**0.5
    zeros = {name: torch.zeros_like(tensor) for name, tensor in next(iter(kinds.values())).items()}
    plain = _draw(client, policy, zeros, root)
    return [kind for kind, tensors in kinds.items() if not _differ(plain, _draw(client, policy, tensors, root))]


def _draw(client: Client, policy: Policy, tensors: weights.Chunk, root: Path) -> Drawn | None:
    """Samples one row with these tensors as the adapter. Returns None if the server refuses them."""
    name, config = f"{PREFIX}trial-{uuid.uuid4().hex[:12]}", deepcopy(policy.model.active_peft_config)
    config.lora_alpha, config.use_rslora, folder = STRENGTH * config.r, False, root / f".{name}"
    size, stamp = policy.text_config.vocab_size, client.stamp()
    prompt = np.random.default_rng(0).integers(size // 8, size // 2, TOKENS).tolist()
    try:
        weights.save_adapter(tensors, config, folder)
        try:
            client.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(folder))
        except NotFound as error:
            raise Trouble(f"{error} {SHARED_FOLDER}") from None
        except TrunklineError as error:
            if isinstance(error, Trouble) and "expected target modules" not in str(error):
                raise
            return None
        [drawn] = client.complete(Order(tuple(prompt), 1, 0, SamplingSpec(TOKENS)), name, stamp).result()
        client.post("/v1/unload_lora_adapter", lora_name=name)
        return drawn
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _differ(plain: Drawn | None, adapted: Drawn | None) -> bool:
    if plain is None or adapted is None:
        return False
    return plain.tokens != adapted.tokens or not np.allclose(plain.logprobs, adapted.logprobs, 0, LEAST_EFFECT)
