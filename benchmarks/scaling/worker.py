"""Measures one graph on one provider, in a fresh process, and prints JSON. The times are the host processor's."""

import json
import resource
import sys
import time

import numpy as np

import onnx_gpu
from benchmarks.scaling.graphs import GRAPHS, WIDTH
from tests.emulator import install

_WARM_UP_NODES = 1000


def measure(graph: str, provider: str, count: int) -> dict[str, float]:
    content, feed = GRAPHS[graph](count).SerializeToString(), {"x": np.ones((2, WIDTH), np.float32)}
    start = time.process_time()
    session = onnx_gpu.InferenceSession(content, providers=[f"{provider}ExecutionProvider"])
    loaded = time.process_time()
    session.run(None, feed)
    return {"load_s": loaded - start, "first_run_s": time.process_time() - loaded}


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(graph: str, provider: str, count: str) -> None:
    if provider == "CUDA":
        install(count_only=True)
    measure(graph, provider, _WARM_UP_NODES)  # imports, and most kernels
    before = _peak_megabytes()
    print(json.dumps(measure(graph, provider, int(count)) | {"added_mb": _peak_megabytes() - before}))


if __name__ == "__main__":
    main(*sys.argv[1:])
