"""What a user of a decoder waits for when its kernels are in the cache, and its plans are not."""

import gc
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx

from benchmarks.host.measurements import Times
from onnx_gpu import InferenceSession
from onnx_gpu.providers.cuda.planning import stored_plans
from onnx_gpu.providers.cuda.running.planner import Planner
from tests.models.catalog import model_path, read_feeds
from tests.support import CUDA

_ROUNDS = 3
_LONGEST = 1100


def deep_lowering() -> Times:
    """smollm2_kv's 30 layers, against the model cut off after two. The values of the third stand in for its head."""
    path = model_path("smollm2_kv")
    shallow = onnx.load(path)
    outputs = shallow.graph.output  # the logits, and then each layer's keys and values
    del outputs[7:], outputs[5], outputs[0]
    rounds = [[_planning_time(model) for model in (path, shallow)] for _ in range(_ROUNDS)]
    deep, against = map(min, zip(*rounds, strict=True))
    return Times(deep, against)


def slowest_step(model: str) -> Times:
    """Of those after the second, while the cache grows to its longest. The first round only fills the kernel cache."""
    rounds = [_step_times(model)[2:] for _ in range(1 + _ROUNDS)][1:]
    return Times(min(map(max, rounds)), min(map(statistics.median, rounds)))


def _planning_time(model: Path | onnx.ModelProto) -> float:
    """For a prompt and one token. It includes looking for the plans in an empty cache, and storing them."""
    times, plan_for = [], Planner.plan_for

    def timed(*arguments: Any) -> Any:
        start = time.thread_time_ns()
        plan = plan_for(*arguments)
        times.append((time.thread_time_ns() - start) / 1000)
        return plan

    session = InferenceSession(model, providers=[CUDA])
    with _no_stored_plans(), mock.patch.object(Planner, "plan_for", timed):
        for feed in read_feeds("smollm2_kv"):
            session.run(None, feed, device_outputs=True)
    return sum(times)


def _step_times(model: str) -> list[float]:
    gc.collect()
    session, (prompt, feed), times = InferenceSession(model_path(model), providers=[CUDA]), read_feeds(model), []
    names = [argument.name for argument in session.get_inputs() if argument.name.startswith("past")]
    with _no_stored_plans():
        _, *cache = session.run(None, prompt, device_outputs=True)
        batch, start_length = feed["attention_mask"].shape
        for length in range(start_length, _LONGEST + 1):
            feed |= {"attention_mask": np.ones((batch, length), np.int64), **dict(zip(names, cache, strict=True))}
            start = time.thread_time_ns()
            _, *cache = session.run(None, feed, device_outputs=True)
            times.append((time.thread_time_ns() - start) / 1000)
    return times


@contextmanager
def _no_stored_plans() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(stored_plans, "cache_folder", lambda: Path(folder)):
        yield
