"""Every case of ONNX's suites, on each provider."""

import zlib

import pytest

from tests.conformance.failure_lists import PROVIDERS, exact_path, hold_to, nearest_path, read_expected
from tests.conformance.suites import LIGHT_MODELS, case_names, run_case

# One case in this many is in the quick subset. They are chosen by name, so a new case changes no other's place.
_QUICK_SAMPLE = {"cpu": 10, "cuda": 60}


def _parameters(provider):
    listed = read_expected(nearest_path(provider))
    for name in case_names():
        marks = [pytest.mark.cuda] if provider == "cuda" else []
        if name.startswith(f"{LIGHT_MODELS}/"):
            marks += [pytest.mark.full, pytest.mark.slow]
        elif zlib.crc32(name.encode()) % _QUICK_SAMPLE[provider]:
            marks.append(pytest.mark.slow)
        yield pytest.param(name, PROVIDERS[provider], listed.get(name), id=f"{provider}-{name}", marks=marks)


@pytest.mark.parametrize(
    ("name", "provider", "expected"), [each for provider in PROVIDERS for each in _parameters(provider)]
)
def test_case(name, provider, expected):
    hold_to(expected, lambda: run_case(name, provider))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_every_expected_failure_names_a_case(provider):
    if not exact_path(provider).exists():
        pytest.skip("this release of onnx has no list of its own, and another's may name other cases")
    assert sorted(read_expected(exact_path(provider)).keys() - set(case_names())) == []
