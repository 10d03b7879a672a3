import itertools

import numpy as np
import pytest

from onnx_gpu.device.device import get_device
from onnx_gpu.providers.cuda.libraries import cublaslt_api
from onnx_gpu.providers.cuda.libraries.caches import forget_setups
from onnx_gpu.providers.cuda.libraries.cublaslt import set_up_gemm
from onnx_gpu.providers.cuda.libraries.handles import LibraryHandles
from onnx_gpu.providers.cuda.libraries.problems import LibraryRefusal, MatrixLayout
from tests.cuda.libraries.harness import (
    FLOAT16,
    FLOAT64,
    DeviceCase,
    check,
    gemm_case,
    gemm_problem,
    int8_case,
    int8_problem,
)

pytestmark = pytest.mark.cuda

# Changes to a product of (5, 16) and (16, 24).
SHAPES_AND_LAYOUTS = {
    "dense": {},
    "odd sizes": {"m": 3, "n": 7, "k": 5},
    "long k": {"k": 2048},
    "one row with a meaningless stride": {"m": 1, "a": MatrixLayout(0), "out": MatrixLayout(1)},
    "one column": {"n": 1},
    "outer product": {"k": 1},
    "a transposed": {"a": MatrixLayout(5, transposed=True)},
    "b transposed": {"b": MatrixLayout(16, transposed=True)},
    "both transposed and padded": {"a": MatrixLayout(8, transposed=True), "b": MatrixLayout(24, transposed=True)},
    "padded rows": {"a": MatrixLayout(19), "b": MatrixLayout(32), "out": MatrixLayout(27)},
    "a barely aligned": {"a": MatrixLayout(16, alignment=4)},
    "b barely aligned": {"b": MatrixLayout(24, alignment=4)},
    "out barely aligned": {"out": MatrixLayout(24, alignment=4)},
    "batched": {"batch": 3},
    "batches of odd sizes": {"batch": 3, "m": 3, "n": 7, "k": 5},
    "one b for all batches": {"batch": 3, "b": MatrixLayout(24)},
    "one a for all batches": {"batch": 3, "a": MatrixLayout(16)},
    "interleaved heads": {
        "batch": 3,
        "a": MatrixLayout(48, batch_stride=16),
        "b": MatrixLayout(48, transposed=True, batch_stride=16),
        "out": MatrixLayout(72, batch_stride=24),
    },
    "scaled": {"alpha": -0.5},
    "beta without c": {"beta": 1.0},
    "c": {"c": MatrixLayout(32, alignment=16), "alpha": 0.5, "beta": -0.75},
    "one c for all batches": {"batch": 2, "c": MatrixLayout(24), "beta": 1.0},
}


@pytest.mark.parametrize("changes", SHAPES_AND_LAYOUTS.values(), ids=SHAPES_AND_LAYOUTS)
def test_shapes_and_layouts(dtype, changes):
    check(gemm_case(gemm_problem(dtype, **changes)))


@pytest.mark.parametrize(("bias", "activation"), list(itertools.product([False, True], [None, "relu", "gelu_tanh"])))
@pytest.mark.parametrize("batch", [1, 2])
def test_epilogues(dtype, batch, bias, activation):
    # The library's GELU may use the hardware's approximate tanh, which is about as precise as TF32.
    check(gemm_case(gemm_problem(dtype, batch, bias=bias, activation=activation, allow_tf32=activation == "gelu_tanh")))


def test_the_activation_comes_after_c_and_the_bias(dtype):
    check(gemm_case(gemm_problem(dtype, c=MatrixLayout(24), beta=1.0, bias=True, activation="relu")))


def test_float64_keeps_its_precision_in_alpha_and_beta():
    check(gemm_case(gemm_problem(FLOAT64, 2, alpha=1 / 3, c=MatrixLayout(24), beta=0.1)))


@pytest.mark.parametrize("allow_tf32", [False, True])
def test_float32_at_tensor_core_sizes_is_as_precise_as_was_asked(allow_tf32):
    check(gemm_case(gemm_problem(m=128, n=128, k=256, allow_tf32=allow_tf32)))


def test_float16_sums_in_float32():
    case = gemm_case(gemm_problem(FLOAT16, m=8, n=8, k=8192))
    case.arrays["a"][:] = case.arrays["b"][:] = 1  # a running sum in float16 sticks at 2048
    np.testing.assert_array_equal(DeviceCase(case).run(), 8192)


