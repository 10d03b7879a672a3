"""The pytest plug-in of the GPU check. It orders the tests, survives bad ones, and writes each result as it comes."""

import faulthandler
import json
import os

import pytest

from benchmarks.machine import install_emulator
from onnx_gpu.device.stream import Stream
from onnx_gpu.errors import OnnxGpuError
from tests.emulator import installed
from tests.gpu_check.sample import take_sample

# After the sample comes what depends most on the real driver and libraries. The rest is arithmetic, which the emulator
# has run.
_MOST_IMPORTANT_FIRST = [
    "tests/device/",
    "tests/cuda/libraries/",
    "tests/cuda/",
    "tests/cli/",
    "tests/cases/",
    "tests/operators/",
    "tests/conformance/",
]
_KEPT_CHARACTERS = 1500
_TEST_FAILED = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption("--check-journal", help="append a line of JSON here for each event")
    parser.addoption("--check-test-limit", type=float, help="seconds after which a test's process is ended")
    parser.addoption("--check-emulate", action="store_true", help="use the emulator even beside a GPU")
    parser.addoption("--check-sample", choices=["all-cases", "first-cases"], help="run only the sample")


def pytest_configure(config):
    if config.getoption("--check-emulate"):
        install_emulator()
    if not hasattr(config, "workerinput"):  # the controller hears of every worker's results, and of its death
        config.pluginmanager.register(_Journal(config.getoption("--check-journal")))


def importance(test_id):
    ranks = (rank for rank, folder in enumerate(_MOST_IMPORTANT_FIRST) if test_id.startswith(folder))
    return next(ranks, len(_MOST_IMPORTANT_FIRST))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    only_sample = config.getoption("--check-sample")
    sample = take_sample(items, cases_of_each=1 if only_sample == "first-cases" else None)
    others = [] if only_sample else sorted(items, key=lambda item: importance(item.nodeid))
    items[:] = dict.fromkeys([*sample, *others])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """xdist replaces a worker that exits, and the new one has a fresh CUDA context."""
    _start_watchdog(item.config)
    try:
        return (yield)
    finally:
        if item.stash.get(_TEST_FAILED, False):
            _start_watchdog(item.config)  # pytest cancels it at a failure
            if not _is_gpu_usable():
                os._exit(1)  # after a fault in a kernel, every later test in this process would fail too
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    report.emulated = installed() is not None  # the suite turns to the emulator by itself if the GPU goes away
    if report.failed:
        item.stash[_TEST_FAILED] = True
    return report


def _start_watchdog(config):
    # A signal would not do: Python's handlers wait for a call into the driver to return.
    faulthandler.dump_traceback_later(config.getoption("--check-test-limit"), exit=True, file=2)


def _is_gpu_usable():
    try:
        Stream().synchronize()
    except OnnxGpuError:
        return False
    return True


class _Journal:
    def __init__(self, path):
        self._path = path

    def _write(self, **event):
        with open(self._path, "a") as file:
            file.write(json.dumps(event) + "\n")

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._write(collected=len(ids))

    def pytest_collection_finish(self, session):
        self._write(collected=len(session.items))

    def pytest_collectreport(self, report):
        if report.failed:
            self._write(test=report.nodeid, status="not collected", detail=report.longreprtext[-_KEPT_CHARACTERS:])

    def pytest_runtest_logreport(self, report):
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            detail = (crash.message if crash else report.longreprtext)[:_KEPT_CHARACTERS]
            traceback = report.longreprtext[-2 * _KEPT_CHARACTERS :]
            self._write(test=report.nodeid, status="failed", detail=detail, traceback=traceback)
        elif report.skipped:
            self._write(test=report.nodeid, status="expected failure" if hasattr(report, "wasxfail") else "skipped")
        elif report.when == "call":
            self._write(test=report.nodeid, status="emulated" if report.emulated else "passed")
