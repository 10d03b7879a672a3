"""Fails each device call in turn, of a model's load and first three runs in a process that has loaded nothing yet."""

import collections
import itertools
import shutil
import warnings

import pytest

from onnx_gpu import DeviceTensor, EPFail, FallbackWarning, OnnxGpuError, OutOfMemory, Stream
from onnx_gpu.device import health
from onnx_gpu.device.device import get_device
from onnx_gpu.providers.cuda import kernel_cache
from onnx_gpu.providers.cuda.libraries import caches, cublaslt, cudnn, handles
from tests.device import lifetimes
from tests.emulator import statuses
from tests.support import CPU, CUDA, assert_same, open_session

pytestmark = pytest.mark.usefixtures("idle_device")


def with_arrays(session, feed):
    return session.run(None, feed)


def queued(session, feed):
    stream = Stream()
    on_gpu = {name: DeviceTensor.from_numpy(array, stream=stream) for name, array in feed.items()}
    return [tensor.numpy() for tensor in session.run(None, on_gpu, device_outputs=True, stream=stream)]


CASES = {
    "product": (lifetimes.layer, lambda seed: lifetimes.layer_feed(6, seed), with_arrays),
    "queued": (lifetimes.both_libraries, lifetimes.both_libraries_feed, queued),
    "loop": (lifetimes.loop, lambda seed: lifetimes.layer_feed(6, seed), with_arrays),
}
FAILURES = {"error": statuses.INVALID_VALUE, "memory": statuses.OUT_OF_MEMORY, "poison": statuses.ILLEGAL_ADDRESS}


def forget_what_the_process_has_loaded():
    kernel_cache._loaded.clear()
    caches.forget_setups()
    for setups in cublaslt._setups, cudnn._setups:
        setups._handles_or_refusal.clear()
    handles._idle_handles.clear()


class Trial:
    def __init__(self, emulator, case):
        make_model, make_feed, self._run = CASES[case]
        self._emulator, self._model = emulator, make_model()
        self._feeds = [make_feed(seed) for seed in range(3)]  # all different, so that a stale result is a wrong one
        self._wanted = [open_session(self._model, CPU).run(None, feed) for feed in self._feeds]

    def errors(self, is_poisoned):
        """Every result is right, and so is a run that is repeated after an error."""
        errors, session = [], None
        for feed, want in zip(self._feeds, self._wanted, strict=True):
            for _ in range(2):
                try:
                    session = session or open_session(self._model, CUDA)
                    got = self._run(session, feed)
                except OnnxGpuError as error:
                    errors.append((type(error), error.reason))
                else:
                    assert_same(got, want, atol=1e-5)
                    assert not (is_poisoned and errors)
                    break
        if session and not is_poisoned:
            assert not any("refused" in each for each in session.explain()["parts"][0]["fallbacks"])
        return errors


def sweep(emulator, case, failure, before_each=lambda: None):
    """How often each kind of call was failed."""
    trial, poisons, failed = Trial(emulator, case), failure == "poison", collections.Counter()
    assert not trial.errors(is_poisoned=False)
    before = lifetimes.settled(emulator)
    for number in itertools.count():
        forget_what_the_process_has_loaded()
        before_each()
        emulator.fail_call(number, FAILURES[failure], poisons=poisons)
        with warnings.catch_warnings(), lifetimes.without_collector():
            warnings.filterwarnings("ignore", "a CUDA graph could not be captured", FallbackWarning)
            errors = trial.errors(poisons)
            where, was_noticed = f"after call {number}, {emulator.failed_call}: {errors}", 0 in health.losses
            emulator.cancel_failures()
            get_device().arena.shrink()
            holdings, in_use = lifetimes.held(emulator)
        if emulator.failed_call is None:
            return failed
        failed[emulator.failed_call] += 1
        assert all(issubclass(kind, EPFail | OutOfMemory) for kind, _ in errors), where
        assert (holdings.open_captures, in_use) == (0, before[1]), where
        if poisons:  # which also fails the calls that destroy things
            assert all("must restart" in reason and "IllegalAddress" in reason for _, reason in errors), where
            assert was_noticed, where
        else:
            assert len(errors) <= 1, where
            assert holdings == before[0], where
    raise AssertionError("unreachable")


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case != "product")) for case in CASES])
def test_any_one_call_may_fail(emulator, case, failure):
    failed = sweep(emulator, case, failure)
    print(f"{failed.total()} calls of {len(failed)} kinds")
    assert {"malloc", "hostAlloc", "memcpyAsync", "moduleLoad", "launchKernel", "eventRecord"} <= failed.keys()
    assert {"streamBeginCapture", "streamEndCapture", "graphInstantiate", "graphLaunch"} <= failed.keys()
    assert ("cublasLtMatmul" in failed, "cudnnBackendExecute" in failed) == (case != "loop", case == "queued")


@pytest.mark.slow
def test_so_may_each_with_an_empty_kernel_cache(emulator, monkeypatch, tmp_path):
    monkeypatch.setenv("ONNX_GPU_CACHE_DIR", str(tmp_path))
    failed = sweep(emulator, "product", "error", lambda: shutil.rmtree(tmp_path, ignore_errors=True))
    print(f"{failed.total()} calls of {len(failed)} kinds")
    assert failed["compileProgram"] == 2
