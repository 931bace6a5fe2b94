"""What a server was started with, and whether that is the model being trained."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from trunkline.errors import TrunklineError, first_line
from trunkline.sampling.vllm.backend import Facts
from trunkline.sampling.vllm.client import Client

# In the printed module tree, which is all that a stock server tells of its model's shape.
_EMBEDDING = re.compile(r"embedding_dim=(\d+), org_vocab_size=(\d+)")
_LAST_BLOCK = re.compile(r"\((?:\d+-)?(\d+)\): (?:\d+ x )?\w*(?:Layer|Block)\b")


@dataclass(frozen=True)
class Server:
    client: Client
    facts: Facts
    model: str  # the name that requests give
    lora_rank: int  # the largest that it loads at run time, or 0
    transport: str | None  # of its native weight transfer


def describe(client: Client, config: Any) -> Server:
    """Refuses a server that cannot sample for a model with this transformers `config`."""
    info, models = client.get("/server_info?config_format=json"), client.get("/v1/models")
    inspection = client.post("/collective_rpc", method="get_model_inspection")
    try:
        settings, card, tree = info["vllm_config"], models["data"][0], inspection["results"][0]
        model, mode = settings["model_config"], settings["model_config"]["logprobs_mode"]
        dtype = getattr(torch, model["dtype"].removeprefix("torch."))
        lora = settings["lora_config"] if info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") else None
        facts = Facts(client.name, dtype, card["max_model_len"], mode == "processed_logprobs")
        transport = (settings["weight_transfer_config"] or {}).get("backend")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise TrunklineError(f"What {client.name} says of itself cannot be read ({first_line(error)}).") from error
    if not mode.endswith("logprobs"):
        raise TrunklineError(f"Start {client.name} with --logprobs-mode processed_logprobs. It has {mode}.")
    if difference := _difference(tree, config.get_text_config()):
        raise TrunklineError(f"The model being trained is not {card['root']}, which {client.name} holds: {difference}.")
    return Server(client, facts, card["id"], lora["max_lora_rank"] if lora else 0, transport)


def _difference(tree: str, config: Any) -> str | None:
    """Weights of another shape could break the server, so this is found before any are sent."""
    embeddings = [(int(size), int(width)) for width, size in _EMBEDDING.findall(tree)]
    size, width = config.vocab_size, getattr(config, "word_embed_proj_dim", config.hidden_size)
    if embeddings and (size, width) not in embeddings:
        return "its embedding is {} x {}, and not {} x {}".format(*embeddings[0], size, width)
    depths = [int(last) + 1 for last in _LAST_BLOCK.findall(tree)]
    if depths and config.num_hidden_layers not in depths:
        return f"it has {max(depths)} layers, and not {config.num_hidden_layers}"
    return None
