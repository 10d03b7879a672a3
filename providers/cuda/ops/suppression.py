"""NonMaxSuppression: sort each class's boxes, choose among them by `suppression.cuh`, and close the gaps."""

import numpy as np

from onnx_gpu.operators.inputs import HostArray, only_element
from onnx_gpu.operators.sampling import check_boxes, check_iou_threshold
from onnx_gpu.operators.sizes import Size
from onnx_gpu.providers.cuda.fusion.builder import Builder
from onnx_gpu.providers.cuda.fusion.kernels import Elements, Pointer
from onnx_gpu.providers.cuda.ops.compaction import partition
from onnx_gpu.providers.cuda.ops.sorting import settled, sorted_positions
from onnx_gpu.providers.cuda.registry import operators
from onnx_gpu.providers.cuda.sizes.division import divide
from onnx_gpu.providers.cuda.values.element_types import BOOL, INT64
from onnx_gpu.providers.cuda.values.scalars import Scalar, as_index, cast, lookup, select, value_of
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, define, from_array
from onnx_gpu.providers.cuda.values.views import as_single, elementwise, reshape

_THREADS = 256


@operators.register("NonMaxSuppression", host=["max_per_class", "iou_threshold"])
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_per_class: HostArray | None = None,
    iou_threshold: HostArray | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int,
    builder: Builder,
) -> tuple[Tensor, Tensor]:
    """Gives room for every box that could be kept, and then a count: see `planning/data_dependent.py`."""
    check_boxes(boxes.shape, scores.shape, center_point_box)
    limit = 0 if max_per_class is None else only_element(max_per_class, "max_output_boxes_per_class")
    most_overlap = 0 if iou_threshold is None else only_element(iou_threshold, "iou_threshold")
    check_iou_threshold(most_overlap)
    floor = None if score_threshold is None else as_single(score_threshold, "score_threshold")
    if scores.is_empty or limit <= 0:
        return define((0, 3), INT64, lambda _: 0), define([1], INT64, lambda _: 0)
    images, classes, length = scores.shape
    rows, limit = images * classes, min(length, limit)
    ranked = _ranked_candidates(reshape(settled(scores, builder), (rows, length)), floor, builder)
    kept, counts = builder.empty((rows, limit), ranked.dtype), builder.empty([rows], ranked.dtype)
    threshold = from_array(np.array([most_overlap], np.float32))  # in memory, so that another value compiles nothing
    results = Pointer(kept, written=True), Pointer(counts, read=False, written=True)
    builder.launch(
        "suppression.cuh",
        f"suppress_boxes<{str(bool(center_point_box)).lower()}, {_THREADS}>",
        [
            *results,
            Elements(settled(boxes, builder)),
            Elements(ranked),
            Pointer(threshold),
            rows,
            classes,
            length,
            limit,
        ],
        blocks=rows,
        threads=_THREADS,
    )
    return _as_triples(kept, counts, classes, builder)


def _ranked_candidates(scores: Tensor, floor: Scalar | None, builder: Builder) -> Tensor:
    """Each row's boxes from the best down, with -1 for those that do not score above `floor`."""
    length = scores.shape[1]
    # Negated rather than sorted downwards, so that NaN comes last.
    order = sorted_positions(reshape(elementwise(Scalar.__neg__, scores), (*scores.shape, 1)), length, builder)
    if floor is None:
        return order

    def candidate(index: Coordinates) -> Scalar:
        return select(scores[index[0], as_index(order[index], length)] > floor, order[index], -1)

    return define(order.shape, order.dtype, candidate)


def _as_triples(kept: Tensor, counts: Tensor, classes: Size, builder: Builder) -> tuple[Tensor, Tensor]:
    """The image, the class and the box for the first `counts` of each row of `kept`; and how many those are."""
    is_filled = define(kept.shape, BOOL, lambda index: value_of(index[1], counts.dtype) < counts[index[:1]])
    found = partition(reshape(is_filled, [kept.size]), builder)

    def element(index: Coordinates) -> Scalar:
        row, rank = divide(as_index(found.sources[index[:1]], kept.size), kept.shape[1])
        image, label = divide(row, classes)
        return lookup([value_of(image), value_of(label), cast(kept[row, rank], INT64)], index[1])

    return define((kept.size, 3), INT64, element), found.count
