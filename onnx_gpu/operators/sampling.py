"""Checks and sizes for the operators that read an image at computed places, and for Col2Im and NMS."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx_gpu.operators.inputs import HostArray, one_of, only_element
from onnx_gpu.operators.shapes import same_size
from onnx_gpu.operators.sizes import Real, Shape, Size
from onnx_gpu.operators.windows import Window, WindowAttributes, convolution_window, sliding_window

GRID_CUBIC_COEFFICIENT = -0.75
FAR_OUTSIDE = 1 << 30  # where infinite and NaN coordinates go, so that they convert to integers


def grid_sample_mode(mode: str, padding_mode: str) -> str:
    """The mode by its name since opset 20."""
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    return one_of("mode", mode.removeprefix("bi"), "linear", "nearest", "cubic")


def grid_sample_shape(x: Sequence[Size], grid: Sequence[Size]) -> Shape:
    if len(x) < 3 or len(grid) != len(x) or grid[-1] != len(x) - 2:
        raise ValueError("the grid must have the input's rank, and a coordinate for each spatial axis")
    return same_size(x[0], grid[0], "the batch sizes"), x[1], *grid[1:-1]


def affine_grid_shape(theta: Sequence[Size], size: Sequence[Size]) -> Shape:
    rank = len(size) - 2
    if rank not in (2, 3) or tuple(theta) != (size[0], rank, rank + 1):
        raise ValueError(f"theta must be [N, 2, 3] or [N, 3, 4], to suit size {list(size)}")
    return size[0], *size[2:], rank


def check_regions(x: Sequence[Size], rois: Sequence[Size], width: int, pooled: Sequence[int]) -> None:
    if len(x) != 4 or len(rois) != 2 or rois[1] != width:
        raise ValueError(f"the input must have rank 4, and rois shape [count, {width}]")
    if len(pooled) != 2 or min(pooled) < 1:
        raise ValueError(f"the pooled shape must be two positive sizes, not {list(pooled)}")


class RoiAlignAttributes(NamedTuple):
    mode: str
    output_height: int
    output_width: int
    sampling_ratio: int
    spatial_scale: float
    coordinate_transformation_mode: str = "output_half_pixel"


def check_roi_align(x: Shape, rois: Shape, batch_indices: Shape, how: RoiAlignAttributes) -> None:
    one_of("mode", how.mode, "avg", "max")
    one_of("coordinate_transformation_mode", how.coordinate_transformation_mode, "half_pixel", "output_half_pixel")
    check_regions(x, rois, 4, (how.output_height, how.output_width))
    same_size(batch_indices, rois[:1], "the shape of batch_indices and the number of rois")


def deformable_window(shapes: Sequence[Any], offset_group: int, attributes: WindowAttributes) -> Window:
    x, w, offset, bias, mask = shapes
    window = convolution_window(x, w, bias, attributes)
    if offset_group < 1 or x[1] % offset_group != 0:
        raise ValueError(f"offset_group {offset_group} does not divide {x[1]} channels")
    taps = offset_group * math.prod(window.kernel)
    for name, shape, channels in (("offset", offset, taps * len(window.kernel)), ("mask", mask, taps)):
        if shape is not None and tuple(shape) != (x[0], channels, *window.output):
            raise ValueError(f"{name} must have shape {[x[0], channels, *window.output]}, not {list(shape)}")
    return window


def col2im_window(columns: Shape, image: Sequence[Size], block: Sequence[int], attributes: WindowAttributes) -> Window:
    window = sliding_window(image, attributes._replace(kernel_shape=block))
    if len(columns) != 3 or columns[1] % math.prod(block) != 0:
        raise ValueError(f"the input must have rank 3, and its second size must be a multiple of {math.prod(block)}")
    same_size(columns[2], math.prod(window.output), "the numbers of columns and of blocks in the image")
    return window


def nms_limits(
    boxes: Shape, scores: Shape, inputs: Sequence[HostArray | None], center_point_box: int
) -> tuple[Size, Real]:
    """How many boxes each class may keep, and how much two may overlap, from the two `inputs` that say so."""
    if len(boxes) != 3 or len(scores) != 3 or boxes[2] != 4:
        raise ValueError("boxes must be [batch, boxes, 4], and scores [batch, classes, boxes]")
    if center_point_box not in (0, 1):
        raise ValueError(f"center_point_box must be 0 or 1, not {center_point_box}")
    same_size(boxes[0], scores[0], "the batch sizes")
    same_size(boxes[1], scores[2], "the numbers of boxes and of scores")
    limit = only_element(inputs[0], "max_output_boxes_per_class", default=0)
    if not 0 <= (overlap := only_element(inputs[1], "iou_threshold", default=0)) <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, not {overlap}")
    return limit, overlap
