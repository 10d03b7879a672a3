import pytest

from onnx_gpu.device.device import get_device
from tests.cuda.libraries.harness import BFLOAT16, FLOAT16, FLOAT32


@pytest.fixture(params=[FLOAT32, FLOAT16, BFLOAT16], ids=str)
def dtype(request):
    if request.param == BFLOAT16 and get_device().properties.architecture < 80:
        pytest.skip("this GPU has no bfloat16")
    return request.param
