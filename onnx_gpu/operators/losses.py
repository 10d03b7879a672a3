"""What the inputs of the classification losses must satisfy."""

from collections.abc import Sequence

from onnx_gpu.operators.choices import one_of
from onnx_gpu.operators.sizes import Size


def check_loss(x: Sequence[Size], target: Sequence[Size], class_weights: Sequence[Size] | None, reduction: str) -> None:
    one_of("reduction", reduction, "none", "sum", "mean")
    if len(x) < 2 or tuple(target) != (x[0], *x[2:]):
        raise ValueError("the target must have the input's shape, without the class axis")
    if class_weights is not None and tuple(class_weights) != (x[1],):
        raise ValueError(f"there must be a weight for each of the {x[1]} classes")
