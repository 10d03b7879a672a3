"""Where a random node's sequence starts. Providers share this policy, but not their generators."""

import hashlib
import operator
import secrets

import onnx_ir as ir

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
