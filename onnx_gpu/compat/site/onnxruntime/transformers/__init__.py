"""`io_binding_helper` is onnx_gpu's. The other modules are onnxruntime's own, where that is installed."""

import sys

from onnx_gpu.compat import _real_package_folders

_real_folders = _real_package_folders("transformers")
__path__ += _real_folders
sys.path += _real_folders  # as onnxruntime does, since those modules import each other by their bare names
