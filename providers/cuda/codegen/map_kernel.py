"""Map kernels, in which each element is computed on its own."""

from onnx_gpu.providers.cuda.codegen.kernel_text import Kernel, KernelText
from onnx_gpu.providers.cuda.codegen.lanes import lane_count, positions, rewrite_stores
from onnx_gpu.providers.cuda.codegen.printer import Printer
from onnx_gpu.providers.cuda.fusion.kernels import FusedKernel
from onnx_gpu.providers.cuda.sizes.division import floor_divide
from onnx_gpu.providers.cuda.sizes.polynomial import Variable, multiply_all
from onnx_gpu.providers.cuda.values.rewrite import Rewriter

_THREADS = 256
_LARGE_MAP = 1 << 16


def write_map_kernel(kernel: FusedKernel, text: KernelText) -> Kernel:
    printer = Printer(text)
    elements = multiply_all(variable.extent for variable in kernel.variables)
    lanes = lane_count(printer, kernel.stores, elements, worth_a_guard=_LARGE_MAP)
    group = Variable(floor_divide(elements, lanes))
    at = printer.name_variable(group)
    with printer.scope(f"for (index_t {at} = first_thread(); {at} < {printer.index(group.extent)}; {at} += threads())"):
        rewriters = [Rewriter(positions(kernel.loop_order, group.as_index() * lanes + lane)) for lane in range(lanes)]
        printer.store([rewrite_stores(kernel.stores, rewriter) for rewriter in rewriters])
    return text.finish("map_kernel", _THREADS, floor_divide(group.extent + _THREADS - 1, _THREADS), kernel.nodes)
