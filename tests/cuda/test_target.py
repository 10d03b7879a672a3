"""Every choice of a kernel or a tiling follows the card that it is made for."""

import numpy as np
import pytest

from onnx_gpu.device.device import get_device
from onnx_gpu.providers.cuda.target import Target
from tests.support import BFLOAT16

FLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)


@pytest.mark.parametrize(
    ("architecture", "allow_tf32", "types"),
    [(75, True, [FLOAT16]), (80, False, [FLOAT16, BFLOAT16]), (121, True, [FLOAT16, BFLOAT16, FLOAT32])],
)
def test_which_types_use_tensor_cores(architecture, allow_tf32, types):
    target = Target.typical(architecture, allow_tf32)
    assert list(filter(target.uses_tensor_cores, [FLOAT16, BFLOAT16, FLOAT32, np.dtype(np.float64)])) == types


@pytest.mark.cuda
def test_planning_without_a_gpu_takes_the_emulated_card(emulator):
    card = get_device().properties
    assert Target.of(card, allow_tf32=True) == Target.typical(card.architecture, allow_tf32=True)
