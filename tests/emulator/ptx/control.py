"""Branches, calls, barriers and the operations that a warp does together."""

from tests.emulator.faults import UnsupportedPtx
from tests.emulator.ptx.rules import rule, unsupported
from tests.emulator.ptx.scope import Scope, c_name
from tests.emulator.ptx.syntax import Instruction, elements

_MMA_INPUTS = {
    ("m16n8k16", "f16"): "MMA_F16",
    ("m16n8k16", "bf16"): "MMA_BF16",
    ("m16n8k8", "f16"): "MMA_F16",
    ("m16n8k8", "tf32"): "MMA_TF32",
}


@rule("ret", modifiers="uni")
def _return(instruction: Instruction, scope: Scope) -> str:
    return "return;"


@rule("trap")
def _trap(instruction: Instruction, scope: Scope) -> str:
    return f'emu_fail({instruction.line},"trap");'


@rule("bra", modifiers="uni")
def _branch(instruction: Instruction, scope: Scope) -> str:
    return f"goto {c_name(instruction.operands[0])};"


@rule("brx", modifiers="idx uni")
def _branch_by_table(instruction: Instruction, scope: Scope) -> str:
    index, table = instruction.operands
    cases = "".join(f"case {number}:goto {c_name(label)};" for number, label in enumerate(scope.jump_tables[table]))
    return f'switch({scope.read(index, "u32")}){{{cases}default:emu_fail({instruction.line},"jump past a table");}}'


@rule("call", modifiers="uni")
def _call(instruction: Instruction, scope: Scope) -> str:
    name = next(operand for operand in instruction.operands if operand[0] != "(")
    if name not in scope.callable_functions:
        raise UnsupportedPtx(f"the emulator cannot call {name} (PTX line {instruction.line})")
    arguments = [c_name(item) for operand in instruction.operands if operand[0] == "(" for item in elements(operand)]
    return f"{{void *arguments[]={{{','.join(arguments) or 0}}};{c_name(name)}(arguments);}}"


@rule("membar fence", modifiers="cta gl sys gpu sc acq_rel")
def _fence(instruction: Instruction, scope: Scope) -> str:
    return ";"  # one thread runs at a time, so memory is always in order


@rule("bar barrier", modifiers="sync cta aligned")
def _barrier(instruction: Instruction, scope: Scope) -> str:
    if instruction.operands != ["0"]:
        raise unsupported(instruction)
    return f"emu_barrier({instruction.line},0);"


@rule("bar barrier", modifiers="red cta aligned popc and or", types="u32 pred")
def _counting_barrier(instruction: Instruction, scope: Scope) -> str:
    result, *barrier, predicate = instruction.operands
    if barrier != ["0"]:
        raise unsupported(instruction)
    vote = scope.read(predicate, "pred")
    if "and" in instruction.modifiers:
        return scope.write(result, "pred", f"!emu_barrier({instruction.line},!{vote})")
    return scope.write(result, instruction.types[0], f"emu_barrier({instruction.line},{vote})")


@rule("bar", modifiers="warp sync")
def _warp_barrier(instruction: Instruction, scope: Scope) -> str:
    return f"emu_sync_warp({instruction.line},{scope.read(instruction.operands[0], 'u32')});"


@rule("shfl", modifiers="sync up down bfly idx", types="b32")
def _shuffle(instruction: Instruction, scope: Scope) -> str:
    (mode,) = instruction.modifiers - {"sync"}
    result, _, in_range = instruction.operands[0].partition("|")
    value, lane, clamp, mask = (scope.read(operand, "u32") for operand in instruction.operands[1:])
    return (
        f"{{u64 got=emu_shuffle({instruction.line},{mask},SHUFFLE_{mode.upper()},{value},{lane},{clamp});"
        f"{scope.write(result.strip(), 'u32', 'got')}{scope.write(in_range.strip() or '_', 'pred', 'got>>32')}}}"
    )


@rule("vote", modifiers="sync ballot any all uni", types="b32 pred")
def _vote(instruction: Instruction, scope: Scope) -> str:
    (mode,) = instruction.modifiers - {"sync"}
    result, predicate, mask = instruction.operands
    answer = {"ballot": "votes", "any": "votes", "all": "votes==mask", "uni": "!votes||votes==mask"}[mode]
    return (
        f"{{u32 mask={scope.read(mask, 'u32')};"
        f"u32 votes=emu_ballot({instruction.line},mask,{scope.read(predicate, 'pred')});"
        f"{scope.write(result, instruction.types[0], answer)}}}"
    )


@rule("mma", modifiers="sync aligned m16n8k16 m16n8k8 row col", types="f32 f16 bf16 tf32")
def _multiply_matrices(instruction: Instruction, scope: Scope) -> str:
    (shape,) = instruction.modifiers - {"sync", "aligned", "row", "col"}
    input_type = instruction.types[1]
    if (shape, input_type) not in _MMA_INPUTS or instruction.types != ["f32", input_type, input_type, "f32"]:
        raise unsupported(instruction)
    return _with_fragments(instruction, scope, f"emu_mma({instruction.line},{_MMA_INPUTS[shape, input_type]},sums,a,b)")


@rule("mma", modifiers="sync aligned m16n8k32 m8n8k16 row col", types="s32 s8 u8")
def _multiply_codes(instruction: Instruction, scope: Scope) -> str:
    signs = ",".join(str(int(each == "s8")) for each in instruction.types[1:3])
    return _with_fragments(instruction, scope, f"emu_mma_of_codes({instruction.line},{signs},sums,a,b)")


def _with_fragments(instruction: Instruction, scope: Scope, call: str) -> str:
    """The smaller shapes have the first registers of the larger ones' fragments. C fills the rest with zeros."""
    (results, a, b, sums), sum_type = map(elements, instruction.operands), instruction.types[0]

    def array(registers: list[str], ptx_type: str) -> str:
        return "{" + ",".join(scope.read(register, ptx_type) for register in registers) + "}"

    stores = "".join(scope.write(result, sum_type, f"sums[{number}]") for number, result in enumerate(results))
    fragments = f"u32 a[4]={array(a, 'u32')},b[2]={array(b, 'u32')};{sum_type} sums[4]={array(sums, sum_type)};"
    return f"{{{fragments}{call};{stores}}}"


@rule("ldmatrix", modifiers="sync aligned m8n8 x1 x2 x4 trans shared", types="b16")
def _load_matrices(instruction: Instruction, scope: Scope) -> str:
    results = elements(instruction.operands[0])
    row = scope.pointer(instruction.operands[1], "shared" in instruction.modifiers)
    transposed = int("trans" in instruction.modifiers)
    stores = "".join(scope.write(result, "u32", f"got[{number}]") for number, result in enumerate(results))
    return f"{{u32 got[4];emu_load_matrices({instruction.line},got,{row},{len(results)},{transposed});{stores}}}"
