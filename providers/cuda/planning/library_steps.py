"""Library calls with symbolic sizes, and how each becomes a planned problem once the sizes are known."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_gpu.device.arena import ALIGNMENT
from onnx_gpu.device.device import Device
from onnx_gpu.providers.cuda.libraries.caches import remembered
from onnx_gpu.providers.cuda.libraries.cublaslt import plan_gemm
from onnx_gpu.providers.cuda.libraries.cudnn import plan_conv
from onnx_gpu.providers.cuda.libraries.planner import Problem
from onnx_gpu.providers.cuda.libraries.problems import Activation, ConvProblem, GemmProblem, MatrixLayout
from onnx_gpu.providers.cuda.sizes.polynomial import Index, multiply_all
from onnx_gpu.providers.cuda.values.memory import Buffer, channels_last

Evaluate: TypeAlias = Callable[[Index], int]
Operands: TypeAlias = dict[str, tuple[Buffer, int]]


class LibraryUse(enum.IntEnum):
    """What is left to try for a node, as a library refuses first its fused form and then its plain one."""

    NONE = 0
    PLAIN = 1
    FUSED = 2


class BoundCall(NamedTuple):
    """`operands` gives a buffer and a byte offset for each address that the plan's `prepare` takes."""

    plan: Any  # a GemmPlan or a ConvPlan
    operands: Operands  # shared between bindings, so never changed


@dataclass(frozen=True, eq=False)
class Matrices:
    """A `MatrixLayout` within a buffer."""

    buffer: Buffer
    offset: Index
    leading: Index
    transposed: bool
    batch_stride: Index

    @property
    def sizes(self) -> tuple[Index, Index, Index]:
        """The offset in bytes, the leading dimension and the batch stride."""
        return self.offset * self.buffer.dtype.itemsize, self.leading, self.batch_stride


@dataclass(frozen=True, eq=False)
class GemmCall:
    """A `GemmProblem` whose `c` and `out` are dense. `out` is set when the result is first needed."""

    name: ClassVar[str] = "cublaslt_gemm"
    library: ClassVar[str] = "cuBLASLt"

    nodes: tuple[ir.Node, ...]  # the product first, then those fused after it
    batch: Index
    m: Index
    n: Index
    k: Index
    a: Matrices
    b: Matrices
    allow_tf32: bool
    alpha: float = 1.0
    beta: float = 0.0
    c: Buffer | None = None
    bias: Buffer | None = None
    activation: Activation | None = None
    out: Buffer | None = None

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return _present(self.a.buffer, self.b.buffer, self.c, self.bias)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return _present(self.out)

    @property
    def has_epilogue(self) -> bool:
        return bool(self.bias or self.activation)

    def order(self, rank: int) -> Sequence[int]:
        return range(rank)

    def bind(self, evaluate: Evaluate, device: Device) -> BoundCall:
        form, symbolic, operands = self._unbound
        problem, a_offset, b_offset = _gemm_problem(form, *map(evaluate, symbolic))
        if a_offset or b_offset:
            operands = operands | {"a": (self.a.buffer, a_offset), "b": (self.b.buffer, b_offset)}
        return BoundCall(plan_gemm(problem, device), operands)

    @functools.cached_property
    def _unbound(self) -> tuple[_Form[GemmProblem], tuple[Index, ...], Operands]:
        problem = GemmProblem(
            self.a.buffer.dtype,
            *(0, 0, 0, 0),
            a=MatrixLayout(0, self.a.transposed),
            b=MatrixLayout(0, self.b.transposed),
            out=MatrixLayout(0),
            c=MatrixLayout(0) if self.c else None,
            alpha=self.alpha,
            beta=self.beta,
            bias=self.bias is not None,
            activation=self.activation,
            allow_tf32=self.allow_tf32,
        )
        operands = _whole(a=self.a.buffer, b=self.b.buffer, c=self.c, bias=self.bias, out=self.out)
        return *_split(problem, (self.batch, self.m, self.n, self.k, *self.a.sizes, *self.b.sizes)), operands


