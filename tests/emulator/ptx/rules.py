"""The table of instructions. A rule turns one instruction into C, and is offered only the forms that it names."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.emulator.faults import UnsupportedPtx
from tests.emulator.ptx.scope import Scope
from tests.emulator.ptx.syntax import Instruction

INTEGERS = "b8 b16 b32 b64 s8 s16 s32 s64 u8 u16 u32 u64"
FLOATS = "f16 bf16 f32 f64"

Emit = Callable[[Instruction, Scope], str]


@dataclass(frozen=True)
class _Rule:
    modifiers: frozenset[str]
    types: frozenset[str]
    emit: Emit


_rules: dict[str, list[_Rule]] = {}


def rule(opcodes: str, *, modifiers: str = "", types: str = "") -> Callable[[Emit], Emit]:
    """Register a rule. Each argument is a list of words; where several rules fit, the first registered is used."""

    def register(emit: Emit) -> Emit:
        for opcode in opcodes.split():
            _rules.setdefault(opcode, []).append(_Rule(frozenset(modifiers.split()), frozenset(types.split()), emit))
        return emit

    return register


def emit_instruction(instruction: Instruction, scope: Scope) -> str:
    for candidate in _rules.get(instruction.opcode, ()):
        if candidate.modifiers >= instruction.modifiers and candidate.types.issuperset(instruction.types):
            code = candidate.emit(instruction, scope)
            return f"if({scope.read(instruction.guard, 'pred')}){{{code}}}" if instruction.guard else code
    raise unsupported(instruction)


def unsupported(instruction: Instruction) -> UnsupportedPtx:
    form = ".".join([instruction.opcode, *sorted(instruction.modifiers), *instruction.types])
    return UnsupportedPtx(f"the emulator does not know {form} (PTX line {instruction.line})")


def sources(instruction: Instruction, scope: Scope) -> list[str]:
    """Every operand after the destination, in the instruction's last type."""
    return [scope.read(operand, instruction.types[-1]) for operand in instruction.operands[1:]]
