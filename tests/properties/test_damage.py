"""A damaged model or feed ends in a result or in one of our errors: never a crash, a hang or a stray access."""

import random

import pytest

from tests.capped import run_module
from tests.properties.settings import FUZZ
from tests.support import CPU, CUDA

_ON_CUDA = [pytest.mark.cuda, pytest.mark.slow]


@pytest.mark.parametrize(
    ("provider", "seeds", "kind", "count"),
    [
        (CPU, "own", "bytes", 600),
        (CPU, "own", "structure", 500),
        (CPU, "own", "values", 500),
        pytest.param(CPU, "onnx", "values", 1000, marks=pytest.mark.slow),
        pytest.param(CUDA, "indexing", "values", 45, marks=pytest.mark.cuda),
        pytest.param(CUDA, "own", "bytes", 120, marks=_ON_CUDA),
        pytest.param(CUDA, "own", "structure", 120, marks=_ON_CUDA),
    ],
)
def test_damage_ends_in_a_result_or_in_our_error(provider, seeds, kind, count):
    first, count = (random.randrange(10**9), count * FUZZ) if FUZZ else (0, count)
    cases, ending = run_module("tests.properties.damage_worker", provider, seeds, kind, first, count)
    faults = [f"case {each['case']} ({each['seed']}): {each['trace']}" for each in cases if each["outcome"] == "fault"]
    assert not faults, "\n".join(faults[:3])
    assert len(cases) == count, ending
    assert "result" in (outcomes := {each["outcome"] for each in cases}) and len(outcomes) > 2