def test_layers_that_share_a_plan_keep_their_own_biases():
    handles = LibraryHandles(get_device())
    layers = [DeviceCase(gemm_case(gemm_problem(bias=True), seed), handles) for seed in range(2)]
    for layer in layers:
        layer.case.assert_matches(layer.run())


def test_the_workspace_is_bounded():
    assert set_up_gemm(gemm_problem(FLOAT16, m=1024, n=1024, k=1 << 18), get_device()).workspace_bytes <= 32 << 20


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dtype": np.dtype(np.int32)}, "does not multiply int32"),
        ({"c": MatrixLayout(0), "beta": 1.0}, "overlap"),
        ({"batch": 2, "a": MatrixLayout(16, batch_stride=-80)}, "negative"),
    ],
)
def test_refusals_give_the_cause(changes, cause):
    with pytest.raises(LibraryRefusal, match=f"cuBLASLt cannot run.*{cause}"):
        set_up_gemm(gemm_problem()._replace(**changes), get_device())


@pytest.mark.parametrize("sizes", [{}, {"m": 1, "n": 4, "k": 4}, {"m": 33, "n": 48, "k": 1024}])
def test_int8_is_exact(sizes):
    check(int8_case(int8_problem(**sizes)))


@pytest.mark.parametrize(
    "changes",
    [
        {"n": 22},
        {"k": 18},
        {"b": MatrixLayout(24)},
        {"a": MatrixLayout(8, transposed=True)},
        {"a": MatrixLayout(18)},
        {"a": MatrixLayout(16, alignment=2)},
        {"activation": "relu"},
    ],
)
def test_int8_outside_the_documented_rules_is_refused(emulator, changes):
    with pytest.raises(LibraryRefusal, match="NOT_SUPPORTED"):
        set_up_gemm(int8_problem(**changes), get_device())


@pytest.fixture
def searches(monkeypatch):
    """Grows with each call of the heuristic, from a start at which nothing is remembered."""
    set_up_gemm(gemm_problem(), get_device())  # the known-answer check searches too
    forget_setups()
    calls, library = [], cublaslt_api.library()
    real = library.cublasLtMatmulAlgoGetHeuristic
    monkeypatch.setattr(library, "cublasLtMatmulAlgoGetHeuristic", lambda *rest: calls.append(None) or real(*rest))
    return calls


def test_nearby_sizes_share_one_search_until_it_is_forgotten(emulator, searches):
    for m in 40, 33, 57, 64:
        check(gemm_case(gemm_problem(m=m, bias=True)))
    assert len(searches) == 1
    forget_setups()
    set_up_gemm(gemm_problem(m=40, bias=True), get_device())
    assert len(searches) == 2


@pytest.mark.parametrize(
    "changes",
    [{"m": 65}, {"k": 15}, {"n": 22}, {"bias": True}, {"dtype": FLOAT16}, {"a": MatrixLayout(16, alignment=4)}],
    ids=str,
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_distant_size_or_another_alignment_gets_its_own_search(searches, changes, order):
    for each in [{}, changes][::order]:
        check(gemm_case(gemm_problem(**({"m": 40} | each))))
    assert len(searches) == 2


def test_an_algorithm_that_fails_its_check_is_replaced(emulator, searches):
    for k in 64, 60, 56:  # the stand-in splits a k of 64, and no shorter one
        check(gemm_case(gemm_problem(k=k)))
    assert len(searches) == 2


def test_a_new_size_describes_only_the_matrices_that_changed(emulator, monkeypatch):
    forget_setups()
    handles, addresses = LibraryHandles(get_device()), {"a": 256, "b": 512, "out": 768, "bias": 1024}
    set_up_gemm(gemm_problem(m=41, bias=True), get_device()).prepare(handles, **addresses)
    made, real = [], cublaslt_api.call
    monkeypatch.setattr(cublaslt_api, "call", lambda function, *rest: made.append(function) or real(function, *rest))
    set_up_gemm(gemm_problem(m=43, bias=True), get_device()).prepare(handles, **addresses)
    assert made == ["cublasLtMatrixLayoutCreate"] * 2
