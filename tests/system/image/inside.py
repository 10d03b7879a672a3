"""Runs in the image: `python -m tests.system.image.inside MODEL FEED`. Prints, as JSON, what the CUDA provider used.

The emulator stands in for the driver. It only counts, since running a kernel would need the compiler that the image
must lack. NVRTC, the kernel cache, cuBLASLt's descriptors and cuDNN's planning are the image's own.
"""

import json
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import nvidia

import onnx_gpu
import tests.emulator
from onnx_gpu.device import nvrtc
from onnx_gpu.device.cupy_import import import_cupy
from onnx_gpu.providers.cuda import kernel_cache


def count_compilations():
    """Those of the product alone. The emulator compiles a cached kernel's source again, for its PTX."""
    sources, compile_kernel = [], kernel_cache.compile_kernel

    def counting(source, *arguments):
        sources.append(source)
        return compile_kernel(source, *arguments)

    kernel_cache.compile_kernel = counting
    return sources


def main(model, feed):
    warnings.simplefilter("error")
    import_cupy()  # as the product does it, before the emulator can: this user may have no home
    tests.emulator.install(count_only=True)
    compiled = count_compilations()
    session = onnx_gpu.InferenceSession(model, providers=["CUDAExecutionProvider"])
    (part,) = session.explain(dict(np.load(feed)))["parts"]
    mapped = Path("/proc/self/maps").read_text()
    libraries = [path for folder in nvidia.__path__ for path in Path(folder).glob("*/lib/*.so*")]
    report = {
        "nvrtc": nvrtc.version(),
        "compilations": len(compiled),
        "lowerings": part["lowerings"],
        "can_write_cache": os.access(kernel_cache.cache_folder(), os.W_OK),
        "launches": [launch["name"] for launch in part["launches"]],
        "fallbacks": part["fallbacks"],
        "loaded": sorted(path.name for path in libraries if str(path) in mapped),
        "not_loaded": sorted(path.name for path in libraries if str(path) not in mapped),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
