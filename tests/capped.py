"""Caps on a child process, for tests of models that might otherwise take the machine with them."""

import faulthandler
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import onnx_gpu
from tests.emulator import install
from tests.support import CUDA

MAX_BYTES = 2 << 30


def cap_memory():
    """On the memory that it writes to. A GPU's driver reserves far more address space, as mapped weights do."""
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))


def cap_processor_time(seconds):
    """From now on, and unlike wall time, whatever else the machine is doing. The process then dies with a traceback."""
    faulthandler.register(signal.SIGPROF, chain=True)
    signal.setitimer(signal.ITIMER_PROF, seconds)


def install_gpu_if_needed(provider):
    if provider == CUDA and CUDA not in onnx_gpu.get_available_providers():
        install()


def run_module(module, *arguments):
    """The JSON on each line that it prints, and the end of what it says on standard error."""
    command = [sys.executable, "-X", "faulthandler", "-m", module, *map(str, arguments)]
    # Each of numpy's threads takes a buffer, which counts against the cap.
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    child = subprocess.run(command, cwd=Path(__file__).parents[1], env=variables, capture_output=True, text=True)
    ending = f"exit status {child.returncode}\n{child.stderr[-3000:]}"
    return list(map(json.loads, child.stdout.splitlines())), ending
