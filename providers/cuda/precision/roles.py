"""Operators by what they do to the size of a number, which decides whether 16 bits are enough for them."""

from typing import TypeAlias

Role: TypeAlias = frozenset[str]


def _operators(names: str) -> Role:
    return frozenset(names.split())


# Those that tensor cores run, or that are bound by reading weights. They are the reason for 16 bits.
CONVOLUTIONS = _operators("Conv ConvTranspose")
MATRIX_PRODUCTS = _operators("MatMul Gemm Einsum Attention onnx_gpu.VarlenAttention com.microsoft.MatMulNBits")
PRODUCTS = CONVOLUTIONS | MATRIX_PRODUCTS

# Each element of the result is one of the inputs', or zero. In 16 bits they lose nothing.
MOVES = _operators(
    "Concat DepthToSpace Expand Flatten Gather Identity MaxPool Pad Relu Reshape Slice SpaceToDepth Split Squeeze Tile "
    "Transpose Unsqueeze"
)

# What lies between the convolutions of a network. None sums many terms without dividing by their number.
FEATURE_MAPS = _operators(
    "Add AveragePool Celu Clip Div Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Mul PRelu Resize Selu Sigmoid "
    "Softplus Swish Tanh Upsample"
)

# The result may be far larger than any input.
GROWTH = _operators("CumProd CumSum Exp Pow ReduceL1 ReduceProd ReduceSum ReduceSumSquare")

# A huge input gives a huge result.
KEEPS_MAGNITUDE = MOVES | _operators("Add Cast Neg ReduceMax ReduceMin ScatterND Sub Sum Trilu Where")

# Positions and sizes are still positions and sizes after these.
ARITHMETIC = KEEPS_MAGNITUDE | _operators("Abs Ceil Clip CumSum Div Floor Max Min Mod Mul Pow Reciprocal Round Sqrt")

# The error of their input is absolute, so a large angle needs all its bits.
PERIODIC = _operators("Cos Sin Tan")

# What lies between the two products of an attention, on either side of its Softmax.
SCORING = KEEPS_MAGNITUDE | _operators("Div Dropout Max Mul Tanh")
