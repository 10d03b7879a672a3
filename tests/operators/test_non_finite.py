"""A value that is not finite reaches only the results that depend on it."""

import numpy as np
import pytest

from tests.support import assert_same, on_both_providers, random_array, run_node


@on_both_providers
@pytest.mark.parametrize("number", [np.inf, np.nan])
def test_a_pixel_changes_only_the_bins_of_roi_align_that_sample_it(provider, number):
    def pooled(x):
        inputs = [x, np.float32([[0, 0, 16, 16]]), np.int64([0])]
        return run_node(provider, "RoiAlign", inputs, output_height=4, output_width=4, sampling_ratio=2)[0]

    x = random_array((1, 1, 16, 16))
    want = pooled(x)
    x[0, 0, 5, 9] = want[0, 0, 1, 2] = number
    assert_same(pooled(x), want)


@on_both_providers
def test_an_infinite_scale_in_the_last_block_of_packed_weights(provider):
    scales = np.ones((4, 2), np.float32)
    scales[1, -1] = np.inf
    inputs = [np.ones((1, 64), np.float32), np.full((4, 2, 16), 0x99, np.uint8), scales]  # every weight is one step
    details = {"domain": "com.microsoft", "opset": 1, "constant": [1, 2], "K": 64, "N": 4, "block_size": 32}
    assert_same(run_node(provider, "MatMulNBits", inputs, **details), [np.float32([[64, np.inf, 64, 64]])])
