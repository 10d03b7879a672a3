"""A script that reads a model, and writes a graph with only its outputs, as ONNX's shape inference finds them."""

import resource
import sys

import onnx

_MAX_BYTES = 2 << 30
_MAX_SECONDS = 10

if __name__ == "__main__":
    for kind, most in (
        (resource.RLIMIT_DATA, _MAX_BYTES),
        (resource.RLIMIT_CPU, _MAX_SECONDS),
        (resource.RLIMIT_CORE, 0),
    ):
        if not 0 <= resource.getrlimit(kind)[0] <= most:
            resource.setrlimit(kind, (most, most))
    inferred = onnx.shape_inference.infer_shapes(sys.stdin.buffer.read(), data_prop=True)
    sys.stdout.buffer.write(onnx.GraphProto(output=inferred.graph.output).SerializeToString())
