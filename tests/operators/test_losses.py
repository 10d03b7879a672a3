import numpy as np
import pytest

from onnx_gpu import errors
from tests.operators.onnxruntime_oracle import assert_like_onnxruntime
from tests.support import assert_same, on_both_providers, random_array, run_node

pytestmark = on_both_providers


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_weights_and_an_ignored_label(provider, op_type, reduction):
    inputs = [random_array((2, 4, 3)), [[0, -100, 3], [2, 2, -100]], np.abs(random_array((4,)))]
    assert_like_onnxruntime(provider, op_type, inputs, reduction=reduction, ignore_index=-100)


def test_an_ignored_row_may_be_infinite(provider):
    x = np.array([[-np.inf, -np.inf], [-1, -2]], np.float32)
    assert_same(run_node(provider, "NegativeLogLikelihoodLoss", [x, [9, 1]], ignore_index=9), [np.float32(2)])


def test_a_label_that_is_no_class(provider):
    with pytest.raises(errors.InvalidArgument, match="index 4 is out of range"):
        run_node(provider, "SoftmaxCrossEntropyLoss", [random_array((2, 4)), [1, 4]])
