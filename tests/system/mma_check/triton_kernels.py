"""Kernels that say nothing of lanes or registers, since Triton's compiler decides that.

This file runs in Triton's environment. It reads a JSON list of requests, and prints each one's PTX and shared bytes.
"""

import json
import sys

import triton
import triton.language as tl
from triton.backends.compiler import AttrsDescriptor, GPUTarget


@triton.jit
def matmul(
    c,
    a,
    b,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
):
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        k = start + tl.arange(0, TILE)
        left = tl.load(a + (k[None, :] * M + rows if A_TRANSPOSED else rows * K + k[None, :]))
        right = tl.load(b + (columns * K + k[:, None] if B_TRANSPOSED else k[:, None] * N + columns))
        total = tl.dot(left, right, total, input_precision="tf32")
    tl.store(c + rows * N + columns, total)


@triton.jit
def matmul_of_codes(c, a, b, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr):
    """Both operands lie along k, as tensor cores take 8-bit ones."""
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    total = tl.zeros((TILE, TILE), tl.int32)
    for start in range(0, K, TILE):
        k = start + tl.arange(0, TILE)
        left, right = tl.load(a + rows * K + k[None, :]), tl.load(b + columns * K + k[:, None])
        total = tl.dot(left, right, total, out_dtype=tl.int32)
    tl.store(c + rows * N + columns, total.to(tl.float32))


@triton.jit
def two_products(out, q, k, v, KEYS: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr):
    """out = (q @ k.T) @ v. As in attention, the sums of one `mma` become an operand of the next, in registers."""
    d = tl.arange(0, D)[None, :]
    own = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None] * D + d
    queries = tl.load(q + own)
    total = tl.zeros((TILE, D), tl.float32)
    for start in range(0, KEYS, D):
        others = (start + tl.arange(0, D))[:, None] * D + d
        scores = tl.dot(queries, tl.trans(tl.load(k + others)), input_precision="tf32")
        total = tl.dot(scores.to(queries.dtype), tl.load(v + others), total, input_precision="tf32")
    tl.store(out + own, total)


def compile_kernel(kernel, pointer_types, constants, architecture, warps):
    function = globals()[kernel]
    signature = {name: f"*{each}" for name, each in zip(function.arg_names, pointer_types, strict=False)}
    hints = {"tt.divisibility": list(range(len(signature))), "tt.equal_to": []}  # every pointer is aligned
    aligned = AttrsDescriptor.from_dict({"arg_properties": hints, "cls": "AttrsDescriptor"})
    source = triton.compiler.ASTSource(function, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_warps": warps})
    return compiled.asm["ptx"], compiled.metadata.shared


if __name__ == "__main__":
    json.dump([compile_kernel(**request) for request in json.load(sys.stdin)], sys.stdout)
