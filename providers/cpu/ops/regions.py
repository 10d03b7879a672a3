"""Boxes in detectors: pooling the features inside them, and choosing among those that overlap."""

import math
from collections.abc import Sequence

import numpy as np

from onnx_gpu.operators.inputs import only_element
from onnx_gpu.operators.sampling import FAR_OUTSIDE, RoiAlignAttributes, check_regions, check_roi_align, nms_limits
from onnx_gpu.providers.cpu.arrays import Array, check_unsigned_indices
from onnx_gpu.providers.cpu.registry import operators, widens


@operators.register("RoiAlign")
@widens
def roi_align(x: Array, rois: Array, batch_indices: Array, *, how: RoiAlignAttributes) -> Array:
    check_roi_align(x.shape, rois.shape, batch_indices.shape, how)
    check_unsigned_indices(batch_indices, len(x))
    is_half_pixel = how.coordinate_transformation_mode == "half_pixel"
    corners = rois * how.spatial_scale - (0.5 if is_half_pixel else 0)
    extents = np.maximum(corners[:, 2:] - corners[:, :2], -np.inf if is_half_pixel else 1)
    y = np.zeros((len(rois), x.shape[1], how.output_height, how.output_width), x.dtype)
    for region, ((left, top), (width, height)) in enumerate(zip(corners[:, :2], extents, strict=True)):
        rows, row_weights, down = _bin_taps(top, height, how.output_height, how.sampling_ratio, x.shape[2])
        columns, column_weights, across = _bin_taps(left, width, how.output_width, how.sampling_ratio, x.shape[3])
        if rows.size == 0 or columns.size == 0 or x.size == 0:
            continue
        patch = x[batch_indices[region], :, rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        rows, columns = rows - rows.min(), columns - columns.min()
        if how.mode == "avg":  # by taps, since the zeros of a dense matrix would spread an infinity to every bin
            by_rows = np.einsum("cbtw,bt->cbw", patch[:, rows], row_weights / down)
            y[region] = np.einsum("cbat,at->cba", by_rows[:, :, columns], column_weights / across)
        else:  # ONNX takes the largest weighted neighbour, not the largest interpolated value
            by_rows = (patch[:, rows] * row_weights[..., None]).max(axis=2)
            y[region] = (by_rows[:, :, columns] * column_weights).max(axis=3)
    return y


def _bin_taps(start: Array, extent: Array, bins: int, sampling_ratio: int, size: int) -> tuple[Array, Array, float]:
    """Along one axis, the two pixels around each of a bin's samples, and their weights: [bins, 2 * visited].

    Also how many samples a bin has. Of a huge bin's, only those near the image are visited.
    """
    bin_size = extent / bins
    samples = sampling_ratio if sampling_ratio > 0 else float(np.ceil(bin_size)) if 0 < bin_size < math.inf else 0
    bin_starts = start + np.arange(bins, dtype=start.dtype)[:, None] * bin_size
    visited = sampling_ratio if sampling_ratio > 0 else int(min(samples, 2 * size + 8))  # over half a pixel apart
    numbers = np.arange(visited, dtype=start.dtype)
    if visited < samples:
        numbers = numbers + np.clip(np.floor((-1 - bin_starts) / (bin_size / samples)) - 1, 0, samples - visited)
    places = bin_starts + (numbers + 0.5) * bin_size / samples
    is_inside = (places >= -1) & (places <= size)
    places = np.fmin(np.fmax(places, 0), size - 1)
    low = np.floor(places)
    pixels = np.hstack([low, np.minimum(low + 1, size - 1)]).astype(np.int64)
    return pixels, np.hstack([(1 - (places - low)) * is_inside, (places - low) * is_inside]), samples


@operators.register("MaxRoiPool")
@widens
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float) -> Array:
    check_regions(x.shape, rois.shape, 5, pooled_shape)
    images = rois[:, 0].astype(np.int64)
    check_unsigned_indices(images, len(x))
    scaled = rois[:, 1:] * spatial_scale
    nearest = np.trunc(scaled + np.copysign(0.5, scaled))  # halves round away from zero
    corners = np.nan_to_num(nearest).clip(-FAR_OUTSIDE, FAR_OUTSIDE).astype(np.int64)
    y = np.empty((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for region, (left, top, right, bottom) in enumerate(corners.tolist()):
        by_rows = _bin_maxima(x[images[region]], top, bottom, pooled_shape[0])
        y[region] = _bin_maxima(by_rows.swapaxes(1, 2), left, right, pooled_shape[1]).swapaxes(1, 2)
    return y


def _bin_maxima(image: Array, first: int, last: int, bins: int) -> Array:
    """Along axis 1. A bin that lies outside the image gives 0."""
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(bins))
    starts, ends = (np.maximum(each.astype(np.int64) + first, 0) for each in (np.floor(edges[:-1]), np.ceil(edges[1:])))
    parts = (image[:, start:end] for start, end in zip(starts, ends, strict=True))
    return np.stack([part.max(axis=1) if part.shape[1] else part.sum(axis=1) for part in parts], axis=1)


@operators.register("NonMaxSuppression", host=["max_per_class"])
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int,
) -> Array:
    limit, most_overlap = nms_limits(boxes.shape, scores.shape, (max_per_class, iou_threshold), center_point_box)
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    if score_threshold is None:
        is_candidate = np.ones(scores.shape, bool)
    else:
        is_candidate = scores > only_element(score_threshold, "score_threshold")
    selected = []
    for image, label in np.argwhere(is_candidate.any(axis=2)).tolist():
        candidates = np.flatnonzero(is_candidate[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = _greedy_selection(low[image, ranked].T, high[image, ranked].T, limit, most_overlap)
        selected += [(image, label, box) for box in ranked[kept].tolist()]
    return np.array(selected, np.int64).reshape(-1, 3)


def _greedy_selection(low: Array, high: Array, limit: int, most_overlap: float) -> list[int]:
    """The corners are [2, boxes], best box first."""
    areas = np.prod(high - low, axis=0)
    remaining, kept = np.arange(len(areas)), list[int]()
    while remaining.size and len(kept) < limit:
        best, remaining = remaining[0], remaining[1:]
        kept.append(int(best))
        sides = np.minimum(high[:, remaining], high[:, [best]]) - np.maximum(low[:, remaining], low[:, [best]])
        shared = np.maximum(sides[0], 0) * np.maximum(sides[1], 0)
        remaining = remaining[~(shared / (areas[best] + areas[remaining] - shared) > most_overlap)]
    return kept
