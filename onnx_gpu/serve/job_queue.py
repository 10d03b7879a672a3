"""Requests that wait for a run. The event loop puts them in, and the replicas' threads take them out in batches."""

import asyncio
import threading
from collections import deque
from collections.abc import Hashable
from time import monotonic

from onnx_gpu.serve.codec import Header
from onnx_gpu.serve.metrics import ModelStatistics
from onnx_gpu.serve.refusal import Refusal
from onnx_gpu.serve.tensors import Array
from onnx_gpu.session.options import RunOptions

Outcome = list[Array] | Refusal


class Job:
    __slots__ = "answer", "feed", "header", "is_abandoned", "queued_at", "run"

    def __init__(self, header: Header, feed: dict[str, Array], answer: asyncio.Future[Outcome]) -> None:
        self.header, self.feed, self.answer = header, feed, answer
        self.queued_at = monotonic()
        self.is_abandoned = False
        self.run: tuple[RunOptions, list[Job]] | None = None  # while it runs, with all the jobs that share the run


class _Group:
    """Jobs that can share a run, oldest first."""

    __slots__ = "jobs", "rows"

    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        self.rows = 0


class JobQueue:
    """Waking a thread costs more than a small model's run, so each way there is one wake for a turn of the loop."""

    def __init__(self, capacity: int, batch_rows: int, delay_seconds: float, statistics: ModelStatistics) -> None:
        self.batch_rows = batch_rows  # 0 gives each job its own run
        self.length = 0
        self._capacity, self._delay, self._statistics = capacity, delay_seconds, statistics
        self._groups: dict[Hashable, _Group] = {}
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._is_closed = self._is_wake_due = self._is_delivery_due = False
        self._finished: deque[tuple[Job, Outcome]] = deque()

    def check_room(self) -> None:
        if self.length >= self._capacity:
            raise Refusal(429, f"the model's queue is full, with {self._capacity} requests; try again later")

    def put(self, job: Job) -> bool:
        """False if the queue is closed."""
        header = job.header
        with self._lock:
            if self._is_closed:
                return False
            self.check_room()
            if (group := self._groups.get(header.batch_key)) is None:
                group = self._groups[header.batch_key] = _Group()
            group.jobs.append(job)
            group.rows += header.rows
            self.length += 1
        if not self._is_wake_due:
            self._is_wake_due = True
            job.answer.get_loop().call_soon(self._wake_takers)
        return True

    def abandon(self, job: Job) -> None:
        """Nobody waits for it any more. It leaves the queue, or stops its run unless another job needs that."""
        job.is_abandoned = True
        with self._lock:
            group = self._groups.get(job.header.batch_key)
            if group and job in group.jobs:
                group.jobs.remove(job)
                self._count_out(job, group)
        if run := job.run:
            options, sharers = run
            if all(each.is_abandoned for each in sharers):
                options.terminate = True

    def take(self) -> list[Job]:
        """Wait for a batch. It is empty once the queue is closed and drained."""
        with self._lock:
            while self._groups or not self._is_closed:
                now = monotonic()
                if group := self._ready_group(now):
                    return self._take_from(group, now)
                oldest = min((group.jobs[0].queued_at for group in self._groups.values()), default=None)
                self._changed.wait(None if oldest is None else min(oldest + self._delay - now, threading.TIMEOUT_MAX))
        return []

    def count_waiting(self, jobs: int) -> None:
        """Jobs that were taken, but now wait for the compiler, still take up room."""
        with self._lock:
            self.length += jobs

    def finish(self, job: Job, outcome: Outcome) -> None:
        self._finished.append((job, outcome))
        if not self._is_delivery_due:
            self._is_delivery_due = True
            try:
                job.answer.get_loop().call_soon_threadsafe(self._deliver)
            except RuntimeError:  # the loop has closed, so nobody waits
                self._finished.clear()
                self._is_delivery_due = False

    def close(self) -> None:
        """What is queued still runs."""
        with self._lock:
            self._is_closed = True
            self._changed.notify_all()

    def _wake_takers(self) -> None:
        self._is_wake_due = False
        with self._lock:
            self._changed.notify_all()

    def _deliver(self) -> None:
        self._is_delivery_due = False
        while self._finished:
            job, outcome = self._finished.popleft()
            if not job.answer.done():
                job.answer.set_result(outcome)

    def _ready_group(self, now: float) -> _Group | None:
        """Of those that are full or have waited their time, the one with the oldest job."""
        # A full queue can bring no more rows, so to wait on would only turn requests away.
        due = now if self._is_closed or self.length >= self._capacity else now - self._delay
        chosen = None
        for group in self._groups.values():
            queued_at = group.jobs[0].queued_at
            is_ready = queued_at <= due or group.rows >= self.batch_rows
            if is_ready and (chosen is None or queued_at < chosen.jobs[0].queued_at):
                chosen = group
        return chosen

    def _take_from(self, group: _Group, now: float) -> list[Job]:
        batch: list[Job] = []
        rows, jobs = 0, group.jobs
        while jobs and (not batch or rows + jobs[0].header.rows <= self.batch_rows):
            batch.append(job := jobs.popleft())
            rows += job.header.rows
            self._count_out(job, group)
            self._statistics.queue_seconds.observe(now - job.queued_at)
        self._statistics.batch_rows.observe(rows)
        return batch

    def _count_out(self, job: Job, group: _Group) -> None:
        group.rows -= job.header.rows
        self.length -= 1
        if not group.jobs:
            del self._groups[job.header.batch_key]
