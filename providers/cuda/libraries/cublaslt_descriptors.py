"""A row-major GEMM problem in cuBLASLt's column-major terms.

Read column by column, a row-major matrix is its own transpose. So for out = a @ b we ask for out^T = b^T @ a^T: the
library's A is our b, its B is our a, and no data moves. Its D then has n rows, and a bias has one entry per row of D.
cuBLASLt's own row-major order is no use, since it excludes the epilogues.
"""

import math
from typing import NamedTuple

from onnx_gpu.providers.cuda.libraries.cublaslt_api import (
    ComputeType,
    DataType,
    Descriptor,
    Epilogue,
    LayoutAttribute,
    MatmulAttribute,
    Operation,
    PreferenceAttribute,
    ReductionScheme,
)
from onnx_gpu.providers.cuda.libraries.problems import GemmProblem, LibraryRefusal, MatrixLayout

DATA_TYPES = {
    "float16": DataType.R_16F,
    "bfloat16": DataType.R_16BF,
    "float32": DataType.R_32F,
    "float64": DataType.R_64F,
}
FULL_ALIGNMENT = 256
MAX_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper

_EPILOGUES = {  # by activation and bias
    (None, False): Epilogue.DEFAULT,
    (None, True): Epilogue.BIAS,
    ("relu", False): Epilogue.RELU,
    ("relu", True): Epilogue.RELU_BIAS,
    ("gelu_tanh", False): Epilogue.GELU,
    ("gelu_tanh", True): Epilogue.GELU_BIAS,
}


class Layouts(NamedTuple):
    """The library's four matrices, under its names."""

    a: Descriptor
    b: Descriptor
    c: Descriptor
    d: Descriptor


def describe_layouts(problem: GemmProblem) -> Layouts:
    out = _describe_layout(problem, problem.out, problem.m, problem.n)
    return Layouts(
        a=_describe_layout(problem, problem.b, problem.k, problem.n),
        b=_describe_layout(problem, problem.a, problem.m, problem.k),
        c=_describe_layout(problem, problem.c, problem.m, problem.n) if problem.c else out,
        d=out,
    )


def describe_matmul(problem: GemmProblem, bias_address: int) -> Descriptor:
    if problem.dtype.name == "float64":
        types = ComputeType.COMPUTE_64F, DataType.R_64F
    elif problem.allow_tf32:
        types = ComputeType.COMPUTE_32F_FAST_TF32, DataType.R_32F
    else:
        types = ComputeType.COMPUTE_32F, DataType.R_32F
    return Descriptor(
        "cublasLtMatmulDesc",
        types,
        {
            MatmulAttribute.TRANSA: Operation.T if problem.b.transposed else Operation.N,
            MatmulAttribute.TRANSB: Operation.T if problem.a.transposed else Operation.N,
            MatmulAttribute.EPILOGUE: _EPILOGUES[problem.activation, problem.bias],
            MatmulAttribute.BIAS_POINTER: bias_address if problem.bias else 0,
        },
    )


def describe_preference(problem: GemmProblem) -> Descriptor:
    # The other ways to split k keep partial sums in the output's type, which would round 16-bit results repeatedly.
    reductions = ReductionScheme.COMPUTE_TYPE if problem.dtype.itemsize == 2 else ReductionScheme.MASK
    return Descriptor(
        "cublasLtMatmulPreference",
        (),
        {
            PreferenceAttribute.MAX_WORKSPACE_BYTES: MAX_WORKSPACE_BYTES,
            PreferenceAttribute.REDUCTION_SCHEME_MASK: reductions,
            PreferenceAttribute.MIN_ALIGNMENT_A_BYTES: _alignment_in_every_batch(problem, problem.b),
            PreferenceAttribute.MIN_ALIGNMENT_B_BYTES: _alignment_in_every_batch(problem, problem.a),
            PreferenceAttribute.MIN_ALIGNMENT_C_BYTES: _alignment_in_every_batch(problem, problem.c or problem.out),
            PreferenceAttribute.MIN_ALIGNMENT_D_BYTES: _alignment_in_every_batch(problem, problem.out),
        },
    )


def _describe_layout(problem: GemmProblem, layout: MatrixLayout, rows: int, columns: int) -> Descriptor:
    line_count, line_length = (columns, rows) if layout.transposed else (rows, columns)
    # A lone line's stride addresses nothing, so a view may give it any; the library still checks it.
    leading = max(layout.leading, line_length) if line_count == 1 else layout.leading
    if leading < line_length:
        raise LibraryRefusal(f"lines of {line_length} elements overlap when they lie {leading} apart")
    if layout.batch_stride < 0 and problem.batch > 1:
        raise LibraryRefusal(f"a batch stride of {layout.batch_stride} is negative")
    return Descriptor(
        "cublasLtMatrixLayout",
        (DATA_TYPES[problem.dtype.name], line_length, line_count, leading),
        {
            LayoutAttribute.BATCH_COUNT: problem.batch,
            LayoutAttribute.STRIDED_BATCH_OFFSET: _batch_stride(problem, layout),
        },
    )


def _alignment_in_every_batch(problem: GemmProblem, layout: MatrixLayout) -> int:
    return math.gcd(FULL_ALIGNMENT, layout.alignment, _batch_stride(problem, layout) * problem.dtype.itemsize)


def _batch_stride(problem: GemmProblem, layout: MatrixLayout) -> int:
    return layout.batch_stride if problem.batch > 1 else 0
