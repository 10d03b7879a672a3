"""Small kernels written by hand, launched the way the CUDA provider launches its own."""

from typing import Any, NamedTuple

import numpy as np

from onnx_gpu.device import driver
from onnx_gpu.device.device import get_device
from onnx_gpu.device.stream import Stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.providers.cuda import launch
from onnx_gpu.providers.cuda.kernel_cache import KernelSource, load_kernels
from onnx_gpu.providers.cuda.launch import Launch, Region

PRELUDE = r"""
typedef unsigned short u16; typedef unsigned u32; typedef long long i64; typedef unsigned long long u64;
#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
struct half {
  u16 bits;
  half() = default;
  DEVICE half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  DEVICE half(double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x)); }
  DEVICE operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
};
"""

ADD_ONE = """KERNEL probe(float *y, const float *x, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) y[i] = x[i] + 1;
}"""


class Written(NamedTuple):
    """Marks a tensor argument as an output."""

    tensor: DeviceTensor
    also_read: bool = False


def load(text: str, device_id: int = 0) -> Any:
    """Load the kernel `probe`."""
    source = KernelSource("probe", PRELUDE + text)
    return load_kernels([source], get_device(device_id))[source]


def region(argument: DeviceTensor | Written) -> Region:
    if isinstance(argument, Written):
        return Region(argument.tensor.ptr, argument.tensor.nbytes, argument.also_read, True)
    return Region(argument.ptr, argument.nbytes, True, False)


def record(text: str, *arguments: Any, blocks: int = 1, threads: int = 128) -> Launch:
    """A launch whose regions are its tensor arguments. Like a real record, it keeps none of them alive."""
    kernel = load(text)
    regions = {n: region(value) for n, value in enumerate(arguments) if isinstance(value, DeviceTensor | Written)}
    scalars = tuple(np.uint64(regions[n].address) if n in regions else value for n, value in enumerate(arguments))
    return Launch(
        "probe", tuple(regions.values()), lambda stream: driver.launch_kernel(kernel, blocks, threads, scalars, stream)
    )


def add_one(y: DeviceTensor, x: DeviceTensor, count: int | None = None) -> Launch:
    return record(ADD_ONE, Written(y), x, np.int32(x.shape[0] if count is None else count))


def run(*launches: Launch) -> None:
    stream = Stream()
    launch.issue_all(launches, stream)
    stream.synchronize()


def floats(count: int, value: float = 0) -> DeviceTensor:
    return DeviceTensor.from_numpy(np.full(count, value, np.float32))
