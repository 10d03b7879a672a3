from onnx_gpu.transformers.io_binding_helper import TypeHelper

__all__ = ["TypeHelper"]
