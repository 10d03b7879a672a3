"""The threads that run the batches of one replica."""

import math
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from time import monotonic
from typing import Any

import numpy as np

from onnx_gpu.errors import EPFail, Fail, InvalidArgument, OnnxGpuError
from onnx_gpu.execution.compiling import WouldCompile, may_compile
from onnx_gpu.serve.gpus import Gpus
from onnx_gpu.serve.job_queue import Job, JobQueue, Outcome
from onnx_gpu.serve.refusal import Refusal
from onnx_gpu.serve.settings import logger
from onnx_gpu.serve.tensors import Array
from onnx_gpu.session.inference_session import InferenceSession
from onnx_gpu.session.options import RunOptions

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
    def __init__(
        self,
        title: str,
        session: InferenceSession,
        queue: JobQueue,
        gpus: Gpus,
        timeout: float,
        compiler: "CompilingWorker | None",
    ) -> None:
        super().__init__(name="onnx_gpu.serve", daemon=True)  # a run that hangs must not keep the process
        self._title, self._session, self._queue, self._gpus, self._timeout = title, session, queue, gpus, timeout
        self._compiler = compiler

    def run(self) -> None:
        may_compile.set(self._compiler is None)
        while batch := self._take():
            if len(batch) == 1:
                self._finish(batch[0], self._run_alone(batch[0], RunOptions()))
            elif not self._run_together(batch):
                self._retry_each(batch)
            del batch  # an idle thread holds no tensors

    def _take(self) -> list[Job]:
        return self._queue.take()

    def _finish(self, job: Job, outcome: Outcome | None) -> None:
        if outcome is not None:
            self._queue.finish(job, outcome)

    def _leave_to_compiler(self, batch: list[Job]) -> None:
        assert self._compiler is not None
        self._compiler.hand_over(batch)

    def _retry_each(self, batch: list[Job]) -> None:
        """Those that prove slow go last."""
        slow = []
        for job in batch:
            limit = TimeLimit(self._timeout * _SHARE_FOR_A_RETRY)
            outcome = self._run_alone(job, limit)
            if isinstance(outcome, Refusal) and limit.terminate:
                slow.append(job)
            else:
                self._finish(job, outcome)
        for job in slow:
            self._finish(job, self._run_alone(job, RunOptions()))

    def _run_together(self, batch: list[Job]) -> bool:
        """False if each job must run alone, since one of them may have spoilt the batch."""
        names = batch[0].header.output_names
        limit = TimeLimit(self._timeout * _SHARE_FOR_A_BATCH)
        try:
            feed = {name: np.concatenate([job.feed[name] for job in batch]) for name in batch[0].feed}
            results = self._run(batch, feed, limit)
        except WouldCompile:
            self._leave_to_compiler(batch)
            return True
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

    def _run_alone(self, job: Job, options: RunOptions) -> Outcome | None:
        """None if the compiling worker has taken it over."""
        try:
            results = self._run([job], job.feed, options)
        except WouldCompile:
            self._leave_to_compiler([job])
            return None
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


class CompilingWorker(Worker):
    """Runs the batches that need a new plan or kernel, one at a time, so that its replica's other workers go on."""

    def __init__(self, title: str, session: InferenceSession, queue: JobQueue, gpus: Gpus, timeout: float) -> None:
        super().__init__(title, session, queue, gpus, timeout, None)
        self._batches: SimpleQueue[list[Job]] = SimpleQueue()

    def hand_over(self, batch: list[Job]) -> None:
        """An empty one ends the thread."""
        self._queue.count_waiting(len(batch))
        self._batches.put(batch)

    def _take(self) -> list[Job]:
        batch = self._batches.get()
        self._queue.count_waiting(-len(batch))
        return batch


def why_not_batched(names: Sequence[str], results: Sequence[Any], rows: int) -> str | None:
    for name, array in zip(names, results, strict=True):
        if array is None or array.shape[:1] != (rows,):
            found = "no value" if array is None else f"shape {list(array.shape)}"
            return f"the first axis of output {name!r} is not the batch: it has {found} for a batch of {rows}"
    return None
