"""The CUDA provider's operators. Importing `ops` fills the registry.

An operator takes and returns lowered `Tensor`s. An input named in `host` comes as a numpy array instead, of type
`object` if it holds symbolic sizes. An operator that asks for the `builder` may store tensors and add launches. One
that does not only defines formulas, and so also serves for shape arithmetic on the host.
"""

from onnx_gpu.operators.registry import Registry

operators = Registry(supplied=["builder"])
