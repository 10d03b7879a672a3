import fcntl
import math
import signal
import sys
import time
from dataclasses import replace

import pytest

from benchmarks.gpu.rows import ROWS
from benchmarks.gpu.schedule import Schedule, run_steps
from benchmarks.processes import collect_outcome, run_limited

AMPLE_S = 600
HANG = "time.sleep(3600)"


def child(expression):
    imports = "import os, time; from benchmarks.processes import *"
    return [sys.executable, "-c", f"{imports}; deliver_outcome(lambda: {expression})"]


def run_row(steps, limits_s=None, row_limit_s=AMPLE_S):
    limits_s = dict.fromkeys(steps, AMPLE_S) | (limits_s or {})
    return dict(run_steps(lambda step: child(steps[step]), limits_s, time.monotonic() + row_limit_s))


def test_a_row_goes_on_past_every_kind_of_failure():
    outcomes = run_row(
        {
            "onnx_gpu": "{'status': 'agrees'}",
            "raises": "1 / 0",
            "aborts": "os.abort()",
            "exits": "os._exit(0)",
            "hangs": HANG,
            "last": "{'status': 'agrees'}",
        },
        limits_s={"hangs": 0.2},
    )
    statuses = ["agrees", "failed", "crashed", "crashed", "timed out", "agrees"]
    assert [outcome["status"] for outcome in outcomes.values()] == statuses
    assert "ZeroDivisionError" in outcomes["raises"]["detail"] and outcomes["aborts"]["detail"] == "Aborted"


def test_the_limit_of_the_row_ends_it():
    outcomes = run_row({"hangs": HANG, "next": "{'status': 'agrees'}"}, row_limit_s=0.2)
    assert [outcome["status"] for outcome in outcomes.values()] == ["timed out", "timed out"]
    assert collect_outcome(child("{'status': 'agrees'}"), -1)["status"] == "timed out"


def run_rows(schedule, names):
    rows = [replace(ROWS[name], steps=("onnx_gpu",)) for name in names]
    return [outcome["status"] for row in rows for _, outcome in schedule.run_row(row, AMPLE_S, math.inf)]


def test_a_row_is_exported_just_before_it_runs_unless_another_was_and_a_failed_export_spares_the_others():
    asked = []

    def command_for(module, row, step, *options):
        asked.append(f"{row} {step}")
        status = "exported" if step == "export" else "agrees"
        return child("1 / 0" if row.startswith("vit") else repr({"status": status, "folder": ""}))

    statuses = run_rows(Schedule(command_for), ["bert-fp16-b1", "vit-fp16-b1", "bert-fp16-b1-start"])
    assert statuses == ["exported", "agrees", "failed", "exported", "agrees"]
    assert asked == [
        "bert-fp16-b1 export",
        "bert-fp16-b1 onnx_gpu",
        "vit-fp16-b1 export",
        "bert-fp16-b1-start onnx_gpu",
    ]


@pytest.mark.parametrize("timed", ["row", "ceiling"])
def test_nothing_is_timed_beside_an_export(tmp_path, timed):
    ended = str(tmp_path / "ended")

    def command_for(module, *arguments):
        if "export" not in arguments:
            return child(f"{{'status': os.path.exists({ended!r})}}")
        slowly = f"time.sleep(1) or os.mkdir({ended!r}) or " * arguments[0].startswith("vit")
        return child(slowly + "{'status': 'exported', 'folder': ''}")

    schedule = Schedule(command_for)
    schedule.export_ahead([ROWS["bert-fp16-b1"], ROWS["vit-fp16-b1"]], AMPLE_S, math.inf)
    if timed == "row":
        assert run_rows(schedule, ["bert-fp16-b1"]) == ["exported", True]
    else:
        assert dict(schedule.run_ceilings(["copy"], math.inf)) == {"copy": {"status": True}}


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
