"""Maps nodes to a provider's operator functions.

An operator is a plain function. Its positional parameters are the inputs, None where an optional one is left out.
Its keyword-only parameters are the attributes, filled from the schema's defaults; it needs a default of its own only
for an attribute that has none, or that some opset lacks. It returns its output, or a tuple of them.

A keyword whose type is a `NamedTuple` takes the attributes that its fields name, as one record. So the providers, and
operators of one family, need not each spell them out.

A function may also ask for these by keyword:

    node            the `ir.Node`
    version         the opset in which the node's version of the operator appeared
    output_count    how many outputs the node lists
    output_dtypes   their element types, None where an output is omitted

and for whatever else its provider names in `supplied`, which the provider passes with each call, or gives as `fixed`.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from onnx_gpu.ir.structure import describe, subgraphs
from onnx_gpu.ir.types import has_type, type_of
from onnx_gpu.operators.attributes import decode_attributes
from onnx_gpu.operators.old_opsets import RENAMED, newest_form
from onnx_gpu.operators.schemas import schema_of

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These have had their effect before any call, on the outputs' types or on the generator. A function may leave them out.
_SPENT_ATTRIBUTES = frozenset({"dtype", "output_datatype", "output_dtype", "seed", "to", "type"})


class UnsupportedNode(Exception):
    """The provider cannot run the node. The text says why."""


@dataclass(frozen=True)
class Implementation:
    domain: str
    op_type: str
    since: int
    until: int | None  # the first opset that it no longer serves
    function: Callable[..., Any]
    host: tuple[str, ...]

    @functools.cached_property
    def keywords(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.function).parameters
        return {name: parameter for name, parameter in parameters.items() if parameter.kind == parameter.KEYWORD_ONLY}

    @functools.cached_property
    def records(self) -> dict[str, Any]:
        return {name: each.annotation for name, each in self.keywords.items() if hasattr(each.annotation, "_fields")}

    @functools.cached_property
    def takes_any_attribute(self) -> bool:
        return inspect.getfullargspec(self.function).varkw is not None

    @functools.cached_property
    def host_positions(self) -> frozenset[int]:
        names = list(inspect.signature(self.function).parameters)
        return frozenset(names.index(name) for name in self.host)


@dataclass(frozen=True)
class Operation:
    """A node bound to its function. `inputs` replace the node's own: old attributes are constants among them."""

    node: ir.Node
    function: Callable[..., Any]
    inputs: tuple[ir.Value | None, ...]
    outputs: tuple[ir.Value, ...]  # the node's own, unless a provider has split the node
    keywords: Mapping[str, Any]
    host_positions: frozenset[int]
    needs: frozenset[str]  # which of the provider's `supplied` keywords it takes

    def __call__(self, arguments: Sequence[Any], **supplied: Any) -> tuple[Any, ...]:
        """The results in order. There may be more or fewer than the node has outputs, if those are optional."""
        result = self.function(*arguments, **self.keywords, **{name: supplied[name] for name in self.needs})
        return result if isinstance(result, tuple) else (result,)


class Registry:
    def __init__(self, supplied: Collection[str] = (), fixed: Mapping[str, Any] | None = None) -> None:
        self._supplied, self._fixed = frozenset(supplied), fixed or {}
        self._implementations: dict[tuple[str, str], list[Implementation]] = {}

    def register(
        self, op_type: str, *, domain: str = "", since: int = 1, until: int | None = None, host: Sequence[str] = ()
    ) -> Callable[[_Function], _Function]:
        """`host` names the inputs whose values decide the shape of a result, or the code that computes it."""

        def add(function: _Function) -> _Function:
            implementation = Implementation(domain, op_type, since, until, function, tuple(host))
            self._implementations.setdefault((domain, op_type), []).append(implementation)
            return function

        return add

    def include(self, *shared: "Registry") -> None:
        for registry in shared:
            self._implementations |= registry._implementations

    def __iter__(self) -> Iterator[Implementation]:
        return (implementation for versions in self._implementations.values() for implementation in versions)

    def find(self, node: ir.Node) -> Implementation | None:
        opset = node.version or 0
        op_type = RENAMED.get(node.op_type, node.op_type) if node.domain == "" else node.op_type
        for implementation in self._implementations.get((node.domain, op_type), ()):
            if implementation.since <= opset and (implementation.until is None or opset < implementation.until):
                return implementation
        return None

    def why_not(self, node: ir.Node, supports: Callable[[ir.Node], str | None]) -> str | None:
        """Why the node cannot be bound, or what `supports` has against a node of its subgraphs."""
        try:
            self.bind(node)
        except UnsupportedNode as refusal:
            return str(refusal)
        for inner in (inner for graph in subgraphs(node) for inner in graph):
            if reason := supports(inner):
                return f"{reason}, for {describe(inner)} in its subgraph"
        return None

    def bind(self, node: ir.Node) -> Operation:
        implementation = self.find(node)
        if implementation is None:
            raise UnsupportedNode(f"it has no {node.op_type} for opset {node.version}")
        call = newest_form(node)
        attributes, taken = call.attributes, implementation.keywords.keys()
        for name, record in implementation.records.items():
            attributes[name] = record(
                **{field: attributes.pop(field) for field in record._fields if field in attributes}
            )
        for name in _SPENT_ATTRIBUTES.difference(taken):
            attributes.pop(name, None)
        unknown = attributes.keys() - taken
        if unknown and not implementation.takes_any_attribute:
            raise UnsupportedNode(f"its {node.op_type} lacks the attribute {min(unknown)!r}")
        while call.inputs and call.inputs[-1] is None:
            call.inputs.pop()
        fixed = {name: value for name, value in self._fixed.items() if name in taken}
        return Operation(
            node,
            implementation.function,
            tuple(call.inputs),
            tuple(node.outputs),
            attributes | _facts_asked_for(node, taken) | fixed,
            implementation.host_positions,
            self._supplied.intersection(taken),
        )


def bind_custom(
    node: ir.Node, make_function: Callable[[dict[str, Any]], Callable[..., Any]], needs: Collection[str] = ()
) -> Operation:
    """The function is made from the attributes, and not called with them, since they may have any names."""
    function = make_function(decode_attributes(node))
    return Operation(node, function, tuple(node.inputs), tuple(node.outputs), {}, frozenset(), frozenset(needs))


def _facts_asked_for(node: ir.Node, keywords: Collection[str]) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if "node" in keywords:
        facts["node"] = node
    if "version" in keywords:
        schema = schema_of(node)
        facts["version"] = schema.since_version if schema else node.version
    if "output_count" in keywords:
        facts["output_count"] = len(node.outputs)
    if "output_dtypes" in keywords:
        facts["output_dtypes"] = tuple(type_of(value).leaf_dtype if has_type(value) else None for value in node.outputs)
    return facts
