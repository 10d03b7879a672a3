"""Each measurement gives our time and the time that it is held against, in microseconds of this thread's CPU time."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnx_gpu import InferenceSession
from tests.models.catalog import model_path, read_feeds
from tests.support import CPU, CUDA, node_model

Feed: TypeAlias = dict[str, Any]

_ROUNDS = 15
_CALLS = 200


class Times(NamedTuple):
    ours: float
    against: float | None


def open_and_warm_up(model: str, **options: Any) -> tuple[InferenceSession, Feed]:
    session, feed = InferenceSession(model_path(model), providers=[(CUDA, options)]), read_feeds(model)[0]
    for _ in range(3):
        session.run(None, feed)
    return session, feed


def replayed_minilm() -> Times:
    import onnxruntime

    model, tiny = node_model("Relu", [np.zeros((1, 4), np.float32)])
    baseline = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CPU])
    session, feed = open_and_warm_up("minilm")
    return Times(*_in_turns(lambda: session.run(None, feed), lambda: baseline.run(None, tiny)))


def first_seen_minilm() -> Times:
    (session, feed), (uncaptured, _) = open_and_warm_up("minilm"), open_and_warm_up("minilm", enable_cuda_graph=0)

    def at(length: int) -> Feed:
        return {name: np.resize(array, (1, length)) for name, array in feed.items()}

    for length in (128, 8):  # so that the slab need not grow, and nothing is left to lower
        session.run(None, at(length))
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
    return Times(statistics.median(times), None)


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
