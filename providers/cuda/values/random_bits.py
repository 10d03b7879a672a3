"""Random numbers as formulas. An element's bits follow from a key and its position alone, by `philox.cuh`."""

import itertools

import onnx_ir as ir

from onnx_gpu.operators.randomness import node_seed
from onnx_gpu.providers.cuda.sizes.polynomial import Index
from onnx_gpu.providers.cuda.values.element_types import FLOAT32, UINT64, DType
from onnx_gpu.providers.cuda.values.scalars import PerRun, Scalar, apply, cast, value_of

_KEY_STEP = 0x9E3779B97F4A7C15  # odd, so that a node's keys repeat only after 2**64 runs


def new_key(node: ir.Node) -> PerRun:
    """A key that is the next of the node's sequence each time that its segment runs."""
    keys = itertools.count(node_seed(node), _KEY_STEP)
    return PerRun(node, lambda: next(keys) % 2**64 - 2**63)


def random_bits(key: PerRun, position: Index) -> Scalar:
    """A uint64."""
    return apply("philox", cast(key, UINT64), cast(value_of(position), UINT64))


def as_fraction(bits: Scalar, dtype: DType) -> Scalar:
    """A float32 or float64 in [0, 1), from as many of the highest bits as it can hold exactly."""
    precision = 24 if dtype == FLOAT32 else 53
    return cast(apply("shift_right", bits, 64 - precision), dtype) * 2.0**-precision
