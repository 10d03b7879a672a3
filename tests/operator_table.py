"""Writes docs/operators.md from the providers' registries: `python -m tests.operator_table`."""

from collections import defaultdict
from pathlib import Path

import onnx

from onnx_gpu.ir.types import dtype_name, parse_type
from onnx_gpu.operators.contrib import DEFINITIONS
from onnx_gpu.operators.old_opsets import RENAMED
from onnx_gpu.operators.schemas import newest_opsets
from onnx_gpu.providers.cpu import provider as cpu_provider
from onnx_gpu.providers.cuda import provider as cuda_provider

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
ONNX_VERSION = "1.24"

TYPE_GROUPS = {
    "floats": "float16 float double",
    "integers": "int8 int16 int32 int64 uint8 uint16 uint32 uint64",
    "float8": "float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz",
    "4-bit": "int4 uint4",
    "2-bit": "int2 uint2",
    "complex": "complex64 complex128",
}

INTRODUCTION = f"""# Operators

Generated from the providers' registries and the schemas of onnx {ONNX_VERSION} by `python -m tests.operator_table`.

- **Versions** are the opsets in which the operator changed. Each serves all opsets up to the next.
- **Types** are the element types that its newest version takes in any input or gives in any output.
  {"; ".join(f"`{group}` is {', '.join(members.split())}" for group, members in TYPE_GROUPS.items())}.
- **yes** means that the provider has its own code for every version and type, apart from those named.
  **function** means that the node is replaced at load by a body of other operators.
  Where CUDA says **no**, or lacks a type, the node runs on the CPU with a warning.
"""


def render():
    schemas = defaultdict(lambda: defaultdict(list))
    for schema in [*onnx.defs.get_all_schemas_with_history(), *(each.schema for each in DEFINITIONS.values())]:
        if schema.since_version <= newest_opsets().get(schema.domain, 1):
            schemas[schema.domain][schema.name].append(schema)
    sections = [INTRODUCTION]
    for domain, by_name in sorted(schemas.items()):
        rows = [_row(sorted(by_name[name], key=lambda schema: schema.since_version)) for name in sorted(by_name)]
        header = "| Operator | Versions | Types | CPU | CUDA |\n|---|---|---|---|---|\n"
        sections.append(f"## {domain or 'ai.onnx'}\n\n{header}{''.join(rows)}")
    return "\n".join(sections)


def _row(history):
    newest = history[-1]
    types = {found for formal in (*newest.inputs, *newest.outputs) for found in map(parse_type, formal.types) if found}
    off_device = {each for each in types if cuda_provider.why_not_on_device(newest.name, each)}
    cpu = _support(cpu_provider.operators, history, set())
    cuda = _support(cuda_provider.operators, history, off_device)
    versions = ", ".join(str(schema.since_version) for schema in history)
    return f"| {newest.name} | {versions} | {_type_names(types)} | {cpu} | {cuda} |\n"


def _support(registry, history, missing_types):
    domain, name = history[0].domain, history[0].name
    if (domain, name) == ("", "Constant"):
        return "read at load"
    own = [each for each in registry if (each.domain, each.op_type) == (domain, RENAMED.get(name, name))]
    versions = [schema.since_version for schema in history]
    lacking = [v for v in versions if not any(each.since <= v < (each.until or v + 1) for each in own)]
    if lacking == versions:
        contrib = DEFINITIONS.get((domain, name))
        has_body = (
            contrib.build_body if contrib else history[-1].has_function or history[-1].has_context_dependent_function
        )
        return "function" if has_body else "no"
    exceptions = [f"version {version}" for version in lacking] + [_type_names(missing_types)] * bool(missing_types)
    return f"yes, but not {', '.join(exceptions)}" if exceptions else "yes"


def _type_names(types):
    names = {dtype_name(each.leaf_dtype) for each in types}
    groups = [group for group, members in TYPE_GROUPS.items() if names.issuperset(members.split())]
    singles = names.difference(*(TYPE_GROUPS[group].split() for group in groups))
    return ", ".join(groups + sorted(singles))


if __name__ == "__main__":
    PAGE.write_text(render())
