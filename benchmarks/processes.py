"""Runs work in a process of its own, so that a crash or a hang loses only that work."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

# JSON-ready. It has a "status", and a "detail" wherever the status alone does not tell the story.
Outcome: TypeAlias = dict[str, Any]

FAILED, CRASHED, TIMED_OUT, NOT_RUN = "failed", "crashed", "timed out", "not run"
REPOSITORY = Path(__file__).resolve().parents[1]

_OUTCOME_FILE = "ONNX_GPU_OUTCOME_FILE"
_KEPT_CHARACTERS = 4000
_SECONDS_TO_DIE = 2

_running_groups: set[int] = set()


class NotRun(Exception):
    """This machine lacks what the work needs. The text says what."""


class Exit(NamedTuple):
    code: int | None  # None if the time limit ended it
    output: str


def python_module(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-X", "faulthandler", "-m", module, *map(str, arguments)]


def run_limited(command: Sequence[str], limit_s: float, variables: Mapping[str, str]) -> Exit:
    """Run a command in the repository's root. Whatever it started ends with it."""
    # A file, since a pipe stays open for as long as any descendant lives.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            cwd=REPOSITORY,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        _running_groups.add(process.pid)
        try:
            code: int | None = process.wait(limit_s)
        except subprocess.TimeoutExpired:
            code = None
        finally:
            _kill_group(process.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in the driver may never die
                process.wait(_SECONDS_TO_DIE)
        output.seek(0)
        return Exit(code, output.read().decode(errors="replace"))


def stop_children_on_interrupt() -> None:
    """They are in process groups of their own, which neither Ctrl-C nor a caller's time limit reaches."""

    def stop(number: int, frame: object) -> None:
        for group in list(_running_groups):
            _kill_group(group)
        os._exit(128 + number)  # at once, or a waiting thread would start the next child

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)


def keep_bytecode_for_children() -> None:
    """Images often turn Python's cache of it off, or make it read-only. Each child would then compile PyTorch anew."""
    import numpy  # which stands for every package

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if not (numpy.__spec__ and numpy.__spec__.cached and Path(numpy.__spec__.cached).exists()):
        os.environ["PYTHONPYCACHEPREFIX"] = str(REPOSITORY / "build" / "bytecode")


def _kill_group(group: int) -> None:
    _running_groups.discard(group)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def collect_outcome(command: Sequence[str], limit_s: float) -> Outcome:
    """What the command passed to `deliver_outcome`, or else how it came not to."""
    if limit_s <= 0:
        return {"status": TIMED_OUT, "detail": "no time was left to start it"}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcome.json")
        code, output = run_limited(command, limit_s, {_OUTCOME_FILE: str(path)})
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(path.read_bytes()))
    if code is None:
        return {"status": TIMED_OUT, "detail": f"stopped after {limit_s:.0f} s", "output": output[-_KEPT_CHARACTERS:]}
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    return {"status": CRASHED, "detail": cause, "output": output[-_KEPT_CHARACTERS:]}


def collect_before(command: Sequence[str], limit_s: float, deadline: float) -> Outcome:
    """Like `collect_outcome`, and no later than the deadline, which is by `time.monotonic`."""
    return collect_outcome(command, min(limit_s, deadline - time.monotonic()))


def was_cut_short(outcome: Outcome, deadline: float) -> bool:
    """Whether the deadline, and not a limit of its own, ended what has just ended."""
    return outcome["status"] == TIMED_OUT and time.monotonic() >= deadline


def collect_side_by_side(
    commands: Mapping[str, Sequence[str]], at_once: int, limit_s: float, deadline: float
) -> Iterator[tuple[str, Outcome]]:
    """Each command's name and outcome, as it ends."""
    with ThreadPoolExecutor(at_once) as pool:
        names = {pool.submit(collect_before, command, limit_s, deadline): name for name, command in commands.items()}
        for finished in as_completed(names):
            yield names[finished], finished.result()


def deliver_outcome(work: Callable[[], Outcome]) -> None:
    """The child's half of `collect_outcome`. Run by hand, it prints the outcome."""
    try:
        outcome = work()
    except NotRun as reason:
        outcome = {"status": NOT_RUN, "detail": str(reason)}
    except Exception as error:
        detail = f"{type(error).__name__}: {str(error).strip()}"[:_KEPT_CHARACTERS]
        outcome = {"status": FAILED, "detail": detail, "output": traceback.format_exc()[-_KEPT_CHARACTERS:]}
    if path := os.environ.get(_OUTCOME_FILE):
        Path(path).write_text(json.dumps(outcome))
    else:
        print(json.dumps(outcome, indent=2))
