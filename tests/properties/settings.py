"""The same examples in every run. ONNX_GPU_FUZZ=N draws N times as many, and different ones each time."""

import os

from hypothesis import HealthCheck, Phase, settings

FUZZ = int(os.environ.get("ONNX_GPU_FUZZ", "0"))


def examples(count):
    return settings(
        max_examples=count * max(FUZZ, 1),
        derandomize=not FUZZ,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking would compile hundreds of kernels
        suppress_health_check=list(HealthCheck),
    )


def seeds(count):
    """For tests that draw by themselves. A failing case's name has its seed."""
    return range(count * max(FUZZ, 1))
