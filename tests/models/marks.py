"""Runs a test for each of some models, and marks the cases that CI runs."""

import pytest

from tests.models.catalog import CI_MODELS


def for_models(names):
    cases = [pytest.param(name, marks=[pytest.mark.ci_model] if name in CI_MODELS else []) for name in names]
    return pytest.mark.parametrize("name", cases)
