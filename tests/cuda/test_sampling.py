import numpy as np
import pytest

from onnx_gpu import errors
from tests.cuda.node_runs import assert_like_cpu
from tests.support import CUDA, random_array, run_node

pytestmark = pytest.mark.cuda

WILD = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e12, -1e12, 2.5], np.float32)
WILD_BOXES = np.array([[a, b, b, a] for a in WILD for b in WILD] + [[a, a, b, b] for a in WILD for b in WILD])


def boxes(count, size):
    corners = random_array((count, 2)) * size / 2 + size / 3
    return np.hstack([corners, corners + np.abs(random_array((count, 2), seed=1)) * size])


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_wild_grid_coordinates(mode, padding_mode):
    grid = np.stack(np.meshgrid(WILD, WILD), axis=-1)[None]
    assert_like_cpu("GridSample", [random_array((1, 2, 3, 4)), grid], mode=mode, padding_mode=padding_mode)


def test_grid_sample_of_other_sizes():
    runs = [[random_array((2, 3, size, size + 1)), random_array((2, size + 2, size + 3, 2))] for size in (4, 21)]
    assert assert_like_cpu("GridSample", *runs, padding_mode="reflection")["lowerings"] == 1


@pytest.mark.parametrize(("image", "grid"), [((1, 2, 0, 3), (1, 2, 2, 2)), ((1, 2, 3, 3), (1, 0, 2, 2))])
def test_empty_grid_samples(image, grid):
    assert_like_cpu("GridSample", [random_array(image), random_array(grid)])


def test_cubic_samples_of_a_volume():
    assert_like_cpu("GridSample", [random_array((1, 2, 3, 4, 5)), random_array((1, 2, 3, 2, 3))], mode="cubic")


def test_deform_conv_with_wild_offsets_and_other_sizes():
    def inputs(batch, size):
        offsets = random_array((batch, 8, size - 1, size))
        offsets.flat[: WILD.size] = WILD[: offsets.size]
        return [random_array((batch, 4, size, size + 1)), random_array((6, 2, 2, 2)), offsets]

    assert_like_cpu("DeformConv", inputs(2, 5), inputs(3, 14), inputs(0, 5), group=2)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.bool_])
def test_col2im_with_large_blocks(dtype):
    runs = [[random_array((2, 60, rows * 5), dtype), [2 * rows + 3, 10], [5, 6]] for rows in (3, 9)]
    assert_like_cpu("Col2Im", *runs, strides=[2, 1])


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_of_boxes_much_larger_than_the_image(mode):
    runs = [[random_array((2, 3, 9, 7)), boxes(count, 40), np.arange(count) % 2] for count in (5, 41, 0)]
    assert_like_cpu("RoiAlign", *runs, mode=mode, output_height=2, output_width=3)


def test_max_roi_pool_of_many_boxes():
    runs = [[random_array((2, 3, 9, 7)), np.insert(boxes(count, 9), 0, 1, axis=1)] for count in (5, 41, 0)]
    assert_like_cpu("MaxRoiPool", *runs, pooled_shape=[2, 3])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_roi_align_of_wild_boxes(mode, sampling_ratio):
    inputs = [random_array((1, 2, 4, 4)), WILD_BOXES, np.zeros(len(WILD_BOXES), np.int64)]
    assert_like_cpu("RoiAlign", inputs, mode=mode, sampling_ratio=sampling_ratio)


def test_max_roi_pool_of_wild_boxes():
    inputs = [random_array((1, 2, 4, 4)), np.insert(WILD_BOXES, 0, 0, axis=1)]
    assert_like_cpu("MaxRoiPool", inputs, pooled_shape=[2, 2])


def test_a_negative_batch_index_does_not_count_from_the_end():
    with pytest.raises(errors.InvalidArgument, match=r"-1 is out of range \[0, 1\]"):
        run_node(CUDA, "RoiAlign", [random_array((2, 1, 4, 4)), boxes(1, 4), [-1]])
