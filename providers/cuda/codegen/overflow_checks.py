"""The calls of `overflow.cuh` that `planning/overflow.py` adds to a plan."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_gpu.providers.cuda.codegen.kernel_text import Kernel, KernelText
from onnx_gpu.providers.cuda.codegen.printer import Printer
from onnx_gpu.providers.cuda.codegen.template_kernel import write_call
from onnx_gpu.providers.cuda.fusion.kernels import ElementFunction
from onnx_gpu.providers.cuda.sizes.division import floor_divide
from onnx_gpu.providers.cuda.sizes.polynomial import Index
from onnx_gpu.providers.cuda.target import VECTOR_BYTES
from onnx_gpu.providers.cuda.values.memory import Buffer

_THREADS = 256


class Probe(NamedTuple):
    """The arguments of `probe_rows`."""

    result: ElementFunction
    operand: ElementFunction
    rows: Index
    columns: Index
    depth: Index
    nbytes: Index  # of the result
    nodes: tuple[ir.Node, ...]


class Scan(NamedTuple):
    """A look at every element of a buffer."""

    buffer: Buffer
    nodes: tuple[ir.Node, ...]

    @property
    def nbytes(self) -> Index:
        return self.buffer.nbytes


def write_probes(probes: Sequence[Probe | Scan], text: KernelText) -> None:
    """At the start of any kernel, which gains a thread for each row."""
    for probe in probes:
        start = text.extra_threads
        if isinstance(probe, Probe):
            write_call("probe_rows", (probe.result, probe.operand, probe.rows, probe.columns, probe.depth, start), text)
            text.extra_threads = start + probe.rows
        else:
            data = text.pointer(probe.buffer, read=True, written=False)
            text.must_index(start)
            sizes = ", ".join(map(Printer(text).index, (probe.buffer.size, start)))
            text.line(f"scan_whole({text.watch()}, {data}, {sizes});")
            text.extra_threads = start + floor_divide(probe.nbytes, VECTOR_BYTES)


def write_probe_kernel(probes: Sequence[Probe | Scan], text: KernelText) -> Kernel:
    write_probes(probes, text)
    return text.finish("overflow_probe_kernel", _THREADS, 0)


def write_saturation(buffer: Buffer, text: KernelText) -> Kernel:
    data = text.pointer(buffer, read=True, written=True)
    text.line(f"saturate_overflows({text.watch()}, {data}, {Printer(text).index(buffer.size)});")
    text.extra_threads = buffer.size
    return text.finish("saturate_overflows_kernel", _THREADS, 0)
