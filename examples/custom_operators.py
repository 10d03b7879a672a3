"""Three custom operators: one in numpy alone, one with a composition, and one with a CUDA kernel.

python examples/custom_operators.py
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import onnx_gpu
from onnx_gpu.extension import CudaKernel, register_operator

Array = NDArray[Any]


def median(x: Array) -> Array:
    return np.asarray(np.median(x, axis=-1))


def soft_cap(x: Array, *, cap: float) -> Array:
    return cap * np.tanh(x / cap)


SOFT_CAP = """
<domain: "com.example.signal", opset_import: ["" : 21]>
SoftCap <cap> (x) => (y) {
    wide = Constant <value_float: float = @cap> ()
    limit = CastLike (wide, x)
    scaled = Div (x, limit)
    squashed = Tanh (scaled)
    y = Mul (limit, squashed)
}
"""


def difference(x: Array, *, lag: int) -> Array:
    return np.asarray(x[..., lag:] - x[..., : x.shape[-1] - lag])


DIFFERENCE = """
template <class T>
__device__ void difference(const T* x, T* y, long long rows, long long n, long long lag) {
  const long long width = n - lag, step = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < rows * width; i += step) {
    const T* first = x + i / width * n + i % width;
    y[i] = first[lag] - first[0];
  }
}
"""

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "com.example.signal" : 1]>
typical_change (float[batch, time] x) => (float[batch] y) {
    change = com.example.signal.Difference <lag = 2> (x)
    capped = com.example.signal.SoftCap <cap = 5.0> (change)
    y = com.example.signal.Median (capped)
}
"""


def register() -> None:
    floats: dict[str, Any] = {"inputs": ["T"], "outputs": ["T"], "types": {"T": [np.float32, np.float16]}, "pure": True}
    register_operator("com.example.signal", "Median", median, **floats)
    register_operator(
        "com.example.signal", "SoftCap", soft_cap, attributes={"cap": 30.0}, composition=SOFT_CAP, **floats
    )
    kernel = CudaKernel(DIFFERENCE, function="difference", shapes="[..., n] -> [..., n - lag]")
    register_operator("com.example.signal", "Difference", difference, attributes={"lag": 1}, cuda=kernel, **floats)


def main() -> None:
    register()
    session = onnx_gpu.InferenceSession(onnx.parser.parse_model(MODEL))  # on a GPU, it warns that Median is not
    (y,) = session.run(None, {"x": np.arange(16, dtype=np.float32).reshape(2, 8) ** 2 / 100})
    print(y)
    for node in session.explain()["nodes"]:
        print(f"{node['name']:24} {node['provider']}")


if __name__ == "__main__":
    main()
