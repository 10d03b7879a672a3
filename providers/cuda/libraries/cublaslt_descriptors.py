"""A row-major GEMM problem in cuBLASLt's column-major terms.

Read column by column, a row-major matrix is its own transpose. So for out = a @ b we ask for out^T = b^T @ a^T: the
library's A is our b, its B is our a, and no data moves. Its D then has n rows, and a bias has one entry per row of D.
cuBLASLt's own row-major order is no use, since it excludes the epilogues.
"""

import math
from typing import NamedTuple

from onnx_gpu.providers.cuda.libraries.caches import remembered
from onnx_gpu.providers.cuda.libraries.cublaslt_api import (
    Attribute,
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
from onnx_gpu.providers.cuda.target import VECTOR_BYTES
from onnx_gpu.providers.cuda.values.element_types import (
    BFLOAT16,
    FLOAT8E4M3,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    DType,
)

DATA_TYPES = {
    FLOAT16: DataType.R_16F,
    BFLOAT16: DataType.R_16BF,
    FLOAT32: DataType.R_32F,
    FLOAT64: DataType.R_64F,
    INT8: DataType.R_8I,
    FLOAT8E4M3: DataType.R_8F_E4M3,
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


class Arithmetic(NamedTuple):
    """All of a matmul descriptor but the bias's address. It is the same at every size."""

    compute_type: ComputeType
    scale_type: DataType
    transposes_a: bool
    transposes_b: bool
    epilogue: Epilogue


def describe_layouts(problem: GemmProblem) -> Layouts:
    m, n, k, batch = problem.m, problem.n, problem.k, problem.batch
    data_type = DATA_TYPES[problem.dtype]
    out_type = DataType.R_32I if data_type is DataType.R_8I else DATA_TYPES[problem.out_dtype or problem.dtype]
    out = _describe_layout(out_type, problem.out, batch, m, n)
    return Layouts(
        _describe_layout(data_type, problem.b, batch, k, n),
        _describe_layout(data_type, problem.a, batch, m, k),
        _describe_layout(out_type, problem.c, batch, m, n) if problem.c else out,
        out,
    )


def arithmetic_of(problem: GemmProblem) -> Arithmetic:
    if problem.dtype == FLOAT64:
        types = ComputeType.COMPUTE_64F, DataType.R_64F
    elif problem.dtype == INT8:
        types = ComputeType.COMPUTE_32I, DataType.R_32I
    elif problem.allow_tf32:
        types = ComputeType.COMPUTE_32F_FAST_TF32, DataType.R_32F
    else:
        types = ComputeType.COMPUTE_32F, DataType.R_32F
    return Arithmetic(*types, problem.b.transposed, problem.a.transposed, _EPILOGUES[problem.activation, problem.bias])


@remembered
def describe_matmul(arithmetic: Arithmetic, bias_address: int) -> Descriptor:
    return Descriptor(
        "cublasLtMatmulDesc",
        (arithmetic.compute_type, arithmetic.scale_type),
        {
            MatmulAttribute.TRANSA: Operation.T if arithmetic.transposes_a else Operation.N,
            MatmulAttribute.TRANSB: Operation.T if arithmetic.transposes_b else Operation.N,
            MatmulAttribute.EPILOGUE: arithmetic.epilogue,
            MatmulAttribute.BIAS_POINTER: bias_address,
        },
    )


def address_alignments(problem: GemmProblem) -> tuple[int, ...]:
    """What holds for A, B, C and D in every batch."""
    size = problem.dtype.itemsize
    out_size = INT32.itemsize if problem.dtype == INT8 else (problem.out_dtype or problem.dtype).itemsize
    return (
        _address_alignment(problem.b, problem.batch, size),
        _address_alignment(problem.a, problem.batch, size),
        _address_alignment(problem.c or problem.out, problem.batch, out_size),
        _address_alignment(problem.out, problem.batch, out_size),
    )


@remembered
def describe_preference(dtype: DType, alignments: tuple[int, ...]) -> Descriptor:
    # The other ways to split k keep partial sums in the output's type, which would round 16-bit results repeatedly.
    reductions = ReductionScheme.COMPUTE_TYPE if dtype.itemsize == 2 else ReductionScheme.MASK
    a, b, c, d = alignments
    return Descriptor(
        "cublasLtMatmulPreference",
        (),
        {
            PreferenceAttribute.MAX_WORKSPACE_BYTES: MAX_WORKSPACE_BYTES,
            PreferenceAttribute.REDUCTION_SCHEME_MASK: reductions,
            PreferenceAttribute.MIN_ALIGNMENT_A_BYTES: a,
            PreferenceAttribute.MIN_ALIGNMENT_B_BYTES: b,
            PreferenceAttribute.MIN_ALIGNMENT_C_BYTES: c,
            PreferenceAttribute.MIN_ALIGNMENT_D_BYTES: d,
        },
    )


@remembered  # a weight's is the same at every size, and one layer's output is the next one's input
def _describe_layout(data_type: DataType, layout: MatrixLayout, batch: int, rows: int, columns: int) -> Descriptor:
    line_count, line_length = (columns, rows) if layout.transposed else (rows, columns)
    # A lone line's stride addresses nothing, so a view may give it any; the library still checks it.
    leading = max(layout.leading, line_length) if line_count == 1 else layout.leading
    if leading < line_length:
        raise LibraryRefusal(f"lines of {line_length} elements overlap when they lie {leading} apart")
    batching: dict[Attribute, int] = {}
    if batch > 1:
        if layout.batch_stride < 0:
            raise LibraryRefusal(f"a batch stride of {layout.batch_stride} is negative")
        batching = {LayoutAttribute.BATCH_COUNT: batch, LayoutAttribute.STRIDED_BATCH_OFFSET: layout.batch_stride}
    return Descriptor("cublasLtMatrixLayout", (data_type, line_length, line_count, leading), batching)


def _address_alignment(layout: MatrixLayout, batch: int, itemsize: int) -> int:
    """Between the widest access and full alignment there is no step, since each would be a search of its own."""
    if batch > 1:
        return math.gcd(VECTOR_BYTES, layout.alignment, layout.batch_stride * itemsize)
    return FULL_ALIGNMENT if layout.alignment >= FULL_ALIGNMENT else min(layout.alignment, VECTOR_BYTES)
