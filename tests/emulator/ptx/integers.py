"""Integer, bit and predicate arithmetic."""

from tests.emulator.ptx.rules import INTEGERS, rule, sources
from tests.emulator.ptx.scope import Scope
from tests.emulator.ptx.syntax import Instruction, bit_width

_FORMULAS = {
    "add": "{0}+{1}",
    "sub": "{0}-{1}",
    "neg": "-{0}",
    "abs": "{0}<0?-{0}:{0}",
    "min": "{0}<{1}?{0}:{1}",
    "max": "{0}>{1}?{0}:{1}",
    "and": "{0}&{1}",
    "or": "{0}|{1}",
    "xor": "{0}^{1}",
    "not": "~{0}",
    "prmt": "emu_permute_bytes({0},{1},{2})",
    "lop3": "emu_look_up_bits({0},{1},{2},{3})",
}


@rule("not", types="pred")
def _negate_predicate(instruction: Instruction, scope: Scope) -> str:
    return scope.write(instruction.operands[0], "pred", "!" + scope.read(instruction.operands[1], "pred"))


@rule(" ".join(_FORMULAS), types=f"{INTEGERS} pred")
def _formula(instruction: Instruction, scope: Scope) -> str:
    value = _FORMULAS[instruction.opcode].format(*sources(instruction, scope))
    return scope.write(instruction.operands[0], instruction.types[0], value)


@rule("mul mad", modifiers="lo hi wide", types=INTEGERS)
def _multiply(instruction: Instruction, scope: Scope) -> str:
    result_type, value = _product(instruction, scope)
    if instruction.opcode == "mad":
        value += "+" + scope.read(instruction.operands[3], result_type)
    return scope.write(instruction.operands[0], result_type, value)


@rule("add addc sub subc mad madc", modifiers="cc lo hi", types=INTEGERS)
def _with_carry(instruction: Instruction, scope: Scope) -> str:
    """A trailing `c` takes the carry in, and `.cc` puts it out."""
    unsigned = f"u{bit_width(instruction.types[0])}"
    values = sources(instruction, scope)
    left = _product(instruction, scope)[1] if instruction.opcode.startswith("mad") else values[0]
    if instruction.opcode.startswith("sub"):
        total, carry = "left-right-carried", "left<right||(carried&&left==right)"
    else:
        total, carry = "left+right+carried", "total<left||(carried&&total==left)"
    carried = "carry" if instruction.opcode.endswith("c") else "0"
    return (
        f"{{{unsigned} left={left},right={values[-1]},carried={carried},total={total};"
        f"{f'carry={carry};' if 'cc' in instruction.modifiers else ''}"
        f"{scope.write(instruction.operands[0], unsigned, 'total')}}}"
    )


def _product(instruction: Instruction, scope: Scope) -> tuple[str, str]:
    """The type and value of the first two sources' product."""
    ptx_type = instruction.types[0]
    sign, width = ptx_type[0], bit_width(ptx_type)
    left, right = (scope.read(operand, ptx_type) for operand in instruction.operands[1:3])
    if "wide" in instruction.modifiers:
        wide = f"{sign}{2 * width}"
        return wide, f"({wide}){left}*({wide}){right}"
    if "lo" in instruction.modifiers:
        return ptx_type, f"{left}*{right}"
    if width == 64:
        return ptx_type, f"emu_multiply_high_{ptx_type}({left},{right})"
    return ptx_type, f"(({sign}64){left}*({sign}64){right}>>{width})"


@rule("dp4a dp2a", modifiers="lo hi", types="s32 u32")
def _dot_product(instruction: Instruction, scope: Scope) -> str:
    """Four bytes or two halves of `a`, times as many bytes of `b`. The two types say which of them are signed."""
    a, b, addend = (scope.read(operand, "u32") for operand in instruction.operands[1:])
    count, first_byte = int(instruction.opcode[2]), 2 * ("hi" in instruction.modifiers)
    a_part, b_byte = f"{instruction.types[0][0]}{32 // count}", f"{instruction.types[1][0]}8"
    products = [f"({a_part})({a}>>{at * 32 // count})*({b_byte})({b}>>{8 * (first_byte + at)})" for at in range(count)]
    return scope.write(instruction.operands[0], "u32", "+".join([addend, *products]))


