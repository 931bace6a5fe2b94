"""Measures the sampler-trainer gap of a random mixture of experts in bfloat16, with and without router replay.

The same completions are scored twice: with the routes that the sampler recorded, and with none.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen3MoeConfig

from benchmarks.common import print_row
from trunkline import Engine

VOCABULARY = 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--layers", type=int, default=24, help="each has 64 experts, of which a token takes 8")
    parser.add_argument("--length", type=int, default=64, help="of each prompt and each completion")
    parser.add_argument("--seed", type=int, default=0, help="of the weights, the prompts and the sampling")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        num_hidden_layers=args.layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=64,
        norm_topk_prob=True,
        initializer_range=256**-0.5,  # so that logits have a spread of about 1 at this width
    )
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, "w0"))
    engine = Engine(
        AutoModelForCausalLM.from_config(config),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0"),
        keep_reference=False,
        bf16=True,
        router_replay=True,
        seed=args.seed,
    )
    prompts = np.random.default_rng(args.seed).integers(1, VOCABULARY, (4, args.length)).tolist()
    groups = engine.sample(prompts, n=4, max_new_tokens=args.length, min_new_tokens=args.length)
    samples = [sample for group in groups for sample in group]
    sampled = np.concatenate([np.asarray(sample.sampler_logprobs) for sample in samples])
    print_row("router_replay", "mean gap", "99th percentile", "largest", header=True)
    for name, scored in (("off", [replace(sample, routes=None) for sample in samples]), ("on", samples)):
        gap = np.abs(np.concatenate(engine.logprobs(scored)) - sampled)
        print_row(name, *(f"{value:.4f}" for value in (gap.mean(), np.quantile(gap, 0.99), gap.max())))


if __name__ == "__main__":
    main()
