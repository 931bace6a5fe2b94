import pytest
import torch
import transformers as hf

from trunkline import TrunklineError
from trunkline.rollout.draw import draw
from trunkline.rollout.sampler import Request, rows_of
from trunkline.sample import SamplingSpec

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
    rows, spec = rows_of(Request(PROMPT, DRAWS, (0,))), SamplingSpec(5, **options)
    draw(logits, [rows], spec, str)
    drawn = torch.tensor([row.tokens[0] for row in rows])
    expected = hf.LogitsProcessorList(processors)(torch.tensor([PROMPT]), logits.clone()).softmax(-1)[0]
    observed = torch.bincount(drawn, minlength=600) / DRAWS
    assert not observed[expected == 0].any()
    assert ((observed - expected).abs() <= 4 * (expected / DRAWS).sqrt() + 2 / DRAWS).all()
    unfiltered = (logits[0] / spec.temperature).log_softmax(-1)
    assert torch.allclose(torch.tensor([row.logprobs[0] for row in rows]), unfiltered[drawn])


def test_nan_logits_are_an_error():
    with pytest.raises(TrunklineError, match="NaN logits"):
        draw(torch.full((1, 9), torch.nan), [rows_of(Request((1,), 1, (0,)))], SamplingSpec(5), str)
