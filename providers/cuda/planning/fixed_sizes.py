"""Sizes for `use_deterministic_compute`, under which a shape's plan must follow from that shape alone.

Lowering tunes its kernels to the sizes that it is given, and so decides the order of sums. The usual plan is that of
the first shape that came. Here it is that of a representative, which nearby shapes have in common.
"""

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu.providers.cuda.planning.signature import Signature, SizeHistory, Symbols
from onnx_gpu.providers.cuda.sizes.polynomial import Operand

# A representative keeps the remainder by one of these, for plans whose guards ask whether a size is divisible.
_MODULI = (1, 8, 64)

# A dynamic axis that is a multiple of this may be one that the weights fix all the same, as a head's size is.
_ROUND = 16


class FixedSizes(SizeHistory):
    """It learns nothing. So a size is a symbol unless the model fixes it, or it is an undeclared 1."""

    def pass_on(self, value: ir.Value, shape: Sequence[Operand], elements: np.ndarray[Any, Any] | None) -> None:
        pass

    def symbols_for(self, signature: Signature) -> Symbols:
        shared: dict[Hashable, int] = {}
        sizes = zip(signature.sizes, self._names(signature), signature.are_declared(), strict=True)
        return tuple(
            shared.setdefault((name, size), at) if size > 0 and (name or (size > 1 and not is_declared)) else None
            for at, (size, name, is_declared) in enumerate(sizes)
        )

    def representatives(self, signature: Signature) -> Iterator[Signature]:
        """The first whose plan serves the signature is to be used. The last is the signature itself."""
        varying = [size if name else 0 for size, name in zip(signature.sizes, self._names(signature), strict=True)]
        tried: set[tuple[int, ...]] = set()
        for modulus, keeps_round in itertools.product(_MODULI, (False, True)):
            shift_of = _shifts(set(varying), modulus, keeps_round)
            shifts = tuple(shift_of.get(size, 0) for size in varying)
            if any(shifts) and shifts not in tried:
                tried.add(shifts)
                yield signature.with_sizes(map(operator.sub, signature.sizes, shifts))
        yield signature


def _shifts(sizes: set[int], modulus: int, keeps_round: bool) -> dict[int, int]:
    """What takes each size down to a power of two. Consecutive ones move together, as a mask and a cache must."""
    shifts: dict[int, int] = {}
    for size in sorted((size for size in sizes if size > 2), reverse=True):
        excess = size - (1 << size.bit_length() - 1)
        is_kept = keeps_round and size % _ROUND == 0 and size - 1 not in sizes
        shifts[size] = shifts.get(size + 1, 0 if is_kept else excess - excess % modulus)
    return {size: shift for size, shift in shifts.items() if shift < size}
