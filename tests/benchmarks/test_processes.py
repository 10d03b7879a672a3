import fcntl
import signal
import sys

import pytest

from benchmarks.gpu.schedule import run_row
from benchmarks.gpu.table import format_rows
from benchmarks.processes import collect_outcome, run_limited

AMPLE_S = 600
HANG = "time.sleep(3600)"


def child(expression):
    imports = "import os, time; from benchmarks.processes import *"
    return [sys.executable, "-c", f"{imports}; deliver_outcome(lambda: {expression})"]


def run_steps(steps, limits_s=None, row_limit_s=AMPLE_S):
    steps = {"export": "{'status': 'exported', 'folder': ''}"} | steps
    limits_s = {name: AMPLE_S for name in steps if name != "export"} | (limits_s or {})
    return dict(run_row(lambda step, *folder: child(steps[step]), limits_s, row_limit_s))


def test_a_row_goes_on_past_every_kind_of_failure():
    outcomes = run_steps(
        {
            "onnx_gpu": "{'status': 'agrees', 'median_ms': 2.0}",
            "raises": "1 / 0",
            "aborts": "os.abort()",
            "exits": "os._exit(0)",
            "hangs": HANG,
            "last": "{'status': 'agrees', 'median_ms': 5.0}",
        },
        limits_s={"hangs": 0.2},
    )
    statuses = ["exported", "agrees", "failed", "crashed", "crashed", "timed out", "agrees"]
    assert [outcome["status"] for outcome in outcomes.values()] == statuses
    assert "ZeroDivisionError" in outcomes["raises"]["detail"] and outcomes["aborts"]["detail"] == "Aborted"
    assert format_rows({"row": outcomes}).splitlines()[-1].split() == ["row", "last", "agrees", "5.000", "2.50"]


def test_there_is_no_ratio_without_a_time_for_onnx_gpu():
    outcomes = run_steps({"onnx_gpu": "{'status': 'wrong'}", "other": "{'status': 'agrees', 'median_ms': 5.0}"})
    assert outcomes["other"] == {"status": "agrees", "median_ms": 5.0}


def test_the_limit_of_the_row_ends_it():
    assert list(run_steps({"export": HANG, "onnx_gpu": "{}"}, row_limit_s=0.2)) == ["export"]
    assert collect_outcome(child("{'status': 'agrees'}"), -1)["status"] == "timed out"


@pytest.mark.parametrize("interrupted", [False, True])
def test_what_a_process_started_ends_with_it(tmp_path, interrupted):
    lock, survived = tmp_path / "lock", tmp_path / "survived"
    script = f"""if True:
        import fcntl, os, time
        held = open({str(lock)!r}, "w")
        fcntl.flock(held, fcntl.LOCK_EX)
        if os.fork() == 0:
            time.sleep(60)
            open({str(survived)!r}, "w")
        elif {interrupted}:
            os.kill(os.getppid(), {signal.SIGTERM})
            os.wait()
    """
    parent = child(f"stop_children_on_interrupt() or run_limited({[sys.executable, '-c', script]!r}, {AMPLE_S}, {{}})")
    assert run_limited(parent, AMPLE_S, {}).code == (128 + signal.SIGTERM if interrupted else 0)
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # granted once the forked process is gone
    assert not survived.exists()
