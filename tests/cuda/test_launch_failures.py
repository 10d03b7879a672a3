"""A library that plans a call and then fails to queue it costs a second attempt, and never the run."""

import ctypes

import numpy as np
import pytest

from onnx_gpu import DeviceTensor, FallbackWarning, Stream
from onnx_gpu.providers.cuda.libraries import cublaslt_api, cudnn_api
from onnx_gpu.providers.cuda.libraries.caches import forget_setups
from tests.cuda.small_models import cuda_part, launch_names
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda


class Library:
    """Fails the launches of the choices that `fails` picks, by their number in order of appearance."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self.choices, self.failures = monkeypatch, [], 0
        open_session(self.model(), CUDA).run(None, self.feed(0))  # the check at first use
        forget_setups()

    def fail(self, status, fails):
        library = self.api.library()
        real = getattr(library, self.entry_point)

        def launch(*arguments):
            if (choice := self.choice_in(arguments)) not in self.choices:
                self.choices.append(choice)
            if not fails(self.choices.index(choice)):
                return real(*arguments)
            self.failures += 1
            return self.statuses[status]

        self._monkeypatch.setattr(library, self.entry_point, launch)

    def feed(self, seed):
        return {"x": random_array(self.shape, seed=seed)}

    def model(self, before="a = Identity (x)", after="", outputs="y"):
        text = f"g (float{list(self.shape)} x) => ({outputs}) {{ {before}  {self.nodes}  y = Relu (p)  {after} }}"
        return parse_model(text, **self.weights, one=np.float32(1))

    def assert_right(self, session, runs=3):
        oracle = open_session(self.model(), CPU)
        for feed in map(self.feed, range(runs)):
            assert_same(session.run(None, feed), oracle.run(None, feed), atol=1e-5)


class CublasLt(Library):
    api, entry_point, launch_name = cublaslt_api, "cublasLtMatmul", "cublaslt_gemm"
    statuses = {"NOT_SUPPORTED": 15, "EXECUTION_FAILED": 13}  # noqa: RUF012
    shape, nodes, weights = (8, 64), "p = MatMul (a, w)", {"w": random_array((64, 16)) / 8}

    def choice_in(self, arguments):
        return ctypes.string_at(arguments[12], 64)


class Cudnn(Library):
    api, entry_point, launch_name = cudnn_api, "cudnnBackendExecute", "cudnn_convolution"
    statuses = {"NOT_SUPPORTED": 3000, "EXECUTION_FAILED": 5000}  # noqa: RUF012
    shape, nodes, weights = (2, 8, 6, 6), "p = Conv (a, w)", {"w": random_array((8, 8, 3, 3)) / 8}

    def choice_in(self, arguments):
        return arguments[1]  # the execution plan


@pytest.fixture(params=[CublasLt, Cudnn])
def library(request, monkeypatch):
    return request.param(monkeypatch)


either_status = pytest.mark.parametrize("status", ["NOT_SUPPORTED", "EXECUTION_FAILED"])


@either_status
def test_the_next_choice_runs_and_is_captured(library, status):
    library.fail(status, lambda choice: choice == 0)
    session = open_session(library.model(), CUDA)
    library.assert_right(session)
    part = cuda_part(session)
    assert library.launch_name in launch_names(session)
    assert (part["fallbacks"], part["lowerings"], part["captures"], len(library.choices)) == ([], 1, 1, 2)
    assert library.failures == (1 if status == "NOT_SUPPORTED" else 2)


def test_a_failure_that_passes_keeps_the_choice(library):
    library.fail("EXECUTION_FAILED", lambda choice: not library.failures)
    library.assert_right(open_session(library.model(), CUDA))
    assert (library.failures, len(library.choices)) == (1, 1)


@either_status
def test_a_choice_that_first_fails_in_a_capture_is_replaced_too(library, status):
    session = open_session(library.model(), CUDA)
    library.assert_right(session, runs=1)
    library.fail(status, lambda choice: choice == 0)
    library.assert_right(session)
    assert (cuda_part(session)["fallbacks"], cuda_part(session)["captures"], len(library.choices)) == ([], 1, 2)


def test_a_call_that_fails_only_in_captures_stays_with_its_library(emulator, library):
    library.fail("NOT_SUPPORTED", lambda choice: emulator.open_captures)
    session = open_session(library.model(), CUDA)
    with pytest.warns(FallbackWarning, match="could not be captured.*NOT_SUPPORTED"):
        library.assert_right(session)
    assert library.launch_name in launch_names(session)


@either_status
def test_with_no_choice_left_that_session_degrades(library, status, monkeypatch):
    library.fail(status, lambda choice: True)
    session = open_session(library.model(), CUDA)
    with pytest.warns(FallbackWarning, match=f"{library.entry_point} returned .*{status}") as warned:
        library.assert_right(session)
    assert len(warned) == 1
    without_epilogue, own = cuda_part(session)["fallbacks"]
    assert "without its fused epilogue" in without_epilogue and "own, slower kernel" in own
    assert library.launch_name not in launch_names(session)

    monkeypatch.undo()
    later = open_session(library.model(), CUDA)
    library.assert_right(later)
    assert library.launch_name in launch_names(later)


@pytest.mark.filterwarnings("ignore::onnx_gpu.FallbackWarning")
@pytest.mark.parametrize("failing", [1, 1000], ids=["next choice", "degraded"])
def test_an_input_that_was_overwritten_before_the_failure_is_read_as_it_came(library, failing):
    library.fail("NOT_SUPPORTED", lambda choice: choice < failing)
    model, feed = library.model("a = Add (x, one)", outputs="a, y"), library.feed(0)
    x = DeviceTensor.from_numpy(feed["x"])
    got = open_session(model, CUDA).run(None, {"x": x}, out={"a": x}, device_outputs=True, stream=Stream())
    assert_same([each.numpy() for each in got], open_session(model, CPU).run(None, feed), atol=1e-5)
    assert library.failures


@pytest.mark.parametrize("update", ["Neg (x)", "ReduceSum (cache, second)"], ids=["only written", "also read"])
def test_a_cache_that_was_updated_before_the_failure_is_updated_once(monkeypatch, update):
    library = CublasLt(monkeypatch)
    library.fail("NOT_SUPPORTED", lambda choice: choice == 0)
    model = parse_model(
        "g (float[1, 8, 64] cache, float[1, 1, 64] x) => (present, y)"
        f"{{ u = {update}  present = TensorScatter (cache, u, at)  y = MatMul (present, w) }}",
        opset=24,
        **library.weights,
        at=[3],
        second=[1],
    )
    feed = {"cache": random_array((1, 8, 64)), "x": random_array((1, 1, 64))}
    cache = DeviceTensor.from_numpy(feed["cache"])
    _, y = open_session(model, CUDA).run(None, feed | {"cache": cache}, out={"present": cache})
    assert_same([cache.numpy(), y], open_session(model, CPU).run(None, feed), atol=1e-5)
    assert library.failures == 1


@pytest.mark.filterwarnings("ignore::onnx_gpu.FallbackWarning")
@pytest.mark.parametrize("failing", [1, 1000], ids=["next choice", "degraded"])
@pytest.mark.parametrize("device_outputs", [False, True])
def test_a_seeded_sequence_skips_nothing(monkeypatch, device_outputs, failing):
    library = CublasLt(monkeypatch)
    model = library.model("a = RandomUniformLike <seed = 1.0> (x)", outputs="a, y")

    def sequence():
        session = open_session(model, CUDA)
        runs = [session.run(None, library.feed(0), device_outputs=device_outputs)[0] for _ in range(2)]
        return [each.numpy() if device_outputs else each for each in runs]

    want = sequence()
    library.fail("NOT_SUPPORTED", lambda choice: choice < failing)
    np.testing.assert_array_equal(sequence(), want)
    assert library.failures
