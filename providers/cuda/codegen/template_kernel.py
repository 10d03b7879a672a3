"""The entry point of a kernel written by hand: it builds the arguments and calls the header's function."""

from collections.abc import Sequence

from onnx_gpu.providers.cuda.codegen.kernel_text import Kernel, KernelText
from onnx_gpu.providers.cuda.codegen.printer import SUPPLIED_NAME, Printer
from onnx_gpu.providers.cuda.fusion.kernels import Argument, ElementFunction, Pointer, TemplateKernel
from onnx_gpu.providers.cuda.sizes.polynomial import Index, multiply_all, plain
from onnx_gpu.providers.cuda.values.element_types import c_type
from onnx_gpu.providers.cuda.values.scalars import Scalar


def write_entry_point(kernel: TemplateKernel, text: KernelText) -> Kernel:
    text.headers.append(kernel.header)
    write_call(kernel.function, kernel.arguments, text)
    name = kernel.function.partition("<")[0] + "_kernel"
    return text.finish(name, kernel.threads, plain(kernel.blocks), kernel.nodes, kernel.shared_bytes)


def write_call(function: str, arguments: Sequence[Argument | Index], text: KernelText) -> None:
    printer = Printer(text)
    text.line(f"{function}({', '.join([_argument(argument, printer) for argument in arguments])});")


def _argument(argument: Argument | Index, printer: Printer) -> str:
    if isinstance(argument, ElementFunction):
        return _element_function(argument, printer)
    if isinstance(argument, Pointer):
        assert argument.tensor.view is not None
        return printer.text.pointer(argument.tensor.view.buffer, read=argument.read, written=argument.written)
    if isinstance(argument, Scalar):
        return printer.values([argument])[0]
    size = plain(argument)  # type: ignore[arg-type]
    printer.text.must_index(size)
    return f"index_t({size})" if isinstance(size, int) else printer.index(size)


def _element_function(function: ElementFunction, printer: Printer) -> str:
    name = printer.text.new_name("element")
    printer.text.must_index(multiply_all(variable.extent for variable in function.variables if variable))
    indices = [
        f"index_t {printer.name_variable(variable)}" if variable else "index_t" for variable in function.variables
    ]
    if function.supplied is not None:
        indices.append(f"{c_type(function.supplied.dtype)} {SUPPLIED_NAME}")
    with printer.scope(f"const auto {name} = [&]({', '.join(indices)}) -> {c_type(function.value.dtype)}", "};"):
        (value,) = printer.values([function.value])
        printer.text.line(f"return {value};")
    return name
