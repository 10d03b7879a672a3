"""Lays out a kernel's variables and assembles its C file. Registers become locals, and branches `goto`."""

from tests.emulator.faults import UnsupportedPtx
from tests.emulator.ptx import control, floats, integers, movement  # noqa: F401 (they register their rules)
from tests.emulator.ptx.rules import emit_instruction
from tests.emulator.ptx.scope import Scope, c_name, literal_bits
from tests.emulator.ptx.syntax import (
    Function,
    Instruction,
    JumpTable,
    Label,
    Registers,
    Statement,
    Variable,
    bit_width,
    parse,
)


class _Layout:
    """Places arrays with gaps between them, so that an overrun lands in none."""

    def __init__(self, gap: int) -> None:
        self._gap = gap
        self.slots: list[str] = []
        self.nbytes = 0

    def place(self, variable: Variable) -> int:
        # Aligned as declared and no better, so that luck hides no misaligned access.
        offset = (self.nbytes // self._gap + 2) * self._gap + variable.alignment % self._gap
        self.slots.append(f"{{{offset},{variable.nbytes}}},")
        self.nbytes = offset + variable.nbytes
        return offset


class _Translation:
    def __init__(self, callable_functions: set[str]) -> None:
        self.scope = Scope(callable_functions)
        self.shared = _Layout(gap=1024)
        self.local = _Layout(gap=32)
        self.tables: list[str] = []

    def declare(self, variable: Variable) -> str:
        name, addresses = c_name(variable.name), self.scope.addresses
        if variable.space == "shared":
            addresses[variable.name] = (
                "DYNAMIC_SHARED_OFFSET" if variable.is_extern else str(self.shared.place(variable))
            )
            return ""
        if variable.space == "local":
            # One slot for each thread and declaration, so a function that recurses must have no local memory.
            addresses[variable.name] = f"(u64)(emu_position.local_memory+{self.local.place(variable)})"
            return ""
        addresses[variable.name] = f"(u64){name}"
        array = f"u{bit_width(variable.type)} {name}[{variable.count}] __attribute__((aligned({variable.alignment})))"
        if variable.space == "param":
            return f"{array};"
        values = [literal_bits(text) for text in variable.values]
        if None in values:
            raise UnsupportedPtx(f"the initial value of {variable.name} is not made of numbers")
        self.tables.append(f"{{{name},{variable.nbytes}}},")
        return f"static {array}={{{','.join(f'{value}ull' for value in values) or 0}}};"

    def function(self, function: Function) -> str:
        with self.scope.nested():
            for number, parameter in enumerate(function.parameters):
                self.scope.addresses[parameter.name] = f"(u64)parameters[{number}]"
            return f"{_prototype(function)}{{u32 carry=0;\n{self.statement(function.body)}}}"

    def statement(self, statement: Statement) -> str:
        match statement:
            case Instruction():
                return emit_instruction(statement, self.scope)
            case Label(name):
                return f"{c_name(name)}:;"
            case JumpTable(name, labels):
                self.scope.jump_tables[name] = labels
                return ""
            case Registers(ptx_type, names):
                self.scope.register_widths.update(dict.fromkeys(names, bit_width(ptx_type)))
                return f"Register{bit_width(ptx_type)} {','.join(map(c_name, names))};"
            case Variable():
                return self.declare(statement)
            case _:
                with self.scope.nested():
                    return "{" + "\n".join(map(self.statement, statement)) + "}"


def translate(ptx: str, kernel_name: str) -> str:
    """C source that exports the kernel as `emu_kernel`, a `Kernel` of `native/kernel.h`."""
    module = parse(ptx)
    functions = [function for function in module.functions if not function.is_kernel or function.name == kernel_name]
    translation = _Translation({function.name for function in functions if not function.is_kernel})
    variables = [translation.declare(variable) for variable in module.variables]
    bodies = [translation.function(function) for function in functions]
    scope = translation.scope
    return "\n".join(
        [
            '#include "kernel.h"',
            f"static Site sites[{scope.access_sites + 1}];",
            *scope.float_constants.values(),
            *variables,
            *(f"{_prototype(function)};" for function in functions),
            *bodies,
            f"static Slot shared_arrays[]={{{''.join(translation.shared.slots)}{{0,0}}}};",
            f"static Slot local_arrays[]={{{''.join(translation.local.slots)}{{0,0}}}};",
            f"static Table tables[]={{{''.join(translation.tables)}{{0,0}}}};",
            f"Kernel emu_kernel={{{c_name(kernel_name)},sites,{scope.access_sites},"
            f"shared_arrays,local_arrays,{translation.local.nbytes},tables}};\n",
        ]
    )


def _prototype(function: Function) -> str:
    return f"static void {c_name(function.name)}(void **parameters)"
