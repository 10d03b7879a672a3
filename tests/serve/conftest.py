import os

import pytest


@pytest.fixture
def anyio_backend():
    """For anyio's pytest plugin, which comes with starlette and runs the async tests."""
    return "asyncio"


@pytest.fixture(autouse=True)
def no_settings_from_the_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("ONNX_GPU_") and name != "ONNX_GPU_CACHE_DIR":
            monkeypatch.delenv(name)
