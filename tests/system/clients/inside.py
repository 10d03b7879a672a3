"""`python -m tests.system.clients.inside SCRIPT [--cuda]`: runs a program under `compat.install()`."""

import importlib.util
import runpy
import sys
import warnings

import onnx_gpu
from onnx_gpu.execution.provider import CPU, CUDA
from tests.emulator import install


def main():
    script, wanted = sys.argv[1], CUDA if "--cuda" in sys.argv else CPU
    assert importlib.util.find_spec("onnxruntime") is None, "the real onnxruntime is still installed"
    if wanted == CUDA and CUDA not in onnx_gpu.get_available_providers():
        install()
    warnings.simplefilter("error", onnx_gpu.FallbackWarning)
    warnings.simplefilter("error", onnx_gpu.UnknownOptionWarning)
    onnx_gpu.compat.install()

    used, start = set(), onnx_gpu.InferenceSession.__init__

    def start_and_note(session, *arguments, **keywords):
        start(session, *arguments, **keywords)
        used.add(session.get_providers()[0])

    onnx_gpu.InferenceSession.__init__ = start_and_note
    sys.argv = sys.argv[1:]
    runpy.run_path(script, run_name="__main__")
    assert wanted in used, f"the program ran on {used}"


if __name__ == "__main__":
    main()
