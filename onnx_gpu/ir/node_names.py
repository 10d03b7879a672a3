"""Nodes as users name them in options: by their own names, or by a scope such as `/encoder/layer.3`."""

import csv
import difflib
import io
from collections.abc import Collection, Iterable

import onnx_ir as ir

from onnx_gpu.errors import InvalidArgument


def split_names(text: str) -> tuple[str, ...]:
    """Commas separate the names, and a name that has one is quoted."""
    rows = csv.reader(io.StringIO(text), skipinitialspace=True)
    return tuple(name.strip() for row in rows for name in row if name.strip())


def join_names(names: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(names)
    return text.getvalue()


def is_named(node: ir.Node, names: Collection[str]) -> bool:
    own = (node.name or "").strip()
    return any(own == name or own.startswith(name.rstrip("/") + "/") for name in names)


def check_names(graph: ir.Graph, names: Collection[str], option: str) -> None:
    nodes = list(graph.all_nodes()) if names else []
    for name in names:
        if not any(is_named(node, [name]) for node in nodes):
            nearest = difflib.get_close_matches(name, [node.name or "" for node in nodes], n=1)
            advice = f"; did you mean {nearest[0]!r}?" if nearest else ""
            raise InvalidArgument(f"{option} has {name!r}, but the model has no such node{advice}")
