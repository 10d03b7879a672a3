"""What PTX names mean in C, and how operands are read and written.

A register is a C union of its width, so one that is declared `.b32` can be read as `r.f32` or `r.s32`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tests.emulator.faults import UnsupportedPtx
from tests.emulator.ptx.syntax import bit_width

HALF_TYPES = ("f16", "bf16")

_FLOAT_BITS = re.compile(r"0[fFdD]([0-9A-Fa-f]{8}|[0-9A-Fa-f]{16})")
_INTEGER = re.compile(r"(-?(?:0[xX][0-9A-Fa-f]+|\d+))U?")
_SPECIAL_REGISTERS = {
    "WARP_SZ": "32",
    "%laneid": "emu_position.lane",
    "%lanemask_lt": "((1u<<emu_position.lane)-1)",
} | {
    f"%{register}.{axis}": f"emu_position.{member}.{axis}"
    for register, member in {"tid": "thread", "ntid": "block_size", "ctaid": "block", "nctaid": "grid_size"}.items()
    for axis in "xyz"
}


def is_float(ptx_type: str) -> bool:
    return ptx_type in ("f32", "f64", *HALF_TYPES)


def as_bits(ptx_type: str) -> str:
    """The type in which to move a value: floats go as integers, so that no NaN is changed on the way."""
    return f"u{bit_width(ptx_type)}" if is_float(ptx_type) or ptx_type[0] == "b" else ptx_type


def c_type(ptx_type: str) -> str:
    return f"u{ptx_type[1:]}" if ptx_type[0] == "b" else ptx_type


def c_name(name: str) -> str:
    return "v" + name.replace("%", "R").replace("$", "S")


def literal_bits(text: str) -> int | None:
    if match := _FLOAT_BITS.fullmatch(text):
        return int(match[1], 16)
    if match := _INTEGER.fullmatch(text):
        return int(match[1], 0) % 2**64
    return None


class Scope:
    def __init__(self, callable_functions: set[str]) -> None:
        self.callable_functions = callable_functions
        self.register_widths: dict[str, int] = {}
        self.addresses: dict[str, str] = {}  # of variables, as C expressions
        self.jump_tables: dict[str, list[str]] = {}
        self.float_constants: dict[str, str] = {}  # C definitions, by name
        self.access_sites = 0

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer = self.register_widths, self.addresses
        self.register_widths, self.addresses = dict(self.register_widths), dict(self.addresses)
        yield
        self.register_widths, self.addresses = outer

    def read(self, operand: str, ptx_type: str) -> str:
        """`operand` as a C value. A 16-bit float is widened to f32."""
        if ptx_type == "pred":
            return self._read_predicate(operand)
        if ptx_type in HALF_TYPES:
            return f"emu_from_{ptx_type}({self.read(operand, 'u16')})"
        wanted = c_type(ptx_type)
        if width := self.register_widths.get(operand):
            if width == bit_width(ptx_type):
                return f"{c_name(operand)}.{wanted}"
            return f"(({wanted}){c_name(operand)}.u{width})"
        if is_float(ptx_type):
            return self._float_constant(operand, ptx_type)
        if (bits := literal_bits(operand)) is not None:
            return f"(({wanted}){bits % 2 ** bit_width(ptx_type):#x}ull)"
        if expression := self.addresses.get(operand) or _SPECIAL_REGISTERS.get(operand):
            return f"(({wanted}){expression})"
        raise UnsupportedPtx(f"unknown operand {operand}")

    def write(self, operand: str, ptx_type: str, value: str) -> str:
        """A C statement that stores `value`. A narrow integer is extended by its sign to fill the register."""
        if operand == "_":
            return ""
        if operand not in self.register_widths:
            raise UnsupportedPtx(f"unknown destination {operand}")
        register, width = c_name(operand), self.register_widths[operand]
        if ptx_type == "pred":
            return f"{register}.u32=({value})!=0;"
        if ptx_type in HALF_TYPES:
            return f"{register}.u{width}=emu_{ptx_type}_from_f64({value});"
        if width == bit_width(ptx_type):
            return f"{register}.{c_type(ptx_type)}={value};"
        return f"{register}.u{width}=({c_type(ptx_type)})({value});"

    def pointer(self, operand: str, shared: bool) -> str:
        """`[base+offset]` as a C pointer. Shared addresses are offsets, and all others are the host's own."""
        base, _, offset = "".join(operand[1:-1].split()).partition("+")
        if shared:
            return f"(emu_shared+(u32)({self.read(base, 'u32')}+{offset or 0}))"
        return f"((u8*){self.read(base, 'u64')}+{offset or 0})"

    def new_access_site(self) -> int:
        self.access_sites += 1
        return self.access_sites - 1

    def _read_predicate(self, operand: str) -> str:
        if operand.startswith("!"):
            return f"(!{self._read_predicate(operand[1:])})"
        return f"{c_name(operand)}.u32" if operand in self.register_widths else f"({self.read(operand, 'u32')}!=0)"

    def _float_constant(self, operand: str, ptx_type: str) -> str:
        """C has no literal for a NaN or an infinity, so every float constant is defined by its bits."""
        match = _FLOAT_BITS.fullmatch(operand)
        if not match or 4 * len(match[1]) != bit_width(ptx_type):
            raise UnsupportedPtx(f"unknown .{ptx_type} operand {operand}")
        name = f"k{match[1]}"
        self.float_constants[name] = f"static const Register{bit_width(ptx_type)} {name}={{0x{match[1]}ull}};"
        return f"{name}.{ptx_type}"
