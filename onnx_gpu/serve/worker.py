"""The runs of one replica: its warm-up, and then the threads that run its batches."""

import math
import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy as np

from onnx_gpu.errors import EPFail, Fail, InvalidArgument, OnnxGpuError
from onnx_gpu.serve.gpus import Gpus
from onnx_gpu.serve.job_queue import Job, JobQueue, Outcome
from onnx_gpu.serve.refusal import Refusal
from onnx_gpu.serve.settings import logger
from onnx_gpu.serve.signature import Signature
from onnx_gpu.serve.tensors import Array
from onnx_gpu.session.inference_session import InferenceSession
from onnx_gpu.session.options import RunOptions
from onnx_gpu.tools.random_inputs import make_random_inputs

# Shares of the timeout. A request that never ends must leave the others of its batch the time to run without it.
_SHARE_FOR_A_BATCH = 1 / 2
_SHARE_FOR_A_RETRY = 1 / 8


class TimeLimit(RunOptions):
    """`terminate` turns true when the time is up. A run looks at it between steps, so no timer is needed."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._deadline = monotonic() + seconds

    @property
    def terminate(self) -> bool:
        return monotonic() > self._deadline

    @terminate.setter
    def terminate(self, is_stopped: bool) -> None:
        if is_stopped:
            self._deadline = -math.inf


class Worker(threading.Thread):
    def __init__(self, title: str, session: InferenceSession, queue: JobQueue, gpus: Gpus, timeout: float) -> None:
        super().__init__(name="onnx_gpu.serve", daemon=True)  # a run that hangs must not keep the process
        self._title, self._session, self._queue, self._gpus, self._timeout = title, session, queue, gpus, timeout

    def run(self) -> None:
        while batch := self._queue.take():
            if len(batch) == 1:
                self._queue.finish(batch[0], self._run_alone(batch[0], RunOptions()))
            elif not self._run_together(batch):
                self._retry_each(batch)
            del batch  # an idle thread holds no tensors

    def _retry_each(self, batch: list[Job]) -> None:
        """Those that prove slow go last."""
        slow = []
        for job in batch:
            limit = TimeLimit(self._timeout * _SHARE_FOR_A_RETRY)
            outcome = self._run_alone(job, limit)
            if isinstance(outcome, Refusal) and limit.terminate:
                slow.append(job)
            else:
                self._queue.finish(job, outcome)
        for job in slow:
            self._queue.finish(job, self._run_alone(job, RunOptions()))

    def _run_together(self, batch: list[Job]) -> bool:
        """False if each job must run alone, since one of them may have spoilt the batch."""
        names = batch[0].header.output_names
        limit = TimeLimit(self._timeout * _SHARE_FOR_A_BATCH)
        try:
            feed = {name: np.concatenate([job.feed[name] for job in batch]) for name in batch[0].feed}
            results = self._run(batch, feed, limit)
        except Exception:
            if limit.terminate and not all(job.is_abandoned for job in batch):
                logger.warning(
                    "A batch of %s was stopped at half the timeout; if it was only slow, raise --timeout-seconds "
                    "or lower the batch size",
                    self._title,
                )
            return False
        if not self._keeps_rows(names, results, sum(job.header.rows for job in batch)):
            return False
        start = 0
        for job in batch:
            end = start + job.header.rows
            self._queue.finish(job, [array[start:end] for array in results])
            start = end
        return True

    def _run_alone(self, job: Job, options: RunOptions) -> Outcome:
        try:
            results = self._run([job], job.feed, options)
        except Exception as error:
            return self._refusal_for(error)
        if self._queue.batch_rows:
            self._keeps_rows(job.header.output_names, results, job.header.rows)
        return results

    def _run(self, jobs: list[Job], feed: dict[str, Array], options: RunOptions) -> list[Array]:
        if self._gpus.failure:
            raise EPFail(self._gpus.failure)
        run = options, jobs
        is_wanted = False
        for job in jobs:
            job.run = run  # first, so that `abandon` either finds the run or is seen here
            is_wanted = is_wanted or not job.is_abandoned
        try:
            if not is_wanted:
                raise Fail("nobody waits for this run")
            return self._session.run(jobs[0].header.output_names, feed, options)
        except EPFail:
            self._gpus.check_after_failure()
            raise
        finally:
            for job in jobs:
                job.run = None

    def _keeps_rows(self, names: Sequence[str], results: Sequence[Any], rows: int) -> bool:
        """A model that fails this once could pass it later by chance, so it is never batched again."""
        problem = why_not_batched(names, results, rows)
        if problem and self._queue.batch_rows:
            self._queue.batch_rows = 0
            logger.warning("%s is no longer batched: %s", self._title, problem)
        return problem is None

    def _refusal_for(self, error: Exception) -> Refusal:
        reason = error.reason if isinstance(error, OnnxGpuError) else str(error)
        if self._gpus.failure:
            return Refusal(503, self._gpus.failure)
        if isinstance(error, MemoryError):
            return Refusal(503, f"out of memory: {reason}")
        if isinstance(error, InvalidArgument | Fail):  # a bad index, or shapes that do not fit a node
            return Refusal(400, reason)
        if isinstance(error, OnnxGpuError):
            logger.error("A run of %s failed: %s", self._title, reason)
            return Refusal(500, reason)
        logger.error("A run of %s failed", self._title, exc_info=error)
        return Refusal(500, f"the run failed with {type(error).__name__}; the server's log has more")


def warm_up(title: str, session: InferenceSession, signature: Signature, limit_seconds: float) -> None:
    """Runs a model on made-up inputs, so that its first request does not wait for kernels to compile.

    They do not suit every model, so a run that rejects them, or never ends, is only a warning.
    """
    options, names = TimeLimit(limit_seconds), list(signature.outputs)
    problem = None
    try:
        feed = make_random_inputs(session.get_inputs(), [])
        # The second run captures a graph. A single row often gets a plan of its own, so a batch needs one more.
        for rows in (1, 1, 2) if signature.max_batch_size > 1 else (1, 1):
            batch = {name: np.concatenate([array[:1]] * rows) for name, array in feed.items()} if rows > 1 else feed
            results = session.run(names, batch, options)
            if signature.max_batch_size:
                problem = problem or why_not_batched(names, results, rows)
    except (InvalidArgument, Fail) as error:
        cause = f"it took over {limit_seconds:g} s" if options.terminate else error.reason
        logger.warning("%s was not warmed up, so its first requests may be slow: %s", title, cause)
    if problem:
        raise InvalidArgument(f"max_batch_size does not suit this model, since {problem}")


def why_not_batched(names: Sequence[str], results: Sequence[Any], rows: int) -> str | None:
    for name, array in zip(names, results, strict=True):
        if array is None or array.shape[:1] != (rows,):
            found = "no value" if array is None else f"shape {list(array.shape)}"
            return f"the first axis of output {name!r} is not the batch: it has {found} for a batch of {rows}"
    return None
