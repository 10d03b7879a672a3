"""Chooses a session's providers, and says so whenever work lands on the CPU that was meant for another."""

import importlib
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from onnx_gpu.errors import EPFail, Fail, InvalidArgument, warn_of_fallback
from onnx_gpu.execution.provider import (
    BUILT_IN_PROVIDERS,
    CPU,
    CUDA,
    BuiltInProvider,
    Provider,
)
from onnx_gpu.graph.partitioner import Placement
from onnx_gpu.ir.structure import describe
from onnx_gpu.session.plugins import PluginProvider, PluginUnavailable, available_plugins, open_plugin

ProviderRequest: TypeAlias = str | tuple[str, Mapping[str, Any]]

_DISABLED = "session.disable_cpu_ep_fallback forbids running on the CPU instead"
_NODES_NAMED = 5  # for each reason

logger = logging.getLogger("onnx_gpu")


_CLASSES = {
    CUDA: ("onnx_gpu.providers.cuda.provider", "CudaProvider"),
    CPU: ("onnx_gpu.providers.cpu.provider", "CpuProvider"),
}


def choose_providers(
    requests: Sequence[ProviderRequest] | str | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
    threads: int,
    fallback_disabled: bool,
    is_deterministic: bool,
) -> tuple[list[Provider], dict[str, str]]:
    """The providers in the user's order, with the CPU's among them; and why any other was passed over."""
    asked = requested_options(requests, provider_options)
    candidates = asked or {name: {} for name in BUILT_IN_PROVIDERS}
    plugins, unavailable = {}, {}
    for name, options in candidates.items():
        if name not in BUILT_IN_PROVIDERS:
            try:
                plugins[name] = open_plugin(name, options)
            except PluginUnavailable as error:
                unavailable[name] = str(error)
        elif reason := provider_class(name).why_unavailable():
            unavailable[name] = reason
    usable = {name: options for name, options in candidates.items() if name not in unavailable}
    first = next(iter(usable), CPU)
    problem = "; ".join(f"{name} is not available: {reason}" for name, reason in unavailable.items())
    if problem and fallback_disabled and first == CPU:
        raise EPFail(f"{problem}; and {_DISABLED}")
    if problem and asked:
        warn_of_fallback(f"{problem}. Using {first}.")
    logger.info("Using %s%s", first, f" ({problem})" if problem else "")
    usable.setdefault(CPU, {})
    made: dict[str, Provider] = {
        name: provider_class(name)(options, threads, is_deterministic)
        for name, options in usable.items()
        if name not in plugins
    }
    first_built_in = next(iter(made.values()))
    made |= {name: PluginProvider(name, usable[name], plugin, first_built_in) for name, plugin in plugins.items()}
    return [made[name] for name in usable], unavailable


def requested_options(
    requests: Sequence[ProviderRequest] | str | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> dict[str, Mapping[str, Any]]:
    requests = [requests] if isinstance(requests, str) else list(requests or ())
    if provider_options:
        if isinstance(provider_options, Mapping) or len(provider_options) != len(requests):
            raise InvalidArgument("provider_options must be a list with one dict for each of the providers")
        requests = [(name, options or {}) for name, options in zip(requests, provider_options, strict=True)]  # type: ignore[misc]
    asked: dict[str, Mapping[str, Any]] = {}
    for request in requests:
        match request:
            case str(name):
                asked.setdefault(name, {})
            case (str(name), Mapping() as options):
                asked.setdefault(name, options)
            case _:
                raise InvalidArgument(f"a provider is a name or a (name, options) pair, not {request!r}")
    return asked


def report_cpu_fallback(placements: Mapping[ir.Node, Placement], fallback_disabled: bool) -> None:
    nodes_by_reason = defaultdict(list)
    for node, placement in placements.items():
        if placement.provider.name == CPU and placement.refusals:
            reason = "; ".join(f"{name}: {why}" for name, why in placement.refusals.items())
            nodes_by_reason[reason].append(node)
    if not nodes_by_reason:
        return
    count = sum(map(len, nodes_by_reason.values()))
    details = "".join(f"\n  {_name_some(nodes)}: {reason}" for reason, nodes in nodes_by_reason.items())
    if fallback_disabled:
        raise Fail(f"{count} of {len(placements)} nodes cannot run on the GPU, and {_DISABLED}:{details}")
    warn_of_fallback(f"{count} of {len(placements)} nodes run on the CPU (session.explain() lists them all):{details}")


def _name_some(nodes: Sequence[ir.Node]) -> str:
    more = f" and {len(nodes) - _NODES_NAMED} more" if len(nodes) > _NODES_NAMED else ""
    return ", ".join(map(describe, nodes[:_NODES_NAMED])) + more


def provider_class(name: str) -> type[BuiltInProvider]:
    module, attribute = _CLASSES[name]
    found: type[BuiltInProvider] = getattr(importlib.import_module(module), attribute)
    return found


def get_available_providers() -> list[str]:
    """The providers that work on this machine, the preferred one first. Plug-ins come last, as none is a default."""
    return [name for name in _CLASSES if provider_class(name).why_unavailable() is None] + available_plugins()
