"""Third-party providers: finds them by entry point, and fits their small public protocol to the session's own."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnx_gpu.errors import EPFail, Fail, InvalidArgument
from onnx_gpu.execution.foreign_calls import checked_results, read_only
from onnx_gpu.execution.provider import BUILT_IN_PROVIDERS, Part, Provider, RunContext
from onnx_gpu.graph.part_model import part_as_model, with_one_opset
from onnx_gpu.graph.partitioner import make_parts
from onnx_gpu.ir.structure import describe, present_outputs, subgraphs, values_read
from onnx_gpu.ir.types import type_of

if TYPE_CHECKING:
    from importlib import metadata

    from onnx_gpu.extension import ExecutionProvider

GROUP = "onnx_gpu.providers"

logger = logging.getLogger("onnx_gpu")


class PluginUnavailable(Exception):
    """The text says why."""


def open_plugin(name: str, options: Mapping[str, Any]) -> ExecutionProvider:
    installed = _entry_points()
    found = {entry.value: entry for entry in installed if entry.name == name}
    if not found:
        others = "".join(f", and the plug-in {other}" for other in sorted({entry.name for entry in installed}))
        raise PluginUnavailable(f"onnx_gpu has only {' and '.join(BUILT_IN_PROVIDERS)}{others}")
    if len(found) > 1:
        raise PluginUnavailable(f"several plug-ins have that name: {', '.join(sorted(found))}")
    ((target, entry),) = found.items()
    try:
        plugin_class = entry.load()
    except (Exception, SystemExit) as error:
        raise PluginUnavailable(f"importing {target} raised {_described(error)}") from error
    try:
        plugin: ExecutionProvider = plugin_class(_as_strings(options))
    except ValueError as error:
        raise InvalidArgument(f"{name} refuses its options: {error}") from error
    except Exception as error:
        raise PluginUnavailable(f"{target} raised {_described(error)}") from error
    for method in ("supports", "compile"):
        if not callable(getattr(plugin, method, None)):
            raise PluginUnavailable(f"{target} has no method {method}")
    return plugin


def available_plugins() -> list[str]:
    names = []
    for name in sorted({entry.name for entry in _entry_points()}):
        try:
            open_plugin(name, {})
        except PluginUnavailable as reason:
            logger.warning("%s is not available: %s", name, reason)
            continue
        except InvalidArgument:
            pass  # it works, given the options that it wants
        names.append(name)
    return names


def _entry_points() -> list[metadata.EntryPoint]:
    """A plug-in cannot take the place of one of our own providers."""
    from importlib import metadata  # slow to import, and most processes never look for a plug-in

    try:
        return [entry for entry in metadata.entry_points(group=GROUP) if entry.name not in BUILT_IN_PROVIDERS]
    except (TypeError, ValueError, OSError) as error:  # one malformed file of any package spoils the whole look-up
        logger.warning("No plug-in can be found, since the installed entry points cannot be read: %s", error)
        return []


class PluginProvider:
    """A plug-in as a `Provider`. It is offered the nodes as they would be for the `built_in` provider without it."""

    device_id: int | None = None

    def __init__(self, name: str, options: Mapping[str, Any], plugin: ExecutionProvider, built_in: Provider) -> None:
        self.name, self._plugin, self._built_in = name, plugin, built_in
        self.options: Mapping[str, str] = _as_strings(options)

    def implements(self, node: ir.Node) -> bool:
        return self._built_in.implements(node)

    def supports(self, node: ir.Node) -> str | None:
        outputs = present_outputs(node)
        if subgraphs(node) or any(type_of(value).kind != "tensor" for value in (*values_read(node), *outputs)):
            return "a plug-in is given only tensors, and no control flow"
        model = part_as_model(make_parts([[node]], outputs)[0])
        try:
            return None if self._plugin.supports(model) else "it does not support the node"
        except Exception as error:  # the next provider can still run the node, and the user is told
            return f"asking it raised {_described(error)}"

    def compile(self, part: Part) -> _PluginPart:
        pieces = make_parts(with_one_opset(part.nodes), part.outputs)
        return _PluginPart(self.name, part, [(piece, self._compile(piece)) for piece in pieces if piece.outputs])

    def _compile(self, piece: Part) -> Callable[..., Any]:
        model = part_as_model(piece)
        try:
            function = self._plugin.compile(model)
        except Exception as error:
            raise EPFail(f"{self.name} could not compile {_name_of(piece)}: {_described(error)}") from error
        if not callable(function):
            raise EPFail(f"{self.name} compiled {_name_of(piece)} to {type(function).__name__}, not to a function")
        return function


class _PluginPart:
    def __init__(self, provider: str, part: Part, pieces: Sequence[tuple[Part, Callable[..., Any]]]) -> None:
        self._provider, self._part, self._pieces = provider, part, pieces

    def run(self, inputs: Sequence[Any], on_device: Sequence[bool], context: RunContext) -> list[Any]:
        values = dict(zip(self._part.inputs, inputs, strict=True))
        for piece, function in self._pieces:
            if context.check_stop:
                context.check_stop()
            arguments, start_ns = [read_only(values[value]) for value in piece.inputs], time.perf_counter_ns()
            try:
                results = checked_results(function(*arguments), [type_of(each).leaf_dtype for each in piece.outputs])
            except Exception as error:
                raise Fail(f"{self._provider} failed to run {_name_of(piece)}: {_described(error)}") from error
            if context.profiler:
                context.profiler.record_nodes(piece.nodes, self._provider, start_ns, arguments, results)
            values.update(zip(piece.outputs, results, strict=True))
        return [values[value] for value in self._part.outputs]

    def explain(self) -> dict[str, Any]:
        return {}


def _name_of(part: Part) -> str:
    return describe(part.nodes[0]) + (f" and {len(part.nodes) - 1} more" if len(part.nodes) > 1 else "")


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _as_strings(options: Mapping[str, Any]) -> dict[str, str]:
    return {str(key): str(value) for key, value in options.items()}
