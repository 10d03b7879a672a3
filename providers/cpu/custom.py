"""Runs a custom operator's numpy function."""

from collections.abc import Callable, Mapping
from typing import Any

from onnx_gpu.execution.foreign_calls import checked_results, read_only
from onnx_gpu.operators.custom import CustomOperator
from onnx_gpu.providers.cpu.arrays import Array


def numpy_function(operator: CustomOperator, attributes: Mapping[str, Any]) -> Callable[..., tuple[Array, ...]]:
    """The operator as a function of its inputs alone. Where it has a rule for its shapes, it is held to that too."""
    rule = operator.kernel.shapes if operator.kernel else None

    def call(*inputs: Array) -> tuple[Array, ...]:
        shapes = rule.apply([each.shape for each in inputs], attributes)[1] if rule else []
        try:
            returned = operator.function(*map(read_only, inputs), **attributes)
        except (IndexError, MemoryError):
            raise  # each has an error class of its own
        except Exception as error:
            raise ValueError(f"its function raised {type(error).__name__}: {error}") from error
        results = checked_results(returned, operator.output_dtypes([each.dtype for each in inputs]))
        for position, (result, shape) in enumerate(zip(results, shapes, strict=False)):
            if result.shape != shape:
                raise ValueError(
                    f"it returned the shape {list(result.shape)} for output {position}, "
                    f"but its kernel's shapes give {list(shape)}"
                )
        return results

    return call
