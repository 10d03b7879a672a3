import numpy as np
import pytest

from onnx_gpu import errors
from tests.operators.onnxruntime_oracle import arrays, assert_like_onnxruntime, onnxruntime_node
from tests.support import assert_same, on_both_providers, random_array, run_node

pytestmark = on_both_providers


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sample_in_and_far_outside_the_image(provider, mode, padding_mode, align_corners):
    inputs = [random_array((2, 3, 4, 5)), 2 * random_array((2, 5, 6, 2))]
    assert_like_onnxruntime(
        provider, "GridSample", inputs, mode=mode, padding_mode=padding_mode, align_corners=align_corners
    )


def test_grid_sample_in_a_volume(provider):
    assert_like_onnxruntime(provider, "GridSample", [random_array((2, 2, 3, 4, 5)), random_array((2, 2, 3, 2, 3))])


def test_grid_sample_of_opset_16(provider):
    inputs = [random_array((1, 1, 4, 5)), random_array((1, 3, 3, 2))]
    assert_like_onnxruntime(provider, "GridSample", inputs, opset=16, mode="bicubic")


def test_nearest_samples_copy_integers_exactly(provider):
    want, grid = np.array([[[2**60 + 1, 2**60 + 3, 0]]]), np.array([[[-0.9], [0.9], [np.inf]]], np.float32)
    assert_same(run_node(provider, "GridSample", [want[..., :2], grid], mode="nearest"), [want])


@pytest.mark.parametrize(("size", "align_corners"), [([2, 1, 3, 4], 0), ([2, 1, 2, 3, 4], 1)])
def test_affine_grid(provider, size, align_corners):
    theta = random_array((2, len(size) - 2, len(size) - 1))
    assert_like_onnxruntime(provider, "AffineGrid", [theta, size], align_corners=align_corners)


@pytest.mark.parametrize("spatial", [(7,), (5, 6), (4, 4, 5)])
def test_deform_conv_with_whole_offsets_is_a_conv_of_the_shifted_image(provider, spatial):
    rank = len(spatial)
    x, w, bias = random_array((2, 4, *spatial)), random_array((6, 2, *[2] * rank)), random_array((6,))
    (want,) = onnxruntime_node("Conv", [x, w, bias], group=2, strides=[2] * rank, pads=[1] * rank + [0] * rank)
    offsets = -np.ones((2, 2**rank * rank, *want.shape[2:]), np.float32)
    got = run_node(
        provider, "DeformConv", [x, w, offsets, bias], group=2, strides=[2] * rank, pads=[0] * rank + [1] * rank
    )
    assert_same(got, [want], atol=1e-5)


def test_deform_conv_with_mask_and_offset_groups(provider):
    shapes = (2, 4, 5, 6), (6, 2, 2, 3), (2, 24, 5, 2), (6,), (2, 12, 5, 2)
    attributes = {"group": 2, "offset_group": 2, "dilations": [1, 2], "pads": [1, 0, 0, 0]}
    assert_like_onnxruntime(provider, "DeformConv", list(map(random_array, shapes)), **attributes)


def test_col2im_adds_overlapping_blocks(provider):
    inputs = [random_array((2, 12, 12)), [5, 6], [2, 3]]
    assert_like_onnxruntime(provider, "Col2Im", inputs, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 2])


def test_col2im_counts_its_blocks(provider):
    with pytest.raises(errors.Fail, match="numbers of columns and of blocks"):
        run_node(provider, "Col2Im", [random_array((1, 4, 5)), [3, 3], [2, 2]])


REGIONS = np.array([[1, 2, 9, 11], [-6, -5, 4, 3], [10, 8, 30, 25], [3, 3, 3.4, 3.2], [40, 40, 50, 50]], np.float32)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize(
    "attributes", [{}, {"sampling_ratio": 2, "coordinate_transformation_mode": "output_half_pixel"}, {"opset": 10}]
)
def test_roi_align(provider, mode, attributes):
    inputs = [random_array((2, 3, 7, 8)), REGIONS, [0, 1, 1, 0, 1]]
    shape = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    assert_like_onnxruntime(provider, "RoiAlign", inputs, mode=mode, **shape, **attributes)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_of_a_region_that_dwarfs_the_image(provider, mode):
    inputs = [random_array((1, 3, 4, 5)), np.array([[-70.3, -41, 55, 90.5]], np.float32), [0]]
    assert_like_onnxruntime(provider, "RoiAlign", inputs, mode=mode, output_height=2, output_width=2)


def test_roi_align_checks_its_batch_indices(provider):
    with pytest.raises(errors.InvalidArgument, match="index 2 is out of range"):
        run_node(provider, "RoiAlign", [random_array((2, 1, 4, 4)), REGIONS[:1], [2]])


@pytest.mark.parametrize("spatial_scale", [0.5, 1.0])
def test_max_roi_pool(provider, spatial_scale):
    inputs = [random_array((2, 3, 7, 8)), np.insert(REGIONS, 0, [0, 1, 1, 0, 1], axis=1)]
    assert_like_onnxruntime(provider, "MaxRoiPool", inputs, pooled_shape=[2, 3], spatial_scale=spatial_scale)


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize("limits", [[], [3], [50, *arrays(np.float32, 0.2)], [[4], *arrays(np.float32, [0.3], [1.0])]])
def test_non_max_suppression_with_tied_scores(provider, center_point_box, limits):
    inputs = [np.abs(random_array((2, 20, 4))), np.round(random_array((2, 3, 20)) * 2), *limits]
    assert_like_onnxruntime(provider, "NonMaxSuppression", inputs, center_point_box=center_point_box)
