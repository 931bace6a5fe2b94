"""Compares the sampler with transformers' `generate` and `generate_batch`, in useful tokens per second.

All three sample from the whole softmax in fp32, after the same random prompts, for the same fixed lengths. No two
prompts share a prefix. Every time includes the prefill. Ours also includes packing the weights and allocating the
cache, while `generate_batch` is timed only once its manager is running.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.common import DEVICE, clock, parser_for, print_row
from trunkline.model.probe import build_policy
from trunkline.sampling.choose import build_sampler
from trunkline.sampling.sampler import Sampler, Sequence
from trunkline.types import SamplingSpec

Prompts = list[list[int]]
Timed = tuple[float, list[int]]  # seconds, and the tokens that each row got
SAMPLERS = ("trunkline", "generate", "generate_batch")
SAMPLING = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "pad_token_id": 0}
PAGE = 16


def ours(sampler: Sampler, prompts: Prompts, lengths: list[int]) -> Timed:
    start = clock()
    rows = [Sequence(tuple(ids), np.random.default_rng(at), limit=lengths[at]) for at, ids in enumerate(prompts)]
    with sampler.open(SamplingSpec(max(lengths))) as stream, stream.running():
        for row in rows:
            stream.submit([row])
        while stream.ready:
            stream.step()
    return clock() - start, [len(row.tokens) for row in rows]


def generate(model: Any, prompts: Prompts, lengths: list[int]) -> Timed:
    """Times one unpadded batch. `generate` cannot drop a sequence, so each runs as long as the longest."""
    start, ids = clock(), torch.tensor(prompts, device=DEVICE)
    with torch.inference_mode():
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max(lengths), **SAMPLING)
    return clock() - start, [min(length, output.shape[1] - ids.shape[1]) for length in lengths]


def generate_batch(model: Any, batch_tokens: int | None, prompts: Prompts, lengths: list[int]) -> Timed:
    """Times the manager that `generate_batch` wraps, because only the manager takes a length for each request."""
    config = GenerationConfig(max_new_tokens=max(lengths), eos_token_id=-1, **SAMPLING)
    batching = ContinuousBatchingConfig(max_batch_tokens=batch_tokens)
    if DEVICE.type == "cpu":  # the default cache takes most of the machine's memory
        pages = len(prompts) * ((len(prompts[0]) + max(lengths)) // PAGE + 2)
        batching = ContinuousBatchingConfig(page_size=PAGE, num_blocks=2 * pages + 64, max_batch_tokens=batch_tokens)
    with model.continuous_batching_context_manager(config, continuous_batching_config=batching, block=True) as manager:
        start, got = clock(), dict[str, int]()
        names = [manager.add_request(ids, max_new_tokens=n) for ids, n in zip(prompts, lengths, strict=True)]
        while len(got) < len(names):
            result = manager.get_result(timeout=1)
            if result and (result.is_finished() or result.error):
                got[result.request_id] = len(result.generated_tokens)
            elif not result and not manager.is_running():
                raise SystemExit("generate_batch stopped before it had finished.")
        return clock() - start, [got[name] for name in names]


def work(vocabulary: int, rows: int, prompt: int, mean: int, ragged: bool) -> tuple[Prompts, list[int]]:
    """Returns prompts and completion lengths. Ragged lengths are spread evenly from 2 to 2 × `mean` − 2."""
    random = np.random.default_rng(0)
    prompts = random.integers(vocabulary, size=(rows, prompt))
    prompts[:, 0] = random.choice(vocabulary, rows, replace=False)
    lengths = random.permutation(np.linspace(2, 2 * mean - 2, rows).round()) if ragged else np.full(rows, mean)
    return prompts.tolist(), lengths.astype(int).tolist()


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 64], help="sequences in a call")
    parser.add_argument("--prompts", nargs="+", type=int, default=[16, 128], help="prompt lengths")
    parser.add_argument("--tokens", type=int, default=24, help="mean completion length")
    parser.add_argument("--lengths", nargs="+", choices=["even", "ragged"], default=["even", "ragged"])
    parser.add_argument("--only", nargs="+", choices=SAMPLERS, default=SAMPLERS)
    parser.add_argument(
        "--batch-tokens",
        nargs="+",
        type=int,
        default=[256 if DEVICE.type == "cpu" else None],
        help="values of max_batch_tokens to try for generate_batch; the fastest is used",
    )
    parser.add_argument("--repeats", type=int, default=1, help="calls of each sampler; the fastest is used")
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(DEVICE).eval()
    model.generation_config.eos_token_id = None
    variants: dict[str, list[Callable[[Prompts, list[int]], Timed]]] = {
        "trunkline": [partial(ours, build_sampler(build_policy(model, torch.float32), lambda ids: ""))],
        "generate": [partial(generate, model)],
        "generate_batch": [partial(generate_batch, model, tokens) for tokens in options.batch_tokens],
    }
    vocabulary = model.get_input_embeddings().num_embeddings
    for name in options.only:
        variants[name][0](*work(vocabulary, 4, 8, 2, False))  # warms up

    print_row("Rows", "Prompt", "Completions", *options.only, header=True)
    for rows, prompt, shape in product(options.rows, options.prompts, options.lengths):
        if rows == 1 and shape == "ragged":  # one row has one length
            continue
        prompts, lengths = work(vocabulary, rows, prompt, options.tokens, shape == "ragged")
        rates = []
        for name in options.only:
            results = [sample(prompts, lengths) for sample in variants[name] * options.repeats]
            if any(got != lengths for _, got in results):
                raise SystemExit(f"{name} did not keep to the lengths asked of it.")
            rates.append(f"{sum(lengths) / min(seconds for seconds, _ in results):.1f}")
        print_row(rows, prompt, f"{min(lengths)} to {max(lengths)}" if shape == "ragged" else lengths[0], *rates)


if __name__ == "__main__":
    main()
