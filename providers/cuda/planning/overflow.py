"""Makes a plan notice float16 values that overflow, with no extra pass over memory. See docs/precision.md.

Our kernels watch every float16 that they load or round. A library hands an infinity on, until a kernel meets it, unless
its fused ReLU hides it. So behind that a few elements of each row are probed, by a kernel that runs anyway.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnx_gpu.errors import InvalidArgument
from onnx_gpu.ir.structure import describe
from onnx_gpu.providers.cuda.codegen.overflow_checks import Probe, Saturation
from onnx_gpu.providers.cuda.fusion.kernels import ElementFunction, FusedKernel, TemplateKernel
from onnx_gpu.providers.cuda.libraries.calls import ConvCall, GemmCall, LibraryCall
from onnx_gpu.providers.cuda.sizes.dim import Guards
from onnx_gpu.providers.cuda.sizes.division import floor_divide, ravel, unravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, add_all, example_of, multiply_all
from onnx_gpu.providers.cuda.values.element_types import FLOAT16
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.scalars import TRUE, Scalar, all_of, at_least, load, select, within
from onnx_gpu.providers.cuda.values.tensor import coordinates, new_variables

# A probed result stays in memory until its probe has run. Beyond about this much, probes get launches of their own.
_MAX_HELD_BYTES = 64 << 20

Source: TypeAlias = FusedKernel | TemplateKernel | LibraryCall


class NotFinite(InvalidArgument):
    """A float16 value of mixed precision was infinite or NaN."""


class OverflowMonitor:
    """What the plans of one program have found. If it `locates`, they check every step, and go on past an overflow."""

    def __init__(self, locates: bool) -> None:
        self.locates = locates
        self.sites: list[tuple[ir.Node, ...]] = []  # the nodes of each step that the latest failed run flagged

    def report(self, sites: list[tuple[ir.Node, ...]]) -> NotFinite:
        self.sites = sites
        where = f", at or before {describe(sites[0][0])}" if sites[0] else ""
        return NotFinite(
            f"with precision fp16, a value overflowed float16 or was not finite{where}. The run did not wait, so it "
            "could not be repeated in float32. Run it again: runs now wait until the nodes at fault are found"
        )


def place_probes(steps: Sequence[Source], guards: Guards) -> dict[int, list[Probe]]:
    """The probes to run before the step at each position. A generated kernel there takes them in."""
    unwatched = {buffer for step in steps for buffer in narrowed_unseen(step)}
    probes = {
        position: _probe(step)
        for position, step in enumerate(steps)
        if isinstance(step, LibraryCall) and _may_hide(step, unwatched)
    }
    held = add_all([probe.nbytes for probe in probes.values()])
    launches = 1
    while guards.wrap(held) > launches * _MAX_HELD_BYTES and launches < len(probes):
        launches *= 2
    placed: dict[int, list[Probe]] = {}
    pending: list[Probe] = []
    for position, step in enumerate(steps):
        is_due = launches > 1 and sum(example_of(probe.nbytes) for probe in pending) * launches >= example_of(held)
        if pending and (isinstance(step, FusedKernel) or is_due):
            placed[position], pending = pending, []
        pending += [probes[position]] if position in probes else []
    assert not pending  # only a generated kernel can write an output
    return placed


def saturations(step: Source) -> Iterator[Saturation]:
    return (Saturation(buffer, step.nodes) for buffer in narrowed_unseen(step))


def narrowed_unseen(step: Source) -> list[Buffer]:
    """The float16 buffers that the step fills without watching."""
    return [] if isinstance(step, FusedKernel) else [buffer for buffer in step.writes if buffer.dtype == FLOAT16]


def _may_hide(call: LibraryCall, unwatched: set[Buffer]) -> bool:
    has_activation = call.relu if isinstance(call, ConvCall) else call.activation is not None
    return has_activation and not unwatched.isdisjoint(call.reads)


def _probe(call: LibraryCall) -> Probe:
    """The call as rows of a product. A residual's row follows the operand's."""
    out, residual = call.out, call.residual if isinstance(call, ConvCall) else call.c
    assert out is not None
    rows, columns, depth, operand = _convolution_rows(call) if isinstance(call, ConvCall) else _gemm_rows(call)

    def operands(row: Index, at: Index) -> Scalar:
        if residual is None:
            return operand(row, at, TRUE)
        is_added = at_least(at, depth)
        return select(is_added, load(residual, row * columns + at - depth, is_added), operand(row, at, ~is_added))

    depths = depth + columns if residual else depth
    result = _function(rows, columns, lambda row, column: load(out, row * columns + column, TRUE))
    return Probe(result, _function(rows, depths, operands), rows, columns, depths, out.nbytes, call.nodes)


def _function(rows: Index, columns: Index, element: Callable[[Index, Index], Scalar]) -> ElementFunction:
    variables = new_variables((rows, columns))
    return ElementFunction(variables, element(*coordinates(variables)))


_Rows: TypeAlias = tuple[Index, Index, Index, Callable[[Index, Index, Scalar], Scalar]]


def _gemm_rows(call: GemmCall) -> _Rows:
    def operand(row: Index, at: Index, mask: Scalar) -> Scalar:
        (batch, m), a = unravel(row, (call.batch, call.m)), call.a
        within_matrix = at * a.leading + m if a.transposed else m * a.leading + at
        return load(a.buffer, a.offset + batch * a.batch_stride + within_matrix, mask)

    return call.batch * call.m, call.n, call.k, operand


def _convolution_rows(call: ConvCall) -> _Rows:
    """A row is one group of one pixel."""
    (images, channels, *sizes), (outputs, inputs, *kernel) = call.x_shape, call.w_shape
    row_shape = images, *call.y_shape[2:], call.groups

    def operand(row: Index, at: Index, mask: Scalar) -> Scalar:
        (image, *place, group), (*tap, channel) = unravel(row, row_shape), unravel(at, (*kernel, inputs))
        window = zip(place, tap, call.strides, call.dilations, call.pads_before, strict=True)
        source = [pixel * stride + offset * dilation - before for pixel, offset, stride, dilation, before in window]
        position = ravel((image, *source, group * inputs + channel), (images, *sizes, channels))
        return load(call.x, position, mask & all_of(list(map(within, source, sizes))))

    return multiply_all(row_shape), floor_divide(outputs, call.groups), multiply_all((*kernel, inputs)), operand
