"""Makes equal expressions one object, so that comparing them is an identity test and repeats are computed once."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_Node = TypeVar("_Node")

# Two threads can race to make the same node. Each then has its own, which costs at most a repeated computation.
_nodes: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def interned(make: Callable[..., _Node], *fields: Hashable) -> _Node:
    key = make, fields
    node: _Node | None = _nodes.get(key)
    if node is None:
        node = _nodes[key] = make(*fields)
    return node
