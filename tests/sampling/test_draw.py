import pytest
import torch
import transformers as hf

from trunkline import TrunklineError
from trunkline.sampling.draw import draw, filtered
from trunkline.sampling.sampler import Request, sequences_of
from trunkline.types import SamplingSpec

PROMPT = (0, 3, 300)
DRAWS = 20_000


@pytest.mark.parametrize(
    ("options", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [hf.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 4}, [hf.TopKLogitsWarper(4)]),
        ({"top_p": 0.6}, [hf.TopPLogitsWarper(0.6)]),
        ({"top_p": 0.97}, [hf.TopPLogitsWarper(0.97)]),
        ({"min_p": 0.3}, [hf.MinPLogitsWarper(0.3)]),
        ({"suppress_ids": (3, 599)}, [hf.SuppressTokensLogitsProcessor([3, 599])]),
        ({"min_new_tokens": 1, "stop_ids": (3,)}, [hf.SuppressTokensLogitsProcessor([3])]),
        (
            {"repetition_penalty": 1.3, "temperature": 1.5, "top_k": 6, "top_p": 0.7},
            [
                hf.RepetitionPenaltyLogitsProcessor(1.3),
                hf.TemperatureLogitsWarper(1.5),
                hf.TopKLogitsWarper(6),
                hf.TopPLogitsWarper(0.7),
            ],
        ),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(options, processors):
    logits = torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    logits[0, [0, 3, 255, 256, 300, 599]] = torch.tensor([7.0, 7.5, 6.5, 6.0, 7.2, 5.5])
    rows, spec = sequences_of(Request(PROMPT, DRAWS, (0,))), SamplingSpec(5, **options)
    draw(logits, [rows], spec, str)
    drawn = torch.tensor([row.tokens[0] for row in rows])
    expected = hf.LogitsProcessorList(processors)(torch.tensor([PROMPT]), logits.clone()).softmax(-1)[0]
    observed = torch.bincount(drawn, minlength=600) / DRAWS
    assert not observed[expected == 0].any()
    assert ((observed - expected).abs() <= 4 * (expected / DRAWS).sqrt() + 2 / DRAWS).all()
    unfiltered = (logits[0] / spec.temperature).log_softmax(-1)
    assert torch.allclose(torch.tensor([row.logprobs[0] for row in rows]), unfiltered[drawn])


def spread_logits(vocabulary, dtype):
    """Rows whose nucleus goes from one token to most of the vocabulary. In half precision many of them tie."""
    spread = torch.tensor([0.0, 0.01, 1.0, 2.0, 4.0, 8.0, 40.0])[:, None]
    logits = (torch.randn(7, vocabulary, generator=torch.Generator().manual_seed(0)) * spread).to(dtype).float()
    logits[:, 5] = -torch.inf
    return logits


def check_top_p(logits, spec, blind):
    warpers = [hf.TopKLogitsWarper(spec.top_k)] if spec.top_k else []
    warpers += [hf.TopPLogitsWarper(spec.top_p), hf.MinPLogitsWarper(spec.min_p)]
    probs = logits.softmax(-1)
    kept = filtered(probs, spec, sync_free=blind)
    expected = hf.LogitsProcessorList(warpers)(None, probs.cpu().double().log()).isfinite()
    # Which of several equal tokens stay is up to transformers' sort, which is not stable.
    assert torch.equal(kept.cpu().sort().values, (probs.cpu() * expected).sort().values)
    assert ((kept == probs) | (kept == 0)).all()


@pytest.mark.parametrize("blind", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("vocabulary", "options"),
    [
        (300, {"top_p": 0.9}),
        (300, {"top_p": 1e-9}),
        (3000, {"top_p": 0.7, "top_k": 40}),
        (3000, {"top_p": 0.95, "min_p": 0.02}),
        (40_000, {"top_p": 0.8}),
    ],
    ids=str,
)
def test_top_p_keeps_what_transformers_keeps(vocabulary, options, dtype, blind):
    logits, spec = spread_logits(vocabulary, dtype), SamplingSpec(5, **options)
    for rows in (logits, logits[-3:], logits[-1:]):  # the host looks among the largest only if that serves every row
        check_top_p(rows, spec, blind)


@pytest.mark.parametrize("blind", [False, True])
def test_top_p_never_orders_the_whole_vocabulary(blind):
    with torch.profiler.profile(record_shapes=True) as profile:
        filtered(spread_logits(40_000, torch.float32).softmax(-1), SamplingSpec(5, top_p=0.9), sync_free=blind)
    ordering = [event for event in profile.events() if event.name in ("aten::sort", "aten::topk")]
    assert [event.concrete_inputs[1] for event in ordering] == ([] if blind else [64, 1024])


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_nan_logits_are_an_error(top_p):
    rows, spec = sequences_of(Request((1,), 1, (0,))), SamplingSpec(5, top_p=top_p)
    with pytest.raises(TrunklineError, match="NaN logits"):
        draw(torch.full((1, 2000), torch.nan), [rows], spec, str)
