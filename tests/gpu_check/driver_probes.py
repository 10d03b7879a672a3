"""What the design assumes of the driver and NVML. Each needs a process that has made no CUDA call yet."""

import ctypes
import os

import numpy as np

from benchmarks.processes import NotRun
from onnx_gpu.device import driver
from onnx_gpu.device.device import get_device
from onnx_gpu.device.stream import Stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.providers.cuda.kernel_cache import KernelSource, load_kernels
from tests.gpu_check.findings import import_needed

_HOPPER = 90
_DEPENDENT_KERNEL = KernelSource(
    "increment",
    """
    extern "C" __global__ void increment(int* counter) {
        asm volatile("griddepcontrol.launch_dependents;");
        asm volatile("griddepcontrol.wait;" ::: "memory");
        *counter += 1;
    }
    """,
)


def dependent_launch_takes_a_cupy_kernel():
    cuda = import_needed("cuda.bindings.driver")
    device = get_device()
    if device.properties.architecture < _HOPPER:
        raise NotRun("programmatic dependent launch needs compute capability 9.0")
    kernel = load_kernels([_DEPENDENT_KERNEL], device)[_DEPENDENT_KERNEL]
    function = cuda.CUfunction(getattr(kernel, "kernel", kernel).ptr)  # a RawKernel wraps the function
    counter, stream, launches = DeviceTensor.from_numpy(np.zeros(1, np.int32)), Stream(), 100

    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.hStream, config.attrs, config.numAttrs = cuda.CUstream(stream.ptr), [attribute], 1
    with device.current():
        for _ in range(launches):
            (status,) = cuda.cuLaunchKernelEx(config, function, ((counter.ptr,), (ctypes.c_void_p,)), 0)
            assert status == cuda.CUresult.CUDA_SUCCESS, f"cuLaunchKernelEx gave {status!r}"
    (count,) = counter.numpy(stream=stream)
    assert count == launches, f"{launches} dependent increments gave {count}"
    return f"{launches} dependent launches ran in order"


def cuda_is_unusable_after_fork():
    import cupy

    # Without this control, a child that fails for any other reason would confirm the assumption.
    assert _child_can_allocate(), "a child cannot use CUDA even when it is forked before any CUDA call"
    assert cupy.is_available()
    assert not _child_can_allocate(), "a child forked after is_available() can use CUDA"
    return "a child can allocate if forked before is_available(), and not after"


def nvml_ignores_cuda_visible_devices():
    import cupy

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    count = _nvml().nvmlDeviceGetCount()
    assert not cupy.is_available(), "CUDA sees a GPU although all are hidden"
    assert count > 0, "NVML sees no GPU either"
    return f"with all hidden from CUDA, NVML sees {count}"


def nvml_finds_a_gpu_by_pci_bus_id():
    nvml = _nvml()
    for ordinal in range(driver.count_devices()):
        name, found = driver.read_properties(ordinal)["name"].decode(), nvml.nvmlDeviceGetName(_handle(nvml, ordinal))
        assert name.startswith(found), f"CUDA's GPU {ordinal} is {name}, but NVML gives {found}"
    return "CUDA and NVML give each GPU the same name"


def nvml_names_the_parent_card_under_mig():
    if "MIG" not in get_device().properties.name:
        raise NotRun("GPU 0 is not a MIG instance")
    nvml = _nvml()
    assert not nvml.nvmlDeviceIsMigDeviceHandle(_handle(nvml, 0)), "the PCI bus id leads to the instance"
    return "the PCI bus id leads to the parent card"


def cuda_numbers_the_fastest_gpu_first():
    for variable in "CUDA_DEVICE_ORDER", "CUDA_VISIBLE_DEVICES":
        if variable in os.environ:
            raise NotRun(f"{variable} is set, and decides the order")
    cards = [driver.read_properties(ordinal) for ordinal in range(driver.count_devices())]
    if len({card["name"] for card in cards}) < 2:
        raise NotRun("it needs GPUs of two kinds")
    order = ", ".join(card["name"].decode() for card in cards)
    sizes = [card["multiProcessorCount"] for card in cards]
    assert sizes[0] == max(sizes), f"the first does not have the most multiprocessors: {order}"
    return order


def _child_can_allocate():
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        driver.allocate_device_memory(256)
        status = 0
    finally:
        os._exit(status)


def _nvml():
    nvml = import_needed("pynvml")
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        raise NotRun(f"NVML cannot start: {error}") from error
    return nvml


def _handle(nvml, ordinal):
    from cupy.cuda import runtime

    return nvml.nvmlDeviceGetHandleByPciBusId(runtime.deviceGetPCIBusId(ordinal))
