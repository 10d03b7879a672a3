"""Floating-point arithmetic, comparisons and conversions. `.approx` instructions are computed precisely."""

from tests.emulator.ptx.rules import FLOATS, INTEGERS, rule, sources, unsupported
from tests.emulator.ptx.scope import HALF_TYPES, Scope, is_float
from tests.emulator.ptx.syntax import Instruction, bit_width

# `{f}` is the suffix of C's single-precision functions.
_FORMULAS = {
    "add": "{0}+{1}",
    "sub": "{0}-{1}",
    "mul": "{0}*{1}",
    "div": "{0}/{1}",
    "rcp": "1/{0}",
    "fma": "MATH(fma{f})({0},{1},{2})",
    "sqrt": "MATH(sqrt{f})({0})",
    "rsqrt": "1/MATH(sqrt)({0})",
    "ex2": "MATH(exp2{f})({0})",
    "lg2": "MATH(log2{f})({0})",
    "sin": "MATH(sin{f})({0})",
    "cos": "MATH(cos{f})({0})",
    "tanh": "MATH(tanh{f})({0})",
    "abs": "MATH(fabs{f})({0})",
    "copysign": "MATH(copysign{f})({1},{0})",
}
_DIRECTED_ROUNDINGS = {"rm": "ROUND_DOWN", "rp": "ROUND_UP", "rz": "ROUND_TO_ZERO"}
_INTEGER_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_COMPARISONS = {
    "eq": "{0}=={1}",
    "lt": "{0}<{1}",
    "le": "{0}<={1}",
    "gt": "{0}>{1}",
    "ge": "{0}>={1}",
    "lo": "{0}<{1}",
    "ls": "{0}<={1}",
    "hi": "{0}>{1}",
    "hs": "{0}>={1}",
    "ltu": "!({0}>={1})",
    "leu": "!({0}>{1})",
    "gtu": "!({0}<={1})",
    "geu": "!({0}<{1})",
    "ne": "{0}<{1}||{0}>{1}",
    "equ": "!({0}<{1}||{0}>{1})",
    "neu": "{0}!={1}",
    "num": "{0}=={0}&&{1}=={1}",
    "nan": "{0}!={0}||{1}!={1}",
}
_COMBINATIONS = {"and": "&", "or": "|", "xor": "^"}


@rule(" ".join(_FORMULAS), modifiers="rn approx full ftz sat", types=FLOATS)
def _formula(instruction: Instruction, scope: Scope) -> str:
    suffix = "f" if instruction.types[0] == "f32" else ""
    return _finish(instruction, scope, _FORMULAS[instruction.opcode].format(*_inputs(instruction, scope), f=suffix))


@rule("add sub mul fma", modifiers="rm rp rz ftz sat", types="f32 f64")
def _directed(instruction: Instruction, scope: Scope) -> str:
    rounding = _rounding(instruction)
    a, b, *rest = _inputs(instruction, scope)
    if instruction.opcode == "mul":
        # The zero that leaves the sign of a zero product alone depends on the rounding.
        arguments = [a, b, scope.read("0f00000000" if rounding == "ROUND_DOWN" else "0f80000000", "f32")]
    else:
        arguments = {"add": [a, "1", b], "sub": [b, "-1", a], "fma": [a, b, *rest]}[instruction.opcode]
    return _finish(instruction, scope, f"emu_fma_{instruction.types[0]}({rounding},{','.join(arguments)})")


@rule("fma", modifiers="rn", types="f16x2 bf16x2")
def _fma_of_pairs(instruction: Instruction, scope: Scope) -> str:
    half, words = (
        instruction.types[0].removesuffix("x2"),
        [scope.read(each, "u32") for each in instruction.operands[1:]],
    )

    def element(shift: int) -> str:
        values = ",".join(f"emu_from_{half}({word}>>{shift})" for word in words)
        return f"(u32)emu_{half}_from_f64(MATH(fma)({values}))<<{shift}"

    return scope.write(instruction.operands[0], "u32", f"{element(0)}|{element(16)}")


@rule("neg", modifiers="ftz", types=FLOATS)
def _negate(instruction: Instruction, scope: Scope) -> str:
    return _finish(instruction, scope, f"{_inputs(instruction, scope)[0]}*-1")  # tcc's `-x` loses the sign of a zero


@rule("min max", modifiers="ftz NaN", types=FLOATS)
def _extreme(instruction: Instruction, scope: Scope) -> str:
    if len(instruction.operands) != 3:
        raise unsupported(instruction)
    a, b = _inputs(instruction, scope)
    value = f"emu_{instruction.opcode}({a},{b})"
    return _finish(
        instruction, scope, f"{a}!={a}?{a}:{b}!={b}?{b}:{value}" if "NaN" in instruction.modifiers else value
    )


@rule("testp", modifiers="finite infinite number notanumber", types="f32 f64")
def _classify(instruction: Instruction, scope: Scope) -> str:
    tests = {"finite": "{0}-{0}==0", "infinite": "{0}=={0}&&{0}-{0}!=0", "number": "{0}=={0}", "notanumber": "{0}!={0}"}
    (kind,) = instruction.modifiers
    return scope.write(instruction.operands[0], "pred", tests[kind].format(*sources(instruction, scope)))


