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

# C[32, 32] = A[32, depth] B[depth, 32], by four warps and two stages.
TENSOR_CORE_MATMUL = r"""
DEVICE u32 offset(const void *p) { return __cvta_generic_to_shared(p); }
DEVICE void copy16(void *to, const void *from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(offset(to)), "l"(from) : "memory");
}
#define LOAD(form, r, p) asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0,%1,%2,%3}, [%4];" \
  : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(offset(p)) : "memory")
DEVICE void mma(float *d, const u32 *a, const u32 *b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
KERNEL probe(float *C, const u16 *A, const u16 *B, int depth) {
  __shared__ __align__(16) u16 a_tile[2][32][40], b_tile[2][32][40];
  int t = threadIdx.x, lane = t % 32, top = t / 64 * 16, left = t / 32 % 2 * 16;
  float sums[2][4] = {};
  auto fetch = [&](int stage, int k) {
    if (k < depth) {
      copy16(&a_tile[stage][t / 4][t % 4 * 8], A + t / 4 * depth + k + t % 4 * 8);
      copy16(&b_tile[stage][t / 4][t % 4 * 8], B + (k + t / 4) * 32 + t % 4 * 8);
    }
    asm volatile("cp.async.commit_group;");
  };
  fetch(0, 0);
  for (int k = 0, stage = 0; k < depth; k += 32, stage ^= 1) {
    fetch(stage ^ 1, k + 32);
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
    for (int step = 0; step < 32; step += 16) {
      u32 a[4], b[4];
      LOAD("", a, &a_tile[stage][top + lane % 16][step + lane / 16 * 8]);
      LOAD(".trans", b, &b_tile[stage][step + lane % 16][left + lane / 16 * 8]);
      mma(sums[0], a, b);
      mma(sums[1], a, b + 2);
    }
    __syncthreads();
  }
  for (int j = 0; j < 2; j++)
    for (int i = 0; i < 4; i++) C[(top + lane / 4 + i / 2 * 8) * 32 + left + j * 8 + lane % 4 * 2 + i % 2] = sums[j][i];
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
