"""Each measurement gives our time and the time that it is held against, in microseconds of this thread's CPU time."""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnx_gpu import DeviceTensor, InferenceSession, Stream
from tests.models.catalog import model_path, read_feeds
from tests.support import CPU, CUDA, node_model

Feed: TypeAlias = dict[str, Any]

_ROUNDS = 15
_CALLS = 200


class Times(NamedTuple):
    ours: float
    against: float | None
    calls: int | None = None  # of onnx_gpu's own Python functions, in one run


def open_and_warm_up(model: str, **options: Any) -> tuple[InferenceSession, Feed]:
    session, feed = InferenceSession(model_path(model), providers=[(CUDA, options)]), read_feeds(model)[0]
    for _ in range(3):
        session.run(None, feed)
    return session, feed


def replayed_minilm() -> Times:
    session, feed = open_and_warm_up("minilm")
    return _against_one_node(lambda: session.run(None, feed))


def queued_minilm(into_targets: bool) -> Times:
    """Device tensors at both ends, on a stream that nobody waits for."""
    (session, arrays), stream = open_and_warm_up("minilm"), Stream()
    feed = {name: DeviceTensor.from_numpy(array) for name, array in arrays.items()}
    names = [argument.name for argument in session.get_outputs()]
    out = dict(zip(names, session.run(None, feed, device_outputs=True), strict=True)) if into_targets else None
    return _against_one_node(lambda: session.run(None, feed, device_outputs=True, stream=stream, out=out))


def first_seen_minilm() -> Times:
    (session, feed), (uncaptured, _) = open_and_warm_up("minilm"), open_and_warm_up("minilm", enable_cuda_graph=0)

    def at(length: int) -> Feed:
        return {name: np.resize(array, (1, length)) for name, array in feed.items()}

    for length in (128, 8):  # so that the slab need not grow, and nothing is left to lower
        session.run(None, at(length))
    gc.collect()  # or one pass over all that lowering made would fall, by chance, into one of the timed runs
    first_seen, repeated = [], []
    for length in np.random.default_rng(0).permutation(range(9, 128)):
        first_seen.append(_once(session, at(length)))
        uncaptured.run(None, at(length))
        repeated.append(_once(uncaptured, at(length)))
    return Times(statistics.mean(first_seen), statistics.mean(repeated))


def first_seen_detector() -> Times:
    session, _ = open_and_warm_up("ocr6_det")
    sides = np.random.default_rng(0).permutation([(h, w) for h in range(320, 641, 32) for w in range(320, 641, 32)])
    session.run(None, {"x": np.zeros((1, 3, 640, 640), np.float32)})
    ours = [_once(session, {"x": np.zeros((1, 3, height, width), np.float32)}) for height, width in sides[:60]]
    return Times(statistics.mean(ours), None)


def decode_step() -> Times:
    session, _ = open_and_warm_up("smollm2_kv")
    feed, times = read_feeds("smollm2_kv")[1], []
    names = [argument.name for argument in session.get_inputs() if argument.name.startswith("past")]
    for _ in range(100):
        start = time.thread_time_ns()
        _, *cache = session.run(None, feed, device_outputs=True)
        times.append((time.thread_time_ns() - start) / 1000)
        mask = np.pad(feed["attention_mask"], ((0, 0), (0, 1)), constant_values=1)
        feed |= {"attention_mask": mask, **dict(zip(names, cache, strict=True))}
    return Times(statistics.median(times), None, python_calls(lambda: session.run(None, feed, device_outputs=True)))


def python_calls(run: Callable[[], object]) -> int:
    """Unlike a time, this is the same on any machine."""
    calls: list[bool] = []
    sys.setprofile(lambda frame, event, _: calls.append(event == "call" and _is_ours(frame)))
    try:
        run()
    finally:
        sys.setprofile(None)
    return sum(calls)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("onnx_gpu.")


def _against_one_node(run: Callable[[], object]) -> Times:
    import onnxruntime

    model, tiny = node_model("Relu", [np.zeros((1, 4), np.float32)])
    baseline = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CPU])
    ours, against = _in_turns(run, lambda: baseline.run(None, tiny))
    return Times(ours, against, python_calls(run))


def _once(session: InferenceSession, feed: Feed) -> float:
    start = time.thread_time_ns()
    session.run(None, feed)
    return (time.thread_time_ns() - start) / 1000


def _in_turns(*calls: Callable[[], object]) -> list[float]:
    """For each call, the least over the rounds of its mean time. Whatever else the machine does can only add."""
    least = [float("inf")] * len(calls)
    for _ in range(_ROUNDS):
        for position, call in enumerate(calls):
            start = time.thread_time_ns()
            for _ in range(_CALLS):
                call()
            least[position] = min(least[position], (time.thread_time_ns() - start) / _CALLS / 1000)
    return least
