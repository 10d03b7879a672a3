"""Row kernels, in which a group of threads reduces a row, perhaps several times, and then writes its results.

A row that fits in the group's registers is unrolled, so every pass over it reuses the values that the first loaded.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx_gpu.operators.sizes import ceil_div
from onnx_gpu.providers.cuda.codegen.kernel_text import Kernel, KernelText
from onnx_gpu.providers.cuda.codegen.lanes import lane_count, positions, rewrite_stores, values_of
from onnx_gpu.providers.cuda.codegen.printer import Named, Printer
from onnx_gpu.providers.cuda.fusion.kernels import FusedKernel
from onnx_gpu.providers.cuda.fusion.loops import main_strides, row_reductions
from onnx_gpu.providers.cuda.sizes.conditions import Case, at_most
from onnx_gpu.providers.cuda.sizes.division import floor_divide, ravel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, Variable, example_of, multiply_all, variables_of
from onnx_gpu.providers.cuda.target import WARP
from onnx_gpu.providers.cuda.values.element_types import c_type
from onnx_gpu.providers.cuda.values.primitives import PRIMITIVES
from onnx_gpu.providers.cuda.values.rewrite import Rewriter
from onnx_gpu.providers.cuda.values.scalars import Reduction, Scalar

_BLOCK = 128  # threads, when several short rows share a block
_MAX_GROUP = 512
_MAX_UNROLLED_STEPS = 4
_LONG_ROW = 1024

# For a row whose length varies: up to this many elements, that many threads and unrolled steps.
_LENGTH_BUCKETS = ((128, 32, 4), (_LONG_ROW, 256, 4))


@dataclass(frozen=True)
class _Geometry:
    group: int  # threads that share a row
    rows_per_block: int
    steps: int | None  # how often a thread steps along the row, if that is unrolled
    interleaved: bool = False  # whether neighbouring threads take neighbouring rows, rather than columns


def write_row_kernel(kernel: FusedKernel, text: KernelText) -> Kernel:
    threads, blocks = _RowKernel(kernel, text).write("blockIdx.x")
    write_riders(kernel, threads, text)
    return text.finish("row_kernel", threads, blocks)


def write_riders(host: FusedKernel, threads: int, text: KernelText) -> None:
    """The grid grows by their blocks, and they start from its end, so that they run beside the host's work."""
    for rider in host.riders:
        with text.block(""):
            _, blocks = _RowKernel(rider, text, threads).write("gridDim.x - 1 - blockIdx.x")
        text.extra_threads += blocks * threads


