"""Every causal-LM family in the installed transformers matches the stock model, on the path that the manual gives."""

import pytest

from tests.families import build, sweep, table

pytestmark = pytest.mark.slow
REWRITE = "If that is intended, rewrite docs/families.md with: python -m tests.families"


@pytest.mark.parametrize("model_type", build.MODEL_TYPES)
def test_a_family_matches_the_stock_model_on_its_documented_path(model_type):
    found, documented = sweep.run(model_type), table.read().get(model_type)
    assert documented, f"The manual does not list {model_type}. {REWRITE}"
    assert (found.training, found.sampling) == (documented.training, documented.sampling), f"{found}. {REWRITE}"


def test_the_manual_lists_no_other_family():
    assert set(table.read()) <= set(build.MODEL_TYPES), REWRITE