@dataclass(frozen=True, eq=False)
class ConvCall:
    """A `ConvProblem`. `out` is set when the result is first needed."""

    name: ClassVar[str] = "cudnn_convolution"
    library: ClassVar[str] = "cuDNN"

    nodes: tuple[ir.Node, ...]
    x: Buffer
    w: Buffer
    x_shape: tuple[Index, ...]
    w_shape: tuple[Index, ...]
    y_shape: tuple[Index, ...]
    pads_before: tuple[Index, ...]
    pads_after: tuple[Index, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int
    transposed: bool
    allow_tf32: bool
    residual: Buffer | None = None
    bias: Buffer | None = None
    relu: bool = False
    out: Buffer | None = None

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return _present(self.x, self.w, self.residual, self.bias)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return _present(self.out)

    @property
    def has_epilogue(self) -> bool:
        return bool(self.residual or self.bias or self.relu)

    def order(self, rank: int) -> Sequence[int]:
        return channels_last(rank)

    def bind(self, evaluate: Evaluate, device: Device) -> BoundCall:
        form, symbolic, operands = self._unbound
        return BoundCall(plan_conv(_conv_problem(form, *map(evaluate, symbolic)), device), operands)

    @functools.cached_property
    def _unbound(self) -> tuple[_Form[ConvProblem], tuple[Index, ...], Operands]:
        problem = ConvProblem(
            self.x.dtype,
            *((), (), (), (), ()),
            self.strides,
            self.dilations,
            self.groups,
            self.transposed,
            residual=self.residual is not None,
            bias=self.bias is not None,
            relu=self.relu,
            allow_tf32=self.allow_tf32,
        )
        sizes = *self.x_shape, *self.w_shape, *self.y_shape, *self.pads_before, *self.pads_after
        return *_split(problem, sizes), _whole(x=self.x, w=self.w, y=self.out, residual=self.residual, bias=self.bias)


class PointwiseCall(ConvCall):
    """A convolution of one tap and one group, with no stride or padding. With channels last, that is a product."""

    name: ClassVar[str] = GemmCall.name
    library: ClassVar[str] = GemmCall.library

    def bind(self, evaluate: Evaluate, device: Device) -> BoundCall:
        return self._product.bind(evaluate, device)

    @functools.cached_property
    def _product(self) -> GemmCall:
        outputs, inputs = self.w_shape[:2]
        return GemmCall(
            self.nodes,
            batch=1,
            m=multiply_all((self.y_shape[0], *self.y_shape[2:])),
            n=outputs,
            k=inputs,
            a=Matrices(self.x, 0, inputs, False, 0),
            b=Matrices(self.w, 0, inputs, True, 0),
            allow_tf32=self.allow_tf32,
            beta=1.0 if self.residual else 0.0,
            c=self.residual,
            bias=self.bias,
            activation="relu" if self.relu else None,
            out=self.out,
        )


LibraryCall: TypeAlias = GemmCall | ConvCall


class _Form(Generic[Problem]):
    """A problem less its sizes, and those of them that are static. Like layers share one, and so each problem too."""

    def __init__(self, problem: Problem, sizes: tuple[int | None, ...]) -> None:
        self.problem: Problem = problem
        self._sizes = sizes

    def sizes(self, dynamic: Sequence[int]) -> list[int]:
        remaining = iter(dynamic)
        return [next(remaining) if size is None else size for size in self._sizes]


_shared_form = remembered(_Form)


def _split(problem: Problem, sizes: Sequence[Index]) -> tuple[_Form[Problem], tuple[Index, ...]]:
    """A call's form, and the sizes that the form lacks."""
    static = tuple(size if isinstance(size, int) else None for size in sizes)
    return _shared_form(problem, static), tuple(size for size in sizes if not isinstance(size, int))


@remembered
def _gemm_problem(form: _Form[GemmProblem], *dynamic: int) -> tuple[GemmProblem, int, int]:
    """The problem, and the byte offsets of its a and b."""
    batch, m, n, k, a_offset, a_leading, a_stride, b_offset, b_leading, b_stride = form.sizes(dynamic)
    blank = form.problem
    a = MatrixLayout(a_leading, blank.a.transposed, a_stride if batch > 1 else 0, math.gcd(a_offset, ALIGNMENT))
    b = MatrixLayout(b_leading, blank.b.transposed, b_stride if batch > 1 else 0, math.gcd(b_offset, ALIGNMENT))
    dense = MatrixLayout(n, False, m * n if batch > 1 else 0)
    scaling_and_epilogue = blank.alpha, blank.beta, blank.bias, blank.activation, blank.allow_tf32
    problem = GemmProblem(blank.dtype, batch, m, n, k, a, b, dense, blank.c and dense, *scaling_and_epilogue)
    return problem, a_offset, b_offset


@remembered
def _conv_problem(form: _Form[ConvProblem], *dynamic: int) -> ConvProblem:
    sizes, spatial = iter(form.sizes(dynamic)), len(form.problem.strides)
    x, w, y, before, after = (tuple(itertools.islice(sizes, count)) for count in (spatial + 2,) * 3 + (spatial,) * 2)
    return form.problem._replace(x_shape=x, w_shape=w, y_shape=y, pads_before=before, pads_after=after)


def _present(*buffers: Buffer | None) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(buffer for buffer in buffers if buffer))


def _whole(**buffers: Buffer | None) -> Operands:
    return {name: (buffer, 0) for name, buffer in buffers.items() if buffer}
