"""Parses PTX text into declarations and instructions."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tests.emulator.faults import UnsupportedPtx

_TYPE = re.compile(r"[busf](8|16|32|64)|bf16|pred|b?f16x2|tf32")
_COMMENT = re.compile(r"//[^\n]*")
_TOKEN = re.compile(
    r"""\s*(?:
        (?P<brace>[{}])
      | (?P<table>[$\w]+):\s*\.branchtargets(?P<targets>[^;]*);
      | (?P<label>[$\w]+):(?!:)
      | \.(?:version|target|address_size|file|loc)\s[^\n]*
      | \.pragma[^;]*;
      | (?:\.(?:visible|weak|extern)\s+)?\.(?P<kind>entry|func)(?P<head>[^{;]*)(?P<opener>[{;])
      | (?P<statement>[^;]*);
    )""",
    re.VERBOSE,
)
_FUNCTION_HEAD = re.compile(r"\s*(?:\((?P<results>.*?)\))?\s*(?P<name>[$\w]+)\s*(?:\((?P<inputs>.*?)\))?", re.DOTALL)
_VARIABLE = re.compile(
    r"""(?:\.(?P<linkage>extern|visible|weak)\s+)?
        \.(?P<space>shared|local|param|global|const)\s+
        (?:\.align\s+(?P<alignment>\d+)\s+)?
        \.(?P<type>\w+)\s+
        (?:\.ptr\s*(?:\.global\s*)?\.align\s+\d+\s+)?
        (?P<name>[$\w]+)(?:\[(?P<count>\d*)\])?
        (?:\s*=\s*(?P<values>.*))?""",
    re.VERBOSE | re.DOTALL,
)
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.DOTALL)
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"(?:\{[^}]*\}|\([^)]*\)|[^,])+")


@dataclass(frozen=True)
class Variable:
    space: str
    type: str
    name: str
    count: int
    alignment: int
    values: list[str]
    is_extern: bool

    @property
    def nbytes(self) -> int:
        return self.count * bit_width(self.type) // 8


@dataclass(frozen=True)
class Registers:
    type: str
    names: list[str]


@dataclass(frozen=True)
class Instruction:
    """`@guard opcode.modifiers.types operands;`"""

    opcode: str
    modifiers: frozenset[str]
    types: list[str]
    operands: list[str]
    guard: str | None
    line: int


@dataclass(frozen=True)
class Label:
    name: str


@dataclass(frozen=True)
class JumpTable:
    name: str
    labels: list[str]


Statement = Variable | Registers | Instruction | Label | JumpTable | list["Statement"]  # a list is a `{ }` block


@dataclass(frozen=True)
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]  # results first
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class Module:
    variables: list[Variable]
    functions: list[Function]


@dataclass(frozen=True)
class Signature:
    """What a launch must agree with."""

    parameters: list[Variable]
    most_threads: int
    required_block: tuple[int, ...] | None


def bit_width(ptx_type: str) -> int:
    return 32 if ptx_type == "pred" or ptx_type.endswith("x2") else int(ptx_type.lstrip("bfstu"))


def elements(operand: str) -> list[str]:
    """The members of a `{vector}` or `(list)` operand, or else the operand itself."""
    return _split(operand[1:-1]) if operand[0] in "{(" else [operand]


def read_signature(ptx: str, name: str) -> Signature | None:
    """The signature of the kernel `name`, or None if there is no such kernel. Far cheaper than `parse`."""
    entry = re.search(rf"\.entry\s+{re.escape(name)}\s*\((?P<inputs>[^)]*)\)(?P<directives>[^{{]*)", ptx)
    if not entry:
        return None
    bounds = {
        directive: tuple(map(int, _split(sizes)))
        for directive, sizes in re.findall(r"\.(maxntid|reqntid)\s+([\d, ]+)", entry["directives"])
    }
    return Signature(
        parameters=[_variable(text) for text in _split(entry["inputs"])],
        most_threads=math.prod(bounds.get("maxntid", [1024])),
        required_block=(*bounds["reqntid"], 1, 1)[:3] if "reqntid" in bounds else None,
    )


def parse(ptx: str) -> Module:
    module = Module([], [])
    open_blocks: list[list[Statement]] = []
    for token, line in _tokens(ptx):
        if token["kind"]:
            if token["opener"] == "{":  # otherwise a forward declaration
                module.functions.append(_function(token["kind"], token["head"]))
                open_blocks.append(module.functions[-1].body)
        elif token["brace"] == "{":
            block: list[Statement] = []
            open_blocks[-1].append(block)
            open_blocks.append(block)
        elif token["brace"] == "}":
            open_blocks.pop()
        elif token["table"]:
            open_blocks[-1].append(JumpTable(token["table"], _split(token["targets"])))
        elif token["label"]:
            open_blocks[-1].append(Label(token["label"]))
        elif text := (token["statement"] or "").strip():
            if open_blocks:
                open_blocks[-1].append(_statement(text, line))
            else:
                module.variables.append(_variable(text))
    return module


def _tokens(ptx: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each token with the line on which it ends."""
    text = _COMMENT.sub("", ptx).partition(".section")[0].rstrip()  # sections hold only debugging data
    position, line = 0, 1
    while position < len(text):
        token = _TOKEN.match(text, position)
        if not token:
            raise UnsupportedPtx(f"cannot parse the PTX at line {line}: {text[position : position + 60].strip()}")
        line += text.count("\n", position, token.end())
        position = token.end()
        yield token, line


def _function(kind: str, head: str) -> Function:
    parts = _match(_FUNCTION_HEAD.match(head), head)
    declarations = _split(parts["results"] or "") + _split(parts["inputs"] or "")
    return Function(parts["name"], kind == "entry", [_variable(text) for text in declarations])


def _statement(text: str, line: int) -> Statement:
    if text.startswith(".reg"):
        return _registers(text)
    if text.startswith("."):
        return _variable(text)
    guard, mnemonic, operands = _match(_INSTRUCTION.fullmatch(text), text).groups()
    opcode, *suffixes = mnemonic.split(".")
    types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
    return Instruction(opcode, frozenset(suffixes).difference(types), types, _split(operands), guard, line)


def _registers(text: str) -> Registers:
    ptx_type, declarators = _match(_REGISTERS.fullmatch(text), text).groups()
    names = []
    for declarator in _split(declarators):
        stem, _, count = declarator.rstrip(">").partition("<")
        names += [f"{stem}{number}" for number in range(int(count))] if count else [stem]
    return Registers(_known_type(ptx_type), names)


def _variable(text: str) -> Variable:
    parts = _match(_VARIABLE.fullmatch(text), text)
    return Variable(
        space=parts["space"],
        type=_known_type(parts["type"]),
        name=parts["name"],
        count=int(parts["count"] or 1),
        alignment=int(parts["alignment"] or bit_width(parts["type"]) // 8),
        values=elements(parts["values"]) if parts["values"] else [],
        is_extern=parts["linkage"] == "extern",
    )


def _known_type(ptx_type: str) -> str:
    if not _TYPE.fullmatch(ptx_type):
        raise UnsupportedPtx(f"unknown PTX type .{ptx_type}")
    return ptx_type


def _split(text: str) -> list[str]:
    return [part for match in _OPERAND.findall(text) if (part := match.strip())]


def _match(match: re.Match[str] | None, text: str) -> re.Match[str]:
    if not match:
        raise UnsupportedPtx(f"cannot parse the PTX statement: {text}")
    return match
