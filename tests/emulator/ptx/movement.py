"""Moves between registers, loads, stores and atomics. Every access to memory passes the checker first."""

from tests.emulator.ptx.rules import FLOATS, INTEGERS, rule
from tests.emulator.ptx.scope import Scope, as_bits, c_type, is_float
from tests.emulator.ptx.syntax import Instruction, bit_width, elements

_ORDERING = "volatile relaxed acquire release acq_rel cta gpu sys"
_ACCESS = f"global shared local param const v2 v4 v8 nc ca cg cs lu cv wb wt {_ORDERING}"
_ATOMIC_UPDATES = {
    "add": "old+value",
    "and": "old&value",
    "or": "old|value",
    "xor": "old^value",
    "min": "old<value?old:value",
    "max": "old>value?old:value",
    "inc": "old>=value?0:old+1",
    "dec": "old==0||old>value?value:old-1",
    "exch": "value",
    "cas": "old==expected?value:old",
}


@rule("mov", types=f"{INTEGERS} {FLOATS} pred")
def _move(instruction: Instruction, scope: Scope) -> str:
    ptx_type = as_bits(instruction.types[0])
    targets, parts = map(elements, instruction.operands)
    width = bit_width(ptx_type) // max(len(targets), len(parts))
    if len(targets) > 1:
        whole = scope.read(parts[0], ptx_type)
        return "".join(scope.write(target, f"u{width}", f"{whole}>>{n * width}") for n, target in enumerate(targets))
    if len(parts) > 1:
        shifted = (f"({ptx_type}){scope.read(part, f'u{width}')}<<{n * width}" for n, part in enumerate(parts))
        return scope.write(targets[0], ptx_type, "|".join(shifted))
    return scope.write(targets[0], ptx_type, scope.read(parts[0], ptx_type))


@rule("selp", types=f"{INTEGERS} f32 f64")
def _select(instruction: Instruction, scope: Scope) -> str:
    ptx_type = as_bits(instruction.types[0])
    result, if_true, if_false, predicate = instruction.operands
    choice = f"{scope.read(predicate, 'pred')}?{scope.read(if_true, ptx_type)}:{scope.read(if_false, ptx_type)}"
    return scope.write(result, ptx_type, choice)


@rule("cvta", modifiers="to global shared local const", types="u64")
def _convert_address(instruction: Instruction, scope: Scope) -> str:
    address = scope.read(instruction.operands[1], "u64")
    if "shared" in instruction.modifiers:
        address += "-(u64)emu_shared" if "to" in instruction.modifiers else "+(u64)emu_shared"
    return scope.write(instruction.operands[0], "u64", address)


@rule("ld ldu", modifiers=_ACCESS, types=f"{INTEGERS} f32 f64")
def _load(instruction: Instruction, scope: Scope) -> str:
    ptx_type, results = as_bits(instruction.types[0]), elements(instruction.operands[0])
    loads = "".join(scope.write(result, ptx_type, f"at[{number}]") for number, result in enumerate(results))
    return _access(instruction, scope, instruction.operands[1], ptx_type, len(results), "READ", loads)


@rule("st", modifiers=_ACCESS, types=f"{INTEGERS} f32 f64")
def _store(instruction: Instruction, scope: Scope) -> str:
    ptx_type, values = as_bits(instruction.types[0]), elements(instruction.operands[1])
    stores = "".join(f"at[{number}]={scope.read(value, ptx_type)};" for number, value in enumerate(values))
    return _access(instruction, scope, instruction.operands[0], ptx_type, len(values), "WRITE", stores)


@rule("atom red", modifiers=f"global shared {_ORDERING} {' '.join(_ATOMIC_UPDATES)}", types=f"{INTEGERS} f32 f64")
def _atomic(instruction: Instruction, scope: Scope) -> str:
    (operation,) = instruction.modifiers.intersection(_ATOMIC_UPDATES)
    ptx_type = c_type(instruction.types[0])
    result, address, *values = instruction.operands if instruction.opcode == "atom" else ["_", *instruction.operands]
    update = _ATOMIC_UPDATES[operation]
    if is_float(ptx_type) and bit_width(ptx_type) == 32 and "shared" not in instruction.modifiers:
        update = "emu_flush_f32(emu_flush_f32(old)+emu_flush_f32(value))"  # whatever the compiler's options
    code = (
        f"{ptx_type} old=*at,expected={scope.read(values[0], ptx_type)},value={scope.read(values[-1], ptx_type)};"
        f"*at={update};{scope.write(result, ptx_type, 'old')}"
    )
    return _access(instruction, scope, address, ptx_type, 1, "READ|WRITE", code)


@rule("cp", modifiers="async ca cg shared global commit_group wait_group wait_all")
def _copy_asynchronously(instruction: Instruction, scope: Scope) -> str:
    if "commit_group" in instruction.modifiers:
        return "emu_commit_copies();"
    if "wait_group" in instruction.modifiers:
        return f"emu_await_copies({instruction.line},{instruction.operands[0]});"
    if "wait_all" in instruction.modifiers:
        return f"emu_commit_copies();emu_await_copies({instruction.line},0);"
    target, source, *sizes = instruction.operands
    return (
        f"emu_start_copy({instruction.line},{scope.pointer(target, True)},{scope.pointer(source, False)},"
        f"{scope.read(sizes[0], 'u32')},{scope.read(sizes[-1], 'u32')});"
    )


def _access(
    instruction: Instruction, scope: Scope, address: str, ptx_type: str, count: int, kind: str, code: str
) -> str:
    """Run `code` with `at` pointing to `count` checked values."""
    pointer = scope.pointer(address, "shared" in instruction.modifiers)
    check = ""
    if "param" not in instruction.modifiers:
        check = f"CHECK({instruction.line},{scope.new_access_site()},at,{count * bit_width(ptx_type) // 8},{kind});"
    return f"{{{ptx_type} *at=(void*){pointer};{check}{code}}}"
