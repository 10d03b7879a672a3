"""Whether onnx_gpu gives onnxruntime's outputs at every run, and ends up launching one graph for each."""

import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from benchmarks.gpu.device_timing import observed_by
from benchmarks.gpu.job import Job
from benchmarks.gpu.measurement import AGREES, PASSES_BEFORE_CHECK, compare, worst
from benchmarks.gpu.run_onnx_gpu import describe_session, open_session
from benchmarks.processes import FAILED, NotRun, Outcome
from onnx_gpu import Stream
from onnx_gpu.providers.cuda.launch import Issue, Launch, Observer


class _SubmissionCounter(Observer):
    graphs = lists = 0

    def issuing(self, launches: Sequence[Launch], stream: Stream) -> Sequence[Launch]:
        self.lists += 1
        return launches

    def replaying(self, graph: Issue, stands_for: Callable[[], Iterable[Launch]]) -> Issue:
        self.graphs += 1
        return graph


def check_agreement(job: Job) -> Outcome:
    """With numpy arrays at both ends. The passes take in the direct launches, the capture and the replay."""
    feeds = list(map(job.export.read_feed, job.calls))
    expected = _run_onnxruntime(job, feeds)
    session, comparisons = open_session(job), []

    def run(call: int) -> tuple[int, int]:
        counter = _SubmissionCounter()
        with observed_by(counter):
            comparisons.append(compare(session.run(None, feeds[call]), expected[call], job.tolerance))
        return counter.graphs, counter.lists

    for call in [*job.calls] * PASSES_BEFORE_CHECK:
        run(call)
    submissions = {run(call) for call in job.calls}
    outcome = describe_session(session) | worst(comparisons)
    if outcome["status"] != AGREES:
        return outcome
    if others := submissions - {(1, 0)}:
        detail = "in one run, graph launches: {}, segments launched kernel by kernel: {}".format(*max(others))
        return outcome | {"status": FAILED, "detail": "; ".join([detail, *outcome["fallbacks"]])}
    return outcome | {"detail": f"one graph launch for each run; {outcome['detail']}"}


def _run_onnxruntime(job: Job, feeds: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if importlib.util.find_spec("onnxruntime") is None:
        raise NotRun("onnxruntime is not installed")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # several of these run at once
    oracle = onnxruntime.InferenceSession(str(job.export.model), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in oracle.get_outputs()]
    return [dict(zip(names, oracle.run(None, feed), strict=True)) for feed in feeds]
