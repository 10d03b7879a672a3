"""What a random node draws, and where its sequence starts. Providers share this policy, but not their generators."""

import hashlib
import operator
import secrets
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_gpu.operators.inputs import HostArray, only_element
from onnx_gpu.operators.shapes import checked_shape
from onnx_gpu.operators.sizes import Real, Shape, Size

_process_seed: int | None = None


def set_seed(seed: int | None) -> None:
    """Make every session created from now on repeat the same random sequences. None makes them differ again."""
    global _process_seed
    _process_seed = None if seed is None else operator.index(seed)


def node_seed(node: ir.Node) -> int:
    """64 bits. Ask once for each node when a session is created, and advance the generator from run to run."""
    if "seed" in node.attributes:
        return _hashed("attribute", node.attributes["seed"].value)
    if _process_seed is None:
        return secrets.randbits(64)
    # By name and not by order of asking, so that neither the passes nor the placement change a node's sequence.
    return _hashed(_process_seed, node.name, node.outputs[0].name)


def _hashed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def drawn_shape(like: Any, shape: Sequence[Size]) -> Shape:
    return checked_shape(shape) if like is None else like.shape


def check_multinomial(x: Shape, sample_size: int) -> None:
    if len(x) != 2 or x[1] == 0:
        raise ValueError("the input must have shape [batch, classes], with at least one class")
    if sample_size < 1:
        raise ValueError(f"sample_size must be positive, not {sample_size}")


def dropped_share(ratio: HostArray | None, training_mode: HostArray | None) -> Real | None:
    """None unless Dropout is training."""
    if not only_element(training_mode, "training_mode", default=False):
        return None
    if not 0 <= (share := only_element(ratio, "ratio", default=0.5)) < 1:
        raise ValueError(f"ratio must be at least 0 and less than 1, not {share}")
    return share
