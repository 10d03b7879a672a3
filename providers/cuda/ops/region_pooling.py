"""Pooling the features inside a detector's boxes. The boxes decide how long a loop is, so no formula will do."""

from collections.abc import Sequence

import onnx_ir as ir

from onnx_gpu.operators.sampling import FAR_OUTSIDE, check_regions, check_roi_align
from onnx_gpu.operators.sizes import ceil_div
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Pointer
from onnx_gpu.providers.cuda.ops.gathering import position_on_axis
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.values.element_types import INT64, compute_type
from onnx_gpu.providers.cuda.values.scalars import Scalar, cast, clamp, lookup, maximum, select, value_of
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define
from onnx_gpu.providers.cuda.values.views import narrow, reshape

_THREADS = 256


@operators.register("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    pooled = output_height, output_width
    check_roi_align(x.shape, rois.shape, batch_indices.shape, pooled, mode, coordinate_transformation_mode)
    is_half_pixel = coordinate_transformation_mode == "half_pixel"

    def start_or_extent(index: Coordinates) -> Scalar:
        corners = [rois[index[0], side] * spatial_scale - (0.5 if is_half_pixel else 0) for side in range(4)]
        extents = [corners[axis + 2] - corners[axis] for axis in range(2)]
        return lookup(corners[:2] + (extents if is_half_pixel else [maximum(each, 1) for each in extents]), index[1])

    boxes = define((rois.shape[0], 4), compute_type(x.dtype), start_or_extent)
    function = f"roi_align<{int(mode == 'max')}>"
    return _pool_regions(function, x, boxes, batch_indices, pooled, [max(sampling_ratio, 0)], builder, node)


@operators.register("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float, builder: Builder, node: ir.Node
) -> Tensor:
    check_regions(x.shape, rois.shape, 5, pooled_shape)

    def corner(index: Coordinates) -> Scalar:
        scaled = rois[index[0], index[1] + 1] * spatial_scale
        nearest = cast(select(scaled < 0, scaled - 0.5, scaled + 0.5), INT64)  # halves round away from zero
        return clamp(nearest, -FAR_OUTSIDE, FAR_OUTSIDE)

    boxes, images = define((rois.shape[0], 4), INT64, corner), reshape(narrow(rois, 1, 0, 1), rois.shape[:1])
    return _pool_regions("max_roi_pool", x, boxes, images, pooled_shape, [], builder, node)


def _pool_regions(
    function: str,
    x: Tensor,
    boxes: Tensor,
    batch_indices: Tensor,
    pooled: Sequence[int],
    last_arguments: Sequence[int],
    builder: Builder,
    node: ir.Node,
) -> Tensor:
    def image(index: Coordinates) -> Scalar:
        return value_of(position_on_axis(batch_indices[index], x.shape[0], node, from_end=False))

    shape, images = (boxes.shape[0], x.shape[1], *pooled), define(boxes.shape[:1], INT64, image)
    if x.is_empty:
        return define(shape, x.dtype, lambda _: 0)
    builder.materialize(x)
    y = builder.empty(shape, x.dtype)
    tensors = Pointer(y, read=False, written=True), Elements(x), Elements(boxes), Elements(images)
    arguments = [*tensors, *shape, *x.shape[2:], *last_arguments]
    builder.launch("region_pooling.cuh", function, arguments, blocks=ceil_div(y.size, _THREADS), threads=_THREADS)
    return y
