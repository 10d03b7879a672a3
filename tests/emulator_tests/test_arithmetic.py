"""Translated arithmetic against numpy, on awkward values. One kernel evaluates many expressions, to save compiling."""

from collections.abc import Callable

import ml_dtypes
import numpy as np
import pytest
import scipy.special

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

COUNT = 512
INTEGER_TYPES = {
    "signed char": np.int8,
    "unsigned char": np.uint8,
    "short": np.int16,
    "u16": np.uint16,
    "int": np.int32,
    "u32": np.uint32,
    "i64": np.int64,
    "u64": np.uint64,
}
TYPES = INTEGER_TYPES | {"half": np.float16, "float": np.float32, "double": np.float64}


def awkward_values(c_type: str, seed: int) -> np.ndarray:
    random, dtype = np.random.default_rng(seed), np.dtype(TYPES[c_type])
    if dtype.kind == "f":
        values = (random.standard_normal(COUNT) * 10.0 ** random.integers(-3, 3, COUNT)).astype(dtype)
        tiny = np.finfo(dtype).smallest_subnormal
        edges = [0, -0.0, 1, -1, 0.5, 2.5, -3.5, np.inf, -np.inf, np.nan, 300 * tiny, 3e9, -3e9, 1e19, -3e30]
    else:
        limits = np.iinfo(dtype)
        values = random.integers(limits.min, limits.max, COUNT, dtype, endpoint=True)
        values >>= random.integers(0, limits.bits, COUNT).astype(dtype)
        edges = [0, 1, 2, limits.min, limits.max, -1 if limits.min else 3]
    # Every edge of the first operand meets every edge of the second.
    pairs = (np.repeat if seed else np.tile)(np.array(edges, dtype), len(edges))
    values[: pairs.size] = pairs
    return values


def evaluate(compute: Callable, source: str, target: str, expressions: list[str], head: str = "") -> tuple:
    """The operands `a` and `b`, and a row of results for each expression."""
    a, b = awkward_values(source, 0), awkward_values(source, 1)
    results = np.zeros((len(expressions), COUNT), TYPES[target])
    lines = "\n".join(f"y[{row * COUNT} + i] = {expression};" for row, expression in enumerate(expressions))
    text = f"""{head}
    KERNEL probe({target} *y, const {source} *pa, const {source} *pb) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      {source} a = pa[i], b = pb[i];
      {lines}
    }}"""
    compute(text, results, a, b, blocks=COUNT // 128)
    return a, b, results


def check_exact(compute: Callable, source: str, target: str, references: dict[str, Callable], head: str = "") -> None:
    a, b, results = evaluate(compute, source, target, list(references), head)
    for (expression, reference), got in zip(references.items(), results, strict=True):
        wanted = np.asarray(reference(a, b)).astype(got.dtype)
        np.testing.assert_array_equal(got, wanted, err_msg=expression)
        if got.dtype.kind == "f":
            np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]), err_msg=expression)


def by_python_integers(operation: Callable[[int, int], int]) -> Callable:
    return lambda a, b: np.array([operation(int(x), int(y)) % 2**64 for x, y in zip(a, b, strict=True)], np.uint64)


@pytest.mark.parametrize("c_type", ["float", "double"])
def test_math_library(compute, c_type):
    names = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    references = {f"{name}(a)": lambda a, b, name=name: getattr(np, name)(a) for name in names.split()} | {
        "erf(a)": lambda a, b: scipy.special.erf(a),
        "erfc(a)": lambda a, b: scipy.special.erfc(a),
        "rsqrt(a)": lambda a, b: 1 / np.sqrt(a),
        "pow(a, b)": np.power,
        "atan2(a, b)": np.arctan2,
        "hypot(a, b)": np.hypot,
    }
    a, b, results = evaluate(compute, c_type, c_type, list(references))
    precision = np.finfo(a.dtype)
    for (expression, reference), got in zip(references.items(), results, strict=True):
        wanted = reference(a.astype(np.float64), b.astype(np.float64)).astype(a.dtype)
        ulps = 600 if expression == "erfc(a)" and c_type == "double" else 8  # scipy's error, far out in the tail
        np.testing.assert_allclose(got, wanted, ulps * precision.eps, precision.tiny / 64, err_msg=expression)


