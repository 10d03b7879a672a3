"""`python -m benchmarks.serve`: the server's targets, on loopback and the CPU provider. It takes a minute or two."""

import argparse
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import onnx_gpu
from benchmarks.results import format_table
from benchmarks.serve.client import infer_request, send_all
from benchmarks.serve.models import WIDTH, write_repository
from benchmarks.serve.server_process import ServerProcess, running

_CLIENTS, _REQUESTS, _ROUNDS = 64, 10_000, 5
_QUEUE, _BURSTS, _SETTLING_BURSTS = 64, 15, 5
_SECONDS_IN_ALL = 480


class Finding(NamedTuple):
    target: str
    measured: str
    is_met: bool | None  # None for a figure that has no target


class Cost(NamedTuple):
    cpu_microseconds: float
    per_second: float


def random_rows(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(1).standard_normal((*shape, WIDTH), np.float32)


def _open(root: Path, name: str) -> onnx_gpu.InferenceSession:
    return onnx_gpu.InferenceSession(root / name / "1" / "model.onnx", providers=["CPUExecutionProvider"])


def check_answers(server: ServerProcess, root: Path) -> Iterator[Finding]:
    rows = random_rows(_REQUESTS, 1)
    (expected,) = _open(root, "small").run(None, {"x": rows[:, 0]})
    for model in "small", "small_batched":
        answers, _ = send_all(server.port, [infer_request(model, x, str(n)) for n, x in enumerate(rows)], _CLIENTS)
        answered = {n: answer for n, answer in enumerate(answers) if answer and answer.status == 200}
        wrong = sum(
            answer.request_id() != str(n) or not np.allclose(answer.values(), expected[n], atol=1e-4)
            for n, answer in answered.items()
        )
        lost = _REQUESTS - len(answered)
        target = f"{_CLIENTS} clients, {_REQUESTS:,} requests: none lost or mixed up ({model})"
        yield Finding(target, f"{lost} lost, {wrong} wrong", lost == wrong == 0)


def compare_costs(loads: Sequence[tuple[ServerProcess, list[bytes]]], clients: int) -> list[Cost]:
    """The median of several rounds, in which the loads take turns, so that they share the machine's moods."""
    rounds = [[_cost(server, requests, clients) for server, requests in loads] for _ in range(_ROUNDS)]
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True)]


def _cost(server: ServerProcess, requests: list[bytes], clients: int) -> Cost:
    before = server.cpu_seconds()
    answers, seconds = send_all(server.port, requests, clients)
    if not all(answer and answer.status == 200 for answer in answers):
        raise RuntimeError("a request failed while costs were measured")
    return Cost((server.cpu_seconds() - before) / len(requests) * 1e6, len(requests) / seconds)


def measure_batching(server: ServerProcess) -> Iterator[Finding]:
    rows = random_rows(_REQUESTS // 4, 1)
    loads = [(server, [infer_request(model, x) for x in rows]) for model in ("small", "small_batched")]
    alone, batched = compare_costs(loads, _CLIENTS)
    gain = batched.per_second / alone.per_second
    measured = (
        f"{gain:.2f}x: {batched.per_second:,.0f} against {alone.per_second:,.0f} a second "
        f"(CPU {batched.cpu_microseconds:.0f} against {alone.cpu_microseconds:.0f} us)"
    )
    yield Finding("batching at least doubles throughput (small)", measured, gain >= 2)


def measure_overhead(server: ServerProcess, echo: ServerProcess, root: Path) -> Iterator[Finding]:
    rows = random_rows(_REQUESTS, 1)
    plain = [infer_request("tiny", x) for x in rows]
    with_ids = [infer_request("tiny", x, str(n)) for n, x in enumerate(rows)]
    for label, requests, clients, is_target in [
        ("CPU time at most 1.5 times an echo's (tiny, its run included)", plain, _CLIENTS, True),
        ("  when each request has its own id", with_ids, _CLIENTS, False),
        ("  with one client", plain[: _REQUESTS // 4], 1, False),
    ]:
        ours, bare = (cost.cpu_microseconds for cost in compare_costs([(server, requests), (echo, requests)], clients))
        measured = f"{ours / bare:.2f}x: {ours:.0f} against {bare:.0f} us a request"
        yield Finding(label, measured, ours <= 1.5 * bare if is_target else None)
    session, start = _open(root, "tiny"), time.thread_time()
    for x in rows:
        session.run(None, {"x": x})
    run = (time.thread_time() - start) / len(rows) * 1e6
    yield Finding("  the run's own share, from session.run in a loop", f"{run:.0f} us a request", None)


def measure_overload(server: ServerProcess, echo: ServerProcess) -> Iterator[Finding]:
    burst = [infer_request("slow", random_rows(16))] * (10 * _QUEUE)
    served, refused, echoed, memory = list[float](), list[float](), list[float](), []
    for _ in range(_BURSTS):
        for answer in send_all(server.port, burst, len(burst))[0]:
            if answer and answer.status in (200, 429):
                (served if answer.status == 200 else refused).append(answer.seconds)
        memory.append(server.resident_bytes() / 2**20)
        echoed += [answer.seconds for answer in send_all(echo.port, burst, len(burst))[0] if answer]
    others = _BURSTS * len(burst) - len(served) - len(refused)
    median, slow = np.percentile(refused or [np.inf], [50, 99]) * 1000
    measured = (
        f"{len(refused):,} refused in {median:.0f} ms (p99 {slow:.0f}), "
        f"{len(served):,} served in {statistics.median(served) * 1000:.0f} ms, {others} lost"
    )
    yield Finding("bursts of ten times the queue: refused within 250 ms (p99)", measured, slow < 250 and not others)
    median, slow = np.percentile(echoed, [50, 99]) * 1000
    yield Finding("  the echo, given the same bursts", f"answered in {median:.0f} ms (p99 {slow:.0f})", None)
    settled, latest = max(memory[:_SETTLING_BURSTS]), max(memory[_SETTLING_BURSTS:])
    measured = f"{settled:.0f} MiB in the first {_SETTLING_BURSTS} bursts, {latest:.0f} MiB in the rest"
    yield Finding("bursts of ten times the queue: memory grows under 5%", measured, latest < 1.05 * settled)


def main() -> int:
    argparse.ArgumentParser("python -m benchmarks.serve", description=__doc__).parse_args()
    findings: list[Finding] = []
    for number in signal.SIGALRM, signal.SIGTERM:  # an exit by exception stops the servers too
        signal.signal(number, lambda number, frame: sys.exit("Stopped before the end."))
    signal.alarm(_SECONDS_IN_ALL)
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_repository(root := Path(folder))
            flags = "--host", "127.0.0.1", "--port", 0, "--provider", "cpu", "--max-queue", _QUEUE
            # Idle BLAS threads spin, which would count as the server's time and take the clients' core.
            with (
                running("onnx_gpu", "serve", root, *flags, variables={"OPENBLAS_NUM_THREADS": "1"}) as server,
                running("benchmarks.serve.echo") as echo,
            ):
                findings += check_answers(server, root)
                findings += measure_batching(server)
                findings += measure_overhead(server, echo, root)
                findings += measure_overload(server, echo)
    finally:
        verdicts = {True: "met", False: "MISSED", None: ""}
        print(format_table([(verdicts[each.is_met], each.target, each.measured) for each in findings]))
    return int(any(each.is_met is not None and not each.is_met for each in findings))


if __name__ == "__main__":
    sys.exit(main())
