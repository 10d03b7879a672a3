"""The calls of `overflow.cuh` that `planning/overflow.py` adds to a plan."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_gpu.providers.cuda.codegen.kernel_text import Kernel, KernelText
from onnx_gpu.providers.cuda.codegen.printer import Printer
from onnx_gpu.providers.cuda.codegen.template_kernel import write_call
from onnx_gpu.providers.cuda.fusion.kernels import ElementFunction
from onnx_gpu.providers.cuda.sizes.polynomial import Index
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


class Saturation(NamedTuple):
    buffer: Buffer
    nodes: tuple[ir.Node, ...]


def write_probes(probes: Sequence[Probe], text: KernelText) -> None:
    """At the start of any kernel, which gains a thread for each row."""
    for probe in probes:
        start = text.extra_threads
        write_call("probe_rows", (probe.result, probe.operand, probe.rows, probe.columns, probe.depth, start), text)
        text.extra_threads = start + probe.rows


def write_probe_kernel(probes: Sequence[Probe], text: KernelText) -> Kernel:
    write_probes(probes, text)
    return text.finish("overflow_probe_kernel", _THREADS, 0, [probe.nodes[0] for probe in probes])


def write_saturation(saturation: Saturation, text: KernelText) -> Kernel:
    buffer = saturation.buffer
    data = text.pointer(buffer, read=True, written=True)
    text.line(f"saturate_overflows({text.watch()}, {data}, {Printer(text).index(buffer.size)});")
    text.extra_threads = buffer.size
    return text.finish("saturate_overflows_kernel", _THREADS, 0, saturation.nodes)
