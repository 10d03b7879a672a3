"""A helper for the paths that every run takes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any


def picker(keys: Sequence[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """Like `operator.itemgetter`, but it gives a tuple for any number of keys."""
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    if keys:
        (key,) = keys
        return lambda items: (items[key],)
    return lambda items: ()