@rule("div rem", types=INTEGERS)
def _divide(instruction: Instruction, scope: Scope) -> str:
    """The host traps on a zero divisor and on the lowest value over -1. A GPU gives some value and goes on."""
    left, right = sources(instruction, scope)
    value, over_minus_one = (f"{left}/{right}", f"-{left}") if instruction.opcode == "div" else (f"{left}%{right}", "0")
    if instruction.types[0][0] == "s":
        value = f"{right}==-1?{over_minus_one}:{value}"
    return scope.write(instruction.operands[0], instruction.types[0], f"{right}==0?~0ull:{value}")


@rule("shl shr", types=INTEGERS)
def _shift(instruction: Instruction, scope: Scope) -> str:
    """Unlike C, PTX clamps the count."""
    ptx_type = instruction.types[0]
    width, value = bit_width(ptx_type), scope.read(instruction.operands[1], ptx_type)
    count = scope.read(instruction.operands[2], "u32")
    operator = "<<" if instruction.opcode == "shl" else ">>"
    all_out = f"{value}>>{width - 1}" if operator == ">>" and ptx_type[0] == "s" else "0"
    return scope.write(instruction.operands[0], ptx_type, f"{count}>={width}?{all_out}:{value}{operator}{count}")


@rule("shf", modifiers="l r wrap clamp", types="b32")
def _funnel_shift(instruction: Instruction, scope: Scope) -> str:
    low, high, count = sources(instruction, scope)
    count = f"({count}&31)" if "wrap" in instruction.modifiers else f"({count}<32?{count}:32)"
    shift = f"<<{count}>>32" if "l" in instruction.modifiers else f">>{count}"
    return scope.write(instruction.operands[0], "u32", f"((u64){high}<<32|{low}){shift}")


@rule("bfe", types="u32 u64 s32 s64")
def _extract_field(instruction: Instruction, scope: Scope) -> str:
    ptx_type = instruction.types[0]
    value, start, length = sources(instruction, scope)
    field = f"emu_extract_field({value},{start},{length},{int(ptx_type[0] == 's')})"
    return scope.write(instruction.operands[0], ptx_type, field)


@rule("bfi", types="b32 b64")
def _insert_field(instruction: Instruction, scope: Scope) -> str:
    arguments = ",".join(sources(instruction, scope))
    return scope.write(instruction.operands[0], instruction.types[0], f"emu_insert_field({arguments})")


@rule("brev", types="b32 b64")
def _reverse_bits(instruction: Instruction, scope: Scope) -> str:
    ptx_type, (value,) = instruction.types[0], sources(instruction, scope)
    return scope.write(instruction.operands[0], ptx_type, f"emu_reverse_bits({value})>>{64 - bit_width(ptx_type)}")


@rule("popc clz", types="b32 b64")
def _count_bits(instruction: Instruction, scope: Scope) -> str:
    width, (value,) = bit_width(instruction.types[0]), sources(instruction, scope)
    count = f"emu_count_ones({value})" if instruction.opcode == "popc" else f"{width}-emu_bit_length({value})"
    return scope.write(instruction.operands[0], "u32", count)


@rule("bfind", modifiers="shiftamt", types="u32 u64")
def _find_top_bit(instruction: Instruction, scope: Scope) -> str:
    width, (value,) = bit_width(instruction.types[0]), sources(instruction, scope)
    length = f"emu_bit_length({value})"
    found = f"{width}-{length}" if "shiftamt" in instruction.modifiers else f"{length}-1"
    return scope.write(instruction.operands[0], "u32", f"{value}?{found}:~0u")