@pytest.mark.parametrize("c_type", ["float", "double"])
def test_exact_float_operations(compute, c_type):
    references = {
        "a + b": np.add,
        "a - b": np.subtract,
        "a * b": np.multiply,
        "a / b": np.divide,
        "-a": lambda a, b: -a,
        "1 / a": lambda a, b: 1 / a,
        "fabs(a)": lambda a, b: np.abs(a),
        "fmod(a, b)": np.fmod,
        "floor(a)": lambda a, b: np.floor(a),
        "ceil(a)": lambda a, b: np.ceil(a),
        "trunc(a)": lambda a, b: np.trunc(a),
        "rint(a)": lambda a, b: np.rint(a),
        "round(a)": lambda a, b: np.copysign(np.floor(np.abs(a.astype(np.longdouble)) + 0.5), a),
        "fmax(a, b)": lambda a, b: np.where(a == b, np.where(np.signbit(a), b, a), np.fmax(a, b)),
        "fmin(a, b)": lambda a, b: np.where(a == b, np.where(np.signbit(a), a, b), np.fmin(a, b)),
        "copysign(a, b)": np.copysign,
        "a < b": np.less,
        "a == b": np.equal,
        "a != b": np.not_equal,
        "!(a >= b)": lambda a, b: ~(a >= b),
        "!(a < b || a > b)": lambda a, b: ~((a < b) | (a > b)),
        "isnan(a) + 2 * isinf(b)": lambda a, b: np.isnan(a) + 2 * np.isinf(b),
    }
    check_exact(compute, c_type, c_type, references)


def test_directed_rounding(compute):
    def rounded(exact: np.ndarray, towards: float) -> np.ndarray:
        nearest = exact.astype(np.float32)
        is_short = nearest < exact if towards > 0 else nearest > exact
        return np.where(is_short, np.nextafter(nearest, np.float32(towards)), nearest)

    references = {
        "__fmul_ru(a, b)": lambda a, b: rounded(a.astype(np.float64) * b, np.inf),
        "__fmul_rd(a, b)": lambda a, b: rounded(a.astype(np.float64) * b, -np.inf),
        "__double2float_ru((double)a * b)": lambda a, b: rounded(a.astype(np.float64) * b, np.inf),
        "__int2float_rd(__float_as_int(a))": lambda a, b: rounded(a.view(np.int32).astype(np.float64), -np.inf),
    }
    check_exact(compute, "float", "float", references)


@pytest.mark.parametrize("c_type", INTEGER_TYPES)
def test_integer_operations(compute, c_type):
    def safe(b: np.ndarray) -> np.ndarray:
        return np.where((b == 0) | (b == ~b.dtype.type(0)), 3, b).astype(b.dtype)

    def truncated(a: np.ndarray, b: np.ndarray | int) -> np.ndarray:
        return (a - np.fmod(a, b)) // b

    divisor = f"(b == 0 || b == ({c_type})-1 ? 3 : b)"
    references = {
        "a + b": np.add,
        "a - b": np.subtract,
        "a * b": np.multiply,
        "-a": lambda a, b: -a,
        f"a / {divisor}": lambda a, b: truncated(a, safe(b)),
        f"a % {divisor}": lambda a, b: np.fmod(a, safe(b)),
        "a / 7": lambda a, b: truncated(a, 7),
        "a % 100": lambda a, b: np.fmod(a, 100),
        "a / 16": lambda a, b: truncated(a, 16),
        "a < b ? a : ~b": lambda a, b: np.where(a < b, a, ~b),
        "max(a, b)": np.maximum,
        "(a & b) ^ (a | 5)": lambda a, b: (a & b) ^ (a | 5),
        "a >> (b & 7)": lambda a, b: a >> (b & 7),
        "a << (b & 7)": lambda a, b: a << (b & 7),
        "a >> 2 & 15": lambda a, b: a >> 2 & 15,
        "(signed char)(a >> 3)": lambda a, b: (a >> 3).astype(np.int8),
    }
    check_exact(compute, c_type, c_type, references)


