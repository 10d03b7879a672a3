"""The CPU provider's operators. Importing `ops` fills the registry.

Beyond what every registry offers, an operator may ask by keyword for `generator`, the node's own
`numpy.random.Generator`, which lives as long as the session. A graph attribute arrives as a `program.Subgraph`.
"""

from onnx_gpu.operators.registry import Registry

operators = Registry(supplied=["generator"])