def _riding_geometry(length: Index, interleaved: bool, threads: int) -> _Geometry:
    is_short = isinstance(length, int) and length <= _MAX_UNROLLED_STEPS * WARP
    group = threads // WARP if interleaved else WARP if is_short else threads
    return _Geometry(group, threads // group, None, interleaved)


def _choose_geometry(length: Index, interleaved: bool, is_long: bool, case: Case) -> _Geometry:
    """`length` counts what a thread takes in one step, which is all its lanes."""
    if interleaved:
        return _Geometry(16 if example_of(length) > 64 else 4, WARP, None, interleaved=True)
    if isinstance(length, int):
        half = ceil_div(length, 2)
        group = 1 << (half - 1).bit_length() if half <= WARP else min(ceil_div(half, WARP) * WARP, _MAX_GROUP)
        steps = ceil_div(length, group)
    else:
        fitting = (bucket[1:] for bucket in _LENGTH_BUCKETS[is_long:] if case.has(at_most(length, bucket[0])))
        group, steps = next(fitting, (_MAX_GROUP, _MAX_UNROLLED_STEPS + 1))
    return _Geometry(group, _BLOCK // group if group <= WARP else 1, steps if steps <= _MAX_UNROLLED_STEPS else None)


class _TakeOutReductions(Rewriter):
    """Replaces each reduction by the name of its result, and lists them, inner ones first, over the same columns."""

    def __init__(self, reductions: Sequence[Reduction], columns: Sequence[Variable], text: KernelText) -> None:
        column = ravel([each.as_index() for each in columns], [each.extent for each in columns])
        super().__init__({variable: at for each in reductions for variable, at in positions(each.over, column).items()})
        self._text = text
        self.passes: dict[tuple[str, Scalar], Named] = {}

    def visit(self, node: Scalar) -> Scalar:
        if not isinstance(node, Reduction) or node.origin is None:
            return super().visit(node)
        work = node.combine, self.scalar(node.body)
        if work not in self.passes:
            self.passes[work] = Named(self._text.new_name("reduced"), node.dtype)
        return self.passes[work]


class _RowKernel:
    def __init__(self, kernel: FusedKernel, text: KernelText, host_threads: int | None = None) -> None:
        assert kernel.rows is not None
        self._kernel, self._text, self._printer = kernel, text, Printer(text)
        reductions = row_reductions(values_of(kernel.stores))
        columns = [variable for variable in kernel.variables if variable not in kernel.rows]
        has_columns = bool(columns)
        columns = columns or list(reductions[0].over)
        taken_out = _TakeOutReductions(reductions, columns, text)
        stores = rewrite_stores(kernel.stores, taken_out)
        self._row_stores = [store for store in stores if variables_of(store.position).isdisjoint(columns)]
        self._column_stores = [store for store in stores if not variables_of(store.position).isdisjoint(columns)]
        self._passes = taken_out.passes

        self._rows = [variable for variable in kernel.loop_order if variable in kernel.rows]
        strides = main_strides([body for _, body in self._passes], [*self._rows, *columns])
        self._columns = sorted(columns, key=lambda column: -strides.get(column, 0))
        if has_columns:
            self._columns = [variable for variable in kernel.loop_order if variable not in kernel.rows]
        innermost_row = self._rows[-1] if self._rows else None
        interleaved = innermost_row is not None and strides.get(innermost_row) == 1
        interleaved = interleaved and strides.get(self._columns[-1]) != 1 and example_of(self._rows[-1].extent) >= 8

        length = multiply_all(column.extent for column in columns)
        self._lanes = 1 if interleaved or host_threads else lane_count(self._printer, kernel.stores, length, _LONG_ROW)
        self._length = floor_divide(length, self._lanes)
        is_long = length in self._printer.known_divisors  # and so beyond the first bucket, even with the most lanes
        if host_threads:
            self._geometry = _riding_geometry(length, interleaved, host_threads)
        else:
            self._geometry = _choose_geometry(self._length, interleaved, is_long, text.case)
        self._row = Variable(multiply_all(variable.extent for variable in self._rows))
        self._unrolled: list[tuple[list[Rewriter], str | None]] = []

    def write(self, block: str) -> tuple[int, Index]:
        """Returns the threads of a block, and how many blocks would do all the work at once."""
        text, printer, geometry = self._text, self._printer, self._geometry
        text.headers.append("row_reduce.cuh")
        rows, per_block = printer.index(self._row.extent), geometry.rows_per_block
        text.line(f"using Group = RowGroup<{geometry.group}, {per_block}, {str(geometry.interleaved).lower()}>;")
        loop = f"for (index_t first = index_t({block}) * {per_block}; first < {rows}; first += gridDim.x * {per_block})"
        with printer.scope(loop):
            # Threads beyond the last row repeat it, since every thread must reach the shuffles and barriers.
            text.line(f"const bool has_row = first + Group::row() < {rows};")
            text.line(
                f"const index_t {printer.name_variable(self._row)} = has_row ? first + Group::row() : {rows} - 1;"
            )
            self._unrolled = [self._declare_step(step) for step in range(geometry.steps or 0)]
            for (combine, body), result in self._passes.items():
                self._reduce(combine, body, result)
            self._store()
        return geometry.group * per_block, floor_divide(self._row.extent + per_block - 1, per_block)

    def _at(self, column: Index) -> list[Rewriter]:
        row = positions(self._rows, self._row.as_index())
        return [Rewriter(row | positions(self._columns, column * self._lanes + lane)) for lane in range(self._lanes)]

    def _declare_step(self, step: int) -> tuple[list[Rewriter], str | None]:
        column, group = Variable(self._length), self._geometry.group
        name, wanted = self._printer.name_variable(column), f"Group::member() + {step * group}"
        if isinstance(self._length, int) and (step + 1) * group <= self._length:
            self._text.line(f"const index_t {name} = {wanted};")
            return self._at(column.as_index()), None
        self._text.line(f"const bool has_{name} = {wanted} < {self._printer.index(self._length)};")
        self._text.line(f"const index_t {name} = has_{name} ? {wanted} : 0;")
        return self._at(column.as_index()), f"has_{name}"

    def _steps(self) -> Iterator[tuple[list[Rewriter], str | None]]:
        """The lanes of each of this thread's steps along the row, and the condition under which it takes the step."""
        if self._unrolled:
            yield from self._unrolled
            return
        column = Variable(self._length)
        at, end = self._printer.name_variable(column), self._printer.index(self._length)
        with self._printer.scope(f"for (index_t {at} = Group::member(); {at} < {end}; {at} += {self._geometry.group})"):
            yield self._at(column.as_index()), None

    def _reduce(self, combine: str, body: Scalar, result: Named) -> None:
        total = self._printer.accumulator(combine, result.dtype)
        for lanes, condition in self._steps():
            self._printer.accumulate(total, combine, [lane.scalar(body) for lane in lanes], condition)
        element = c_type(result.dtype)
        function = (
            f"[]({element} a, {element} b) -> {element} {{ return {PRIMITIVES[combine].code.format('a', 'b')}; }}"
        )
        self._text.line(f"const {element} {result.name} = Group::reduce({total}, {function});")

    def _store(self) -> None:
        if self._row_stores:
            self._printer.store([rewrite_stores(self._row_stores, self._at(0)[0])], "has_row && Group::member() == 0")
        for lanes, condition in self._steps() if self._column_stores else ():
            stores = [rewrite_stores(self._column_stores, lane) for lane in lanes]
            self._printer.store(stores, f"has_row && {condition}" if condition else "has_row")