def test_bit_intrinsics(compute):
    def signed(value: int) -> int:
        return value - (value >> 63 << 64)

    references = {
        "__popcll(a)": lambda a, b: a.bit_count(),
        "__clzll(a)": lambda a, b: 64 - a.bit_length(),
        "__clz((u32)a)": lambda a, b: 32 - (a % 2**32).bit_length(),
        "__ffs((u32)a)": lambda a, b: ((a & -a) % 2**32).bit_length(),
        "__brev((u32)a)": lambda a, b: int(f"{a % 2**32:032b}"[::-1], 2),
        "__umul64hi(a, b)": lambda a, b: a * b >> 64,
        "__mul64hi(a, b)": lambda a, b: signed(a) * signed(b) >> 64,
        "__umulhi(a, b)": lambda a, b: (a % 2**32) * (b % 2**32) >> 32,
        "__byte_perm(a, b, 0x5410)": lambda a, b: a % 2**16 | (b % 2**16) << 16,
        "__funnelshift_r(a, a >> 32, b)": lambda a, b: (a >> b % 32) % 2**32,
        "a << 13 | a >> 51": lambda a, b: a << 13 | a >> 51,
    }
    check_exact(compute, "u64", "u64", {text: by_python_integers(wanted) for text, wanted in references.items()})


@pytest.mark.parametrize("target", ["float", "double"])
def test_integers_to_floats(compute, target):
    references = {f"({name})a": lambda a, b, dtype=dtype: a.astype(dtype) for name, dtype in INTEGER_TYPES.items()}
    check_exact(compute, "u64", target, references)


@pytest.mark.parametrize("source", ["float", "double"])
def test_floats_to_integers_saturate(compute, source):
    def saturated(dtype: type) -> Callable:
        limits = np.iinfo(dtype)

        def convert(value: float) -> int:
            return 0 if value != value else int(min(max(value, limits.min), limits.max)) % 2**64

        return lambda a, b: np.array([convert(float(value)) for value in a], np.uint64)

    references = {f"a == a ? ({name})a : 0": saturated(TYPES[name]) for name in ("int", "u32", "i64", "u64")}
    check_exact(compute, source, "u64", references)


@pytest.mark.parametrize("source", ["float", "double"])
def test_rounding_to_half(compute, source):
    references = {"a": lambda a, b: a, "a * b": np.multiply, "(float)half(a)": lambda a, b: a}
    if source == "double":  # just above a tie, which rounding to float first would turn into one
        references["b == b ? 1 + 0x1p-11 + 0x1p-40 : a"] = lambda a, b: np.where(b == b, 1 + 2.0**-10, a)
    check_exact(compute, source, "half", references)


def test_rounding_to_bfloat16(compute):
    head = """DEVICE float through_bfloat16(float x) {
    #if __CUDA_ARCH__ >= 800
      u16 bits; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    #else
      u32 all = __float_as_uint(x); u16 bits = x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
    #endif
      return __uint_as_float((u32)bits << 16);
    }"""
    check_exact(compute, "float", "float", {"through_bfloat16(a)": lambda a, b: a.astype(ml_dtypes.bfloat16)}, head)


@pytest.mark.parametrize(("source", "sign"), [("int", "i"), ("u32", "u")])
def test_dot_products_within_words(compute, source, sign):
    def dot(count, first_byte):
        def reference(a, b):
            parts, all_bytes = a.view(f"{sign}{4 // count}").reshape(-1, count), b.view(f"{sign}1").reshape(-1, 4)
            return (parts.astype(np.int64) * all_bytes[:, first_byte : first_byte + count]).sum(axis=1) + a

        return reference

    references = {"__dp4a(a, b, a)": dot(4, 0), "__dp2a_lo(a, b, a)": dot(2, 0), "__dp2a_hi(a, b, a)": dot(2, 2)}
    check_exact(compute, source, source, references)
