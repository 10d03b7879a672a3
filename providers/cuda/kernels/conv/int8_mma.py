"""Convolutions of 8-bit codes by constant ones, as an implicit GEMM on tensor cores."""

from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.kernels.candidates import Candidate
from onnx_gpu.providers.cuda.kernels.conv.problem import Convolution
from onnx_gpu.providers.cuda.kernels.gemm import int8_mma
from onnx_gpu.providers.cuda.sizes.division import ravel, unravel
from onnx_gpu.providers.cuda.values.element_types import INT32
from onnx_gpu.providers.cuda.values.memory import channels_last
from onnx_gpu.providers.cuda.values.scalars import Scalar
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define

_FEWEST_OUTPUTS_OF_A_GROUP = 16  # fewer would leave most of a tile empty


def _can_run(conv: Convolution, builder: Builder) -> bool:
    w = conv.w
    if not (conv.zero_points and w.view and w.view.buffer.kind == "weight"):
        return False
    has_whole_pieces = conv.groups == 1 or w.shape[1] % int8_mma.LEAST_PIECE == 0
    return has_whole_pieces and int8_mma.can_convolve(conv.x.dtype, conv.window, builder)


def suits_tensor_cores(w: Tensor, groups: int) -> bool:
    outputs, inputs = w.shape[:2]
    return groups == 1 or (outputs >= _FEWEST_OUTPUTS_OF_A_GROUP * groups and inputs % int8_mma.LEAST_PIECE == 0)


def _build(conv: Convolution, builder: Builder) -> Tensor:
    assert conv.zero_points is not None
    x_zero, w_zeros = conv.zero_points[0][()], conv.zero_points[1]
    x = int8_mma.with_whole_pieces(conv.x, channels_last(conv.x.rank), x_zero, builder)
    problem = int8_mma.CodeConvolution(x, conv.w, conv.window, conv.groups, x_zero, w_zeros)
    sums = int8_mma.convolve_codes(problem, [conv.node], builder)

    def element(index: Coordinates) -> Scalar:
        group, output = unravel(index[1], sums.shape[::2])
        return sums[group, ravel((index[0], *index[2:]), problem.places), output]

    return define(conv.shape, INT32, element)


INT8_MMA = Candidate[Convolution](
    "int8_mma", _can_run, _build, lambda conv, builder: suits_tensor_cores(conv.w, conv.groups)
)
