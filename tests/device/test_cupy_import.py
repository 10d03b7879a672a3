"""CuPy makes a folder in the user's home as it is imported."""

import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

COMPILE = "from onnx_gpu.device import nvrtc; assert nvrtc.compile_cubin('__global__ void f() {}', ['-arch=sm_90'])"


@pytest.mark.parametrize("first", ["", "import tempfile; tempfile.tempdir = '/dev/null'; "], ids=["tmp", "no tmp"])
def test_a_user_without_a_home_can_compile(tmp_path, first):
    variables = {name: value for name, value in os.environ.items() if name != "CUPY_CACHE_DIR"}
    variables |= {"HOME": "/dev/null/home", "TMPDIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", first + COMPILE], env=variables, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert list(tmp_path.iterdir()) == []
