"""A real GPU may be done before the host looks. The emulator's eager mode always is."""

import subprocess
import sys
from pathlib import Path

import pytest

from onnx_gpu.device.stream import Stream
from onnx_gpu.providers.cuda import launch
from tests.emulator import EmulatorFault, install
from tests.emulator_tests.harness import add_one, floats

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("emulator")]

# Tests that queue work and go on. One that waits for each run cannot tell the two modes apart.
SAMPLE = [
    "tests/cuda/test_output_targets.py",
    "tests/cuda/test_replay.py",
    "tests/device/test_io_binding.py",
    "tests/device/test_other_libraries.py",
    "tests/device/test_per_thread_stream.py",
    "tests/device/test_pinned.py",
    "tests/device/test_stream.py",
    "tests/device/test_tensor.py",
    "tests/session/test_profiling.py",
]


def test_work_is_done_as_it_is_queued(emulator):
    x, stream, before = floats(8), Stream(), emulator.launches
    install(eager=True)
    install()  # leaves the mode alone
    launch.issue_all([add_one(x, x)], stream)
    assert emulator.launches - before == 1
    launch.Graph([add_one(x, x)], stream).replay(stream, lambda: [add_one(x, x)])
    assert emulator.launches - before == 2
    assert stream.record().done and stream.record(timing=True).done
    assert x.numpy()[0] == 2


def test_a_fault_comes_from_the_launch():
    install(eager=True)
    x = floats(8)
    with pytest.raises(EmulatorFault, match="out-of-bounds"):
        launch.issue_all([add_one(x, x, count=9)], Stream())


@pytest.mark.slow
def test_a_sample_of_the_suite_passes_on_a_gpu_that_is_never_behind():
    command = [sys.executable, "-m", "pytest", "--eager", "-qrs", "-m", "cuda and not slow and not full", *SAMPLE]
    done = subprocess.run(
        [*command, "-p", "no:cacheprovider"], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "never meets a real GPU" in done.stdout  # the reason for a skip that only this mode makes