@rule("setp", modifiers=" ".join([*_COMPARISONS, *_COMBINATIONS, "ftz"]), types=f"{INTEGERS} {FLOATS}")
def _compare(instruction: Instruction, scope: Scope) -> str:
    (comparison,) = instruction.modifiers.intersection(_COMPARISONS)
    ptx_type = instruction.types[0]
    a, b = (_flushed(instruction, scope.read(operand, ptx_type), ptx_type) for operand in instruction.operands[1:3])
    holds = _COMPARISONS[comparison].format(a, b) if is_float(ptx_type) or comparison != "ne" else f"{a}!={b}"
    if combination := instruction.modifiers.intersection(_COMBINATIONS):
        holds = f"({holds}){_COMBINATIONS[min(combination)]}{scope.read(instruction.operands[3], 'pred')}"
    return scope.write(instruction.operands[0], "pred", holds)


@rule("cvt", modifiers="sat", types=INTEGERS)
def _convert_integer(instruction: Instruction, scope: Scope) -> str:
    (target, source), (value,) = instruction.types, sources(instruction, scope)
    if "sat" in instruction.modifiers:
        (lowest, highest), (source_lowest, source_highest) = _limits(target), _limits(source)
        too_low = f"{value}<{lowest}ll?{lowest}ll:" if lowest > source_lowest else ""
        too_high = f"{value}>({source}){highest}ull?{highest}ll:" if highest < source_highest else ""
        value = too_low + too_high + value
    return scope.write(instruction.operands[0], target, value)


@rule("cvt", modifiers="rn rm rp rz rni rzi rmi rpi ftz sat", types=f"{INTEGERS} {FLOATS}")
def _convert(instruction: Instruction, scope: Scope) -> str:
    (target, source), result = instruction.types, instruction.operands[0]
    value = _flushed(instruction, scope.read(instruction.operands[1], source), source)
    for modifier in instruction.modifiers.intersection(_INTEGER_ROUNDINGS):
        value = f"MATH({_INTEGER_ROUNDINGS[modifier]}{'' if source == 'f64' else 'f'})({value})"
    if not is_float(target):
        # NaN gives 0, or the top bit alone if either side is 64 bits wide.
        nan = 1 << bit_width(target) - 1 if 64 in (bit_width(source), bit_width(target)) else 0
        return scope.write(result, target, f"emu_saturate_{target[0]}({value},{bit_width(target)},{nan}ull)")
    rounding = _rounding(instruction)
    if target in HALF_TYPES:
        if rounding != "ROUND_NEAREST":
            raise unsupported(instruction)
        if source == "f32" and "sat" not in instruction.modifiers:
            return scope.write(result, "u16", f"emu_{target}_from_f32({value})")
        if not is_float(source):
            value = f"emu_f32_from_integer(ROUND_TO_ODD,{value},{int(source[0] == 's')})"
    elif not is_float(source):
        value = f"emu_{target}_from_integer({rounding},{value},{int(source[0] == 's')})"
    elif (target, source) == ("f32", "f64") and rounding != "ROUND_NEAREST":
        value = f"emu_f32_from_f64({rounding},{value})"
    return _finish(instruction, scope, value)


@rule("cvt", modifiers="rn", types="f16x2 bf16x2 f32")
def _convert_pair(instruction: Instruction, scope: Scope) -> str:
    half = instruction.types[0].removesuffix("x2")
    high, low = (f"emu_{half}_from_f32({value})" for value in sources(instruction, scope))
    return scope.write(instruction.operands[0], "u32", f"(u32){high}<<16|{low}")


@rule("cvt", modifiers="rna", types="tf32 f32")
def _convert_to_tf32(instruction: Instruction, scope: Scope) -> str:
    """Ties go away from zero."""
    value, bits = (scope.read(instruction.operands[1], ptx_type) for ptx_type in ("f32", "u32"))
    return scope.write(instruction.operands[0], "u32", f"({value}!={value}?0x7fffffffu:{bits}+0x1000u)&~0x1fffu")


def _inputs(instruction: Instruction, scope: Scope) -> list[str]:
    """16-bit floats are computed in f64, which is wide enough that rounding twice does no harm."""
    ptx_type, values = instruction.types[0], sources(instruction, scope)
    return [f"(f64){value}" if ptx_type in HALF_TYPES else _flushed(instruction, value, ptx_type) for value in values]


def _finish(instruction: Instruction, scope: Scope, value: str) -> str:
    ptx_type = instruction.types[0]
    if "sat" in instruction.modifiers:
        value = f"emu_clamp_to_unit({value})"
    return scope.write(instruction.operands[0], ptx_type, _flushed(instruction, value, ptx_type))


def _flushed(instruction: Instruction, value: str, ptx_type: str) -> str:
    if "ftz" not in instruction.modifiers:
        return value
    if instruction.opcode == "cvt":
        return f"emu_flush_f32({value})" if ptx_type == "f32" else value
    return f"emu_flush_{ptx_type}({value})" if ptx_type in ("f32", "f64") else value


def _rounding(instruction: Instruction) -> str:
    return next((name for key, name in _DIRECTED_ROUNDINGS.items() if key in instruction.modifiers), "ROUND_NEAREST")


def _limits(ptx_type: str) -> tuple[int, int]:
    width = bit_width(ptx_type)
    return (-(2 ** (width - 1)), 2 ** (width - 1) - 1) if ptx_type[0] == "s" else (0, 2**width - 1)
