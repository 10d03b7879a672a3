"""Runs for long on the count-only emulator, and fails if anything that the process holds grows after warm-up."""

import argparse
import gc
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

from onnx_gpu import Stream
from onnx_gpu.device.device import get_device
from tests.cuda import small_models
from tests.device import lifetimes
from tests.emulator import install
from tests.emulator.cache import TEST_CACHE
from tests.emulator.gpu import EmulatedGpu
from tests.support import CUDA, open_session

_ROUNDS, _WARM_ROUNDS = 10, 3

# How far the second half of the measured rounds may stand above the first. Bounded caches hold other shapes at each
# look, and allocators round up.
_SLACK = {"resident bytes": 2 << 20, "Python blocks": 1000, "events": 64, "streams": 32}

Figures = dict[str, int]


def measure(gpu: EmulatedGpu) -> Figures:
    gc.collect()
    device, holdings = get_device(), gpu.holdings()
    return {
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        "Python blocks": sys.getallocatedblocks(),
        "open files": len(os.listdir("/proc/self/fd")),
        "device bytes in use": device.arena.stats().in_use_bytes,
        "pinned bytes in use": device.pinned_arena.stats().in_use_bytes,
        "kernels loaded": gpu.kernels_loaded,
        **{name.replace("_", " "): count for name, count in holdings._asdict().items()},
    }


def grown(rounds: list[Figures], slack: Figures) -> list[str]:
    earlier, later = rounds[: len(rounds) // 2], rounds[len(rounds) // 2 :]
    return [
        name
        for name in rounds[0]
        if min(each[name] for each in later[-2:]) > max(each[name] for each in earlier) + slack.get(name, 0)
    ]


def many_runs(runs: int, shapes: int) -> Callable[[], None]:
    """Every round has every shape, and a third each of direct runs, device outputs, and streams made for one run."""
    session = open_session(small_models.encoder(), CUDA)
    feeds = [small_models.encoder_feed(1 + number % 4, 1 + number // 4) for number in range(shapes)]
    order = [(feeds[number % shapes], number % 3) for number in range(runs // _ROUNDS)]
    random.Random(0).shuffle(order)

    def one_round() -> None:
        for feed, way in order:
            stream = Stream() if way == 2 else None
            session.run(None, feed, device_outputs=way > 0, stream=stream)
            if stream:
                stream.synchronize()

    return one_round


def many_sessions(sessions: int) -> Callable[[], None]:
    """Half are closed and half are dropped. Each has captured a graph by then."""
    cases = [
        (small_models.encoder(), small_models.encoder_feed(2, 7)),
        (small_models.residual_network(), small_models.image_feed(2)),
        (lifetimes.loop(), lifetimes.layer_feed(6)),
    ]

    def one_round() -> None:
        for number in range(sessions // _ROUNDS):
            model, feed = cases[number % len(cases)]
            session = open_session(model, CUDA)
            for _ in range(3):
                session.run(None, feed)
            if number % 2:
                session.close()

    return one_round


def soak(title: str, one_round: Callable[[], None], gpu: EmulatedGpu, deadline: float) -> bool:
    rounds = []
    for number in range(_ROUNDS):
        if time.monotonic() > deadline:
            print(f"{title}: FAILED, out of time after {number} of {_ROUNDS} rounds")
            return False
        one_round()
        if number + 1 >= _WARM_ROUNDS:
            rounds.append(measure(gpu))
    growing = grown(rounds, _SLACK)
    print(f"\n{title:<32}{'after warm-up':>16}{'at the end':>16}")
    for name in rounds[0]:
        print(f"  {name:<30}{rounds[0][name]:>16,}{rounds[-1][name]:>16,}{'  GROWS' * (name in growing)}", flush=True)
    return not growing


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.system.soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=20_000)
    parser.add_argument("--shapes", type=int, default=500)
    parser.add_argument("--sessions", type=int, default=500)
    parser.add_argument("--seconds", type=float, default=600, help="fail rather than begin a round after this long")
    given = parser.parse_args(arguments)
    os.environ.setdefault("ONNX_GPU_CACHE_DIR", str(TEST_CACHE))
    gpu, deadline = install(count_only=True), time.monotonic() + given.seconds
    are_flat = [
        soak(f"{given.runs:,} runs, {given.shapes} shapes", many_runs(given.runs, given.shapes), gpu, deadline),
        soak(f"{given.sessions} sessions", many_sessions(given.sessions), gpu, deadline),
    ]
    print("\nflat" if all(are_flat) else "\nFAILED")
    return 0 if all(are_flat) else 1


if __name__ == "__main__":
    sys.exit(main())
