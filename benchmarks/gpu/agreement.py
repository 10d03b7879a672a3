"""Whether onnx_gpu gives onnxruntime's outputs at every run, and ends up launching one graph for each."""

import importlib.util
from typing import Any
from unittest import mock

from benchmarks.gpu.job import Job
from benchmarks.gpu.measurement import AGREES, PASSES_BEFORE_CHECK, compare, worst
from benchmarks.gpu.run_onnx_gpu import describe_session, open_session
from benchmarks.processes import FAILED, NotRun, Outcome
from onnx_gpu.device import driver
from onnx_gpu.providers.cuda import launch


def check_agreement(job: Job) -> Outcome:
    """With numpy arrays at both ends. The passes take in the direct launches, the capture and the replay."""
    feeds = list(map(job.export.read_feed, job.calls))
    expected = _run_onnxruntime(job, feeds)
    session, comparisons = open_session(job), []

    def run(call: int) -> tuple[int, int]:
        with (
            mock.patch.object(driver, "launch_graph", wraps=driver.launch_graph) as graphs,
            mock.patch.object(launch, "issue_all", wraps=launch.issue_all) as lists,
        ):
            comparisons.append(compare(session.run(None, feeds[call]), expected[call], job.tolerance))
        return graphs.call_count, lists.call_count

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
