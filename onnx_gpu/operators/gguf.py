"""The block formats that DequantizePacked reads.

The codebooks are ggml's, from its `gguf` package, under the licence that lies beside them.
"""

import functools
import math
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.operators.sizes import Size


class BlockFormat(NamedTuple):
    name: str
    elements: int
    bytes: int


FORMATS = {
    f"gguf:{name}": BlockFormat(name, elements, size)
    for elements, sizes in {
        32: {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17},
        64: {"nvfp4": 36, "q2_0": 18},
        128: {"q1_0": 18},
        256: {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292, "tq1_0": 54, "tq2_0": 66}
        | {"iq1_s": 50, "iq1_m": 56, "iq2_xxs": 66, "iq2_xs": 74, "iq2_s": 82}
        | {"iq3_xxs": 98, "iq3_s": 110, "iq4_xs": 136},
    }.items()
    for name, size in sizes.items()
}

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_DOUBLED_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def block_format(identifier: str, payload: Sequence[Size], shape: Sequence[int]) -> BlockFormat:
    if (found := FORMATS.get(identifier)) is None:
        raise ValueError(f"there is no format {identifier!r}")
    if not shape or min(shape) < 0 or shape[-1] % found.elements:
        raise ValueError(f"shape {list(shape)} must end in a multiple of {found.elements}, and not be negative")
    size = math.prod(shape) // found.elements * found.bytes
    if tuple(payload) != (size,):
        raise ValueError(f"shape {list(shape)} in {identifier} takes a vector of {size} bytes")
    return found


@functools.cache
def codebook(name: str) -> NDArray[np.int8]:
    """[entries, elements], for iq1_s, iq2_xxs, iq2_xs, iq2_s, iq3_xxs and iq3_s."""
    with resources.files("onnx_gpu.operators").joinpath("gguf_codebooks.npz").open("rb") as file:
        entries: NDArray[np.int8] = np.load(file)[name]
    return entries
