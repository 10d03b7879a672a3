"""Products of small integers, which every type holds exactly, so a result is either equal to numpy's or wrong."""

import itertools
from typing import NamedTuple

import ml_dtypes
import numpy as np

_DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32}
_TYPES_ON_CARDS = ("fp16", 75), ("fp16", 80), ("bf16", 80), ("fp32", 80)


class Case(NamedTuple):
    name: str
    request: dict  # for `triton_kernels.compile_kernel`
    grid: tuple[int, int, int]
    inputs: list[np.ndarray]
    wanted: np.ndarray
    renamed: tuple[str, str] = "", ""  # in the PTX


def all_cases():
    random = np.random.default_rng(0)
    for element, architecture in _TYPES_ON_CARDS:
        for a_transposed, b_transposed in itertools.product((False, True), repeat=2):
            yield _matmul(random, element, architecture, a_transposed, b_transposed, tile=32, warps=4)
        for b_transposed in False, True:
            yield _matmul(random, element, architecture, False, b_transposed, tile=16, warps=2)
        yield _two_products(random, element, architecture)
    for architecture, dtype in itertools.product((75, 80), (np.int8, np.uint8)):
        yield _matmul_of_codes(random, dtype, architecture)


def _matmul_of_codes(random, dtype, architecture):
    """Triton has only signed codes, and saturates. Neither moves an element, so its instructions are renamed."""
    m, n, k, tile = 128, 64, 192, 64
    a, b = random.integers(0, 256, (m, k)).astype(dtype), random.integers(-128, 128, (n, k), np.int8)
    return Case(
        f"matmul {a.dtype} sm_{architecture}",
        _request("matmul_of_codes", ["i8"] * 2, {"N": n, "K": k, "TILE": tile}, architecture, warps=4),
        (m // tile, n // tile, 1),
        [a, b],
        a.astype(np.int64) @ b.T,
        renamed=(".satfinite.s32.s8", ".s32.u8" if dtype is np.uint8 else ".s32.s8"),
    )


def _matmul(random, element, architecture, a_transposed, b_transposed, tile, warps):
    m, n, k = 96, 64, 160
    a, b = random.integers(-99, 100, (m, k)), random.integers(-99, 100, (k, n))
    constants = {"M": m, "N": n, "K": k, "TILE": tile, "A_TRANSPOSED": a_transposed, "B_TRANSPOSED": b_transposed}
    return Case(
        f"matmul {element} sm_{architecture} {'NT'[a_transposed]}{'NT'[b_transposed]} {tile}",
        _request("matmul", [element] * 2, constants, architecture, warps),
        (m // tile, n // tile, 1),
        _stored(element, a.T if a_transposed else a, b.T if b_transposed else b),
        a @ b,
    )


def _two_products(random, element, architecture):
    queries, keys, depth, tile = 128, 96, 32, 64
    q, k, v = (random.integers(-2, 3, (rows, depth)) for rows in (queries, keys, keys))  # no score is beyond 128
    return Case(
        f"two products {element} sm_{architecture}",
        _request("two_products", [element] * 3, {"KEYS": keys, "D": depth, "TILE": tile}, architecture, warps=4),
        (queries // tile, 1, 1),
        _stored(element, q, k, v),
        q @ k.T @ v,
    )


def _request(kernel, input_types, constants, architecture, warps):
    return {
        "kernel": kernel,
        "pointer_types": ["fp32", *input_types],
        "constants": constants,
        "architecture": architecture,
        "warps": warps,
    }


def _stored(element, *matrices):
    return [np.ascontiguousarray(matrix, _DTYPES[element]) for matrix in matrices]
