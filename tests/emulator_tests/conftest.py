from collections.abc import Callable

import numpy as np
import pytest

from onnx_gpu.device import nvrtc
from onnx_gpu.device.device import get_device
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.providers.cuda.kernel_cache import compile_options
from onnx_gpu.providers.cuda.launch import Region
from tests.emulator import installed
from tests.emulator_tests.harness import PRELUDE, Written, record, run

SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def leave_no_work_queued():
    """These tests launch behind the arena's back, so a later test that frees its memory would meet their kernels."""
    yield
    if installed():
        get_device().synchronize()


@pytest.fixture(
    params=[
        "device",
        pytest.param("sm_75", marks=SLOW),
        pytest.param("sm_120", marks=SLOW),
        pytest.param("gcc", marks=SLOW),
        pytest.param("unoptimised", marks=SLOW),
    ]
)
def compute(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch, gpu: object) -> Callable[..., None]:
    """`compute(text, output, *inputs)` fills an array by a kernel.

    "device" runs on a real GPU where there is one, which checks these expectations against hardware. The others try
    the translator on other cards' PTX, on its optimising compiler, and on the PTX with which it judges false alarms.
    """
    if request.param == "device":
        return _compute_on_the_device
    request.getfixturevalue("emulator")
    from tests.emulator import execution
    from tests.emulator.compilations import Compilation

    if request.param == "gcc":
        monkeypatch.setattr(execution, "_SECONDS_WORTH_OPTIMISING", -1)
    options = compile_options(int(request.param.removeprefix("sm_")) if request.param.startswith("sm_") else 90)

    def compute_on_the_host(text: str, output: np.ndarray, *inputs: np.ndarray, blocks: int = 1, threads: int = 128):
        compilation = Compilation(PRELUDE + text, options, nvrtc.compile_ptx(PRELUDE + text, options))
        if request.param == "unoptimised":
            compilation = Compilation(compilation.source, options, compilation.unoptimised_ptx())
        regions = [Region(array.ctypes.data, array.nbytes, True, array is output) for array in (output, *inputs)]
        arguments = tuple(np.uint64(region.address).tobytes() for region in regions)
        call = execution.KernelCall((blocks, 1, 1), (threads, 1, 1), 0, arguments)
        execution.HostKernel("probe", compilation).run(call, regions)

    return compute_on_the_host


def _compute_on_the_device(text: str, output: np.ndarray, *inputs: np.ndarray, **geometry: int) -> None:
    result, *tensors = map(DeviceTensor.from_numpy, (output, *inputs))
    run(record(text, Written(result, also_read=True), *tensors, **geometry))
    output[...] = result.numpy()
