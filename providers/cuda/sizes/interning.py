"""Makes equal expressions one object, so that comparing them is an identity test and repeats are computed once."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

_Node = TypeVar("_Node")

# Two threads can race to make the same node. Each then has its own, which costs at most a repeated computation.
# The table has only the hash of a key: a field may lead back to its node, which a key held here would keep for ever.
_nodes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def interned(make: Callable[..., _Node], *fields: Hashable) -> _Node:
    key = make, fields
    slot = hash(key)
    while (node := _nodes.get(slot)) is not None and node.interned_as != key:
        slot += 1
    if node is None:
        node = make(*fields)
        vars(node)["interned_as"] = key
        _nodes[slot] = node
    return cast(_Node, node)
