"""Both libraries on an emulated T4. That takes a process of its own, since cuDNN remembers the cards it has seen."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import tests.emulator

tests.emulator.install(architecture=75)

from tests.cuda.libraries.harness import FLOAT16, FLOAT32, check, conv_case, conv_problem, gemm_case, gemm_problem

for dtype in FLOAT32, FLOAT16:
    check(gemm_case(gemm_problem(dtype, bias=True, activation="relu", allow_tf32=True)))
    check(conv_case(conv_problem(dtype, residual=True, bias=True, relu=True, allow_tf32=True)))
    check(conv_case(conv_problem(dtype, channels=(8, 8), groups=8, bias=True)))
    check(conv_case(conv_problem(dtype, strides=(2, 2), transposed=True)))
"""


@pytest.mark.slow
def test_a_t4_multiplies_and_convolves():
    root = Path(__file__).parents[3]
    finished = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
