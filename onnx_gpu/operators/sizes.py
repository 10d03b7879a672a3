"""The type of a size in shared geometry."""

from typing import Any, TypeAlias

# An `int`, or the CUDA provider's symbolic `Dim`, which has the arithmetic and comparisons of one. Comparing a `Dim`
# restricts the shapes that a plan serves, and `int(dim)` restricts it to one, so geometry does no more of either than
# it must. This package cannot import `Dim`, and no protocol describes `int` well enough to be worth its noise.
Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]

# Likewise a `float`, or a symbolic `HostFloat`. `math.floor` and `math.ceil` make a size of it, and restrict nothing.
Real: TypeAlias = Any


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor
