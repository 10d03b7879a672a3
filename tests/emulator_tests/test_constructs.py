"""Correct kernels give the right answer and raise no alarm."""

import numpy as np
import pytest

from onnx_gpu.device.device import get_device
from onnx_gpu.device.tensor import DeviceTensor
from tests.emulator_tests.harness import TENSOR_CORE_MATMUL, Written, record, run

pytestmark = pytest.mark.cuda

X = np.random.default_rng(0).uniform(0.5, 2, 128).astype(np.float32)
T = np.arange(128)

# The kernel's body sees `y`, `x`, its thread's number `t`, and `n`, which is 13 but not known to the compiler.
CASES = {
    "local array": ("float a[20]; for (int j = 0; j < 20; j++) a[j] = x[j]; y[t] = a[t % n];", X[T % 13]),
    "switch": (
        """switch (t % n) {
          case 0: y[t] = 1; break;          case 1: y[t] = sqrtf(x[t]); break;  case 2: y[t] = x[0]; break;
          case 3: y[t] = expf(x[t]); break; case 4: y[t] = -x[t]; break;        case 5: y[t] = x[1] * x[t]; break;
          case 6: y[t] = t; break;          case 7: y[t] = 1 / x[t]; break;     default: y[t] = 0;
        }""",
        np.choose(np.minimum(T % 13, 8), [1, np.sqrt(X), X[0], np.exp(X), -X, X[1] * X, T, 1 / X, 0]),
    ),
    "jump table": (  # by hand, since NVRTC makes plain branches of the switch above
        r"""int v; asm("{ table: .branchtargets first, second, last;\n mov.u32 %0, 1; brx.idx %1, table;\n"
        "first: add.u32 %0, %0, 10;\n second: add.u32 %0, %0, 100;\n last: }" : "=r"(v) : "r"(t % 3)); y[t] = v;""",
        np.choose(T % 3, [111, 101, 1]),
    ),
    "device function": ("Pair p = scaled({x[t], 2}, n); y[t] = p.a + p.b;", X * 13 + 15),
    "constant table": ("y[t] = table[t % 4];", T % 4 + 1),
    "vectors": (
        """if (t < 16) ((float4 *)y)[t] = __ldg((const float4 *)x + t);
        else if (t < 32) ((uchar4 *)y)[48 + t] = ((const uchar4 *)x)[48 + t];
        else if (t < 56) ((float2 *)y)[8 + t] = ((const float2 *)x)[8 + t];""",
        X,
    ),
    "generic pointer": (
        """__shared__ float s[128]; s[t] = -x[t]; __syncthreads();
        const float *volatile p = t % 2 ? s : x; y[t] = p[127 - t];""",
        np.where(T % 2, -X[::-1], X[::-1]),
    ),
    "butterflies": (
        """for (int width = 2; width <= 32; width *= 2) {
          double v = x[t];
          for (int step = width / 2; step; step /= 2) v += __shfl_xor_sync(~0u, v, step, width);
          y[t] += v;
        }""",
        sum(X.reshape(-1, width).sum(1).repeat(width) for width in (2, 4, 8, 16, 32)),
    ),
    "other shuffles": (
        "y[t] = __shfl_up_sync(~0u, t, 3, 8) + 200 * __shfl_down_sync(~0u, t, 2) + 40000 * __shfl_sync(~0u, t, 5, 16);",
        np.where(T % 8 < 3, T, T - 3) + 200 * np.where(T % 32 > 29, T, T + 2) + 40000 * (T // 16 * 16 + 5),
    ),
    "half of a warp": (
        "if (t % 32 < 16) y[t] = __shfl_xor_sync(0xffff, x[t], 1); __syncwarp();",
        np.where(T % 32 < 16, X[T ^ 1], 0),
    ),
    "votes": (
        """y[t] = __popc(__ballot_sync(~0u, t < n)) + 100 * __any_sync(~0u, t == 40) + 200 * __all_sync(~0u, t > 70);
        y[t] += 1000 * __syncthreads_count(t < n) + __syncthreads_and(t < n) + 2 * __syncthreads_or(t == n);""",
        np.repeat([13, 100, 0, 200], 32) + 13002,
    ),
    "block reduction": (
        """__shared__ float parts[32]; float v = x[t];
        for (int step = 16; step; step /= 2) v += __shfl_xor_sync(~0u, v, step);
        if (t % 32 == 0) parts[t / 32] = v;
        __syncthreads();
        for (int warp = 0; warp < blockDim.x / 32; warp++) y[t] += parts[warp];""",
        X.sum(),
    ),
    "warp barrier": (
        "__shared__ float s[128]; s[t] = x[t]; __syncwarp(); y[t] = s[t ^ 1]; __syncwarp(); s[t] = 0;",
        X[T ^ 1],
    ),
}
DECLARATIONS = """
__constant__ float table[4] = {1, 2, 3, 4};
struct Pair { float a; int b; };
__device__ __noinline__ Pair scaled(Pair p, int k) { return {p.a * k, p.b + k}; }
"""


def apply(compute, body: str, start: float = 0) -> np.ndarray:
    y = np.full(128, start, np.float32)
    text = f"KERNEL probe(float *y, const float *x, const int *pn) {{ int t = threadIdx.x, n = *pn;\n{body}\n}}"
    compute(DECLARATIONS + text, y, X, np.array([13], np.int32))
    return y


@pytest.mark.parametrize("name", CASES)
def test_construct(compute, name):
    body, wanted = CASES[name]
    np.testing.assert_allclose(apply(compute, body), wanted, rtol=1e-5)


def test_a_widened_read_of_unwritten_shared_memory_is_excused_and_runs_once(compute):
    body = """__shared__ __align__(16) float s[4]; y[t] += 1; if (t < 3) s[t] = x[t]; __syncthreads();
    y[t] += s[0] + s[1] + s[2];"""
    np.testing.assert_allclose(apply(compute, body, start=10), 11 + X[:3].sum(), rtol=1e-6)


def test_atomics(compute):
    values = np.random.default_rng(1).integers(-1000, 1000, 256)
    y = np.zeros(10, np.int64)
    text = """KERNEL probe(i64 *y, const i64 *x) {
      __shared__ int count;
      if (threadIdx.x == 0) count = 0;
      __syncthreads();
      i64 v = x[blockIdx.x * blockDim.x + threadIdx.x];
      atomicAdd((u64 *)y, v); atomicMin(y + 1, v); atomicMax((int *)(y + 2), (int)v); atomicMax((u32 *)(y + 3), (u32)v);
      atomicAdd((float *)(y + 4), (float)v); atomicAdd((double *)(y + 5), (double)v);
      if (atomicExch((int *)(y + 6), 1) == 0) atomicAdd((int *)(y + 7), 1);
      for (u64 seen = 0, now; (now = atomicCAS((u64 *)y + 8, seen, seen + 3)) != seen;) seen = now;
      atomicAdd(&count, v > 0);
      __syncthreads();
      if (threadIdx.x == 0) atomicAdd((int *)(y + 9), count);
    }"""
    compute(text, y, values, blocks=2)
    total = values.sum()
    assert y[:4].tolist() == [total, values.min(), values.max(), values.astype(np.uint32).max()]
    assert (y[4:5].view(np.float32)[0], y[5:6].view(np.float64)[0]) == (total, total)
    assert y[6:].tolist() == [1, 1, 3 * 256, (values > 0).sum()]


def test_tensor_cores_and_asynchronous_copies():
    if get_device().properties.architecture < 80:
        pytest.skip("this card has neither cp.async nor this shape of mma")
    random = np.random.default_rng(2)
    a, b = (random.integers(-4, 5, shape).astype(np.float16) for shape in ((32, 96), (96, 32)))
    c, *inputs = DeviceTensor.empty((32, 32), np.float32), DeviceTensor.from_numpy(a), DeviceTensor.from_numpy(b)
    run(record(TENSOR_CORE_MATMUL, Written(c), *inputs, np.int32(96)))
    np.testing.assert_array_equal(c.numpy(), a.astype(np.float32) @ b.astype(np.float32))
