import numpy as np
import pytest

from onnx_gpu import errors
from tests.operators.onnxruntime_oracle import MICROSOFT, assert_like_onnxruntime, onnxruntime_node, random_codes
from tests.support import BFLOAT16, assert_same, on_both_providers, random_array, run_node

pytestmark = on_both_providers

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN = 5


def recurrent_inputs(op_type, directions=1, lengths=(4, 1, 3)):
    gates, state = GATES[op_type] * HIDDEN, (directions, len(lengths), HIDDEN)
    inputs = [
        random_array((4, len(lengths), 2)),
        random_array((directions, gates, 2)) / 2,
        random_array((directions, gates, HIDDEN)) / 2,
        random_array((directions, 2 * gates)),
        np.array(lengths, np.int32),
        random_array(state),
    ]
    return inputs + ([random_array(state, seed=1), random_array((directions, 3 * HIDDEN))] if op_type == "LSTM" else [])


def details(op_type, **attributes):
    return {"hidden_size": HIDDEN, "outputs": 3 if op_type == "LSTM" else 2, **attributes}


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op_type", GATES)
def test_rows_of_different_lengths(provider, op_type, direction):
    inputs = recurrent_inputs(op_type, 1 + (direction == "bidirectional"))
    assert_like_onnxruntime(provider, op_type, inputs, **details(op_type, direction=direction))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {"clip": 0.5}),
        ("RNN", {"activations": ["Relu"]}),
        ("GRU", {"clip": 0.5}),
        ("GRU", {"linear_before_reset": 1, "opset": 7}),
        ("GRU", {"activations": ["Sigmoid", "LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", {"activations": ["HardSigmoid", "Elu"], "activation_alpha": [0.3, 0.8], "activation_beta": [0.4]}),
        ("LSTM", {"clip": 0.5}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {"activations": ["Sigmoid", "Softsign", "Affine"], "activation_alpha": [0.5], "activation_beta": [1.0]},
        ),
        (
            "LSTM",
            {"activations": ["Sigmoid", "ScaledTanh", "Softplus"], "activation_alpha": [2.0], "activation_beta": [0.5]},
        ),
    ],
)
def test_attributes(provider, op_type, attributes):
    assert_like_onnxruntime(provider, op_type, recurrent_inputs(op_type), **details(op_type, **attributes))


@pytest.mark.parametrize("op_type", GATES)
def test_batch_first_without_hidden_size(provider, op_type):
    inputs, options = recurrent_inputs(op_type, 2), details(op_type, direction="bidirectional")
    y, *states = onnxruntime_node(op_type, inputs, **options)
    swapped = [each.swapaxes(0, 1) if position in (0, 5, 6) else each for position, each in enumerate(inputs)]
    got = run_node(provider, op_type, swapped, **options | {"hidden_size": None, "layout": 1})
    assert_same(got, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)], atol=1e-5)


def test_a_row_of_length_zero_ends_in_zeros(provider):
    y, h, c = run_node(provider, "LSTM", recurrent_inputs("LSTM", lengths=(0, 2)), **details("LSTM"))
    assert not (y[:, :, 0].any() or h[:, 0].any() or c[:, 0].any())
    assert_same(h[:, 1], y[1, :, 1])


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float16, 2**-10), (BFLOAT16, 2**-7), (np.float64, 1e-5)])
def test_other_types_round_once(provider, dtype, rtol):
    inputs = [each.astype(dtype) for each in recurrent_inputs("GRU")[:4]]
    want = onnxruntime_node("GRU", [each.astype(np.float32) for each in inputs], **details("GRU"))
    got = run_node(provider, "GRU", inputs, opset=22, **details("GRU"))
    assert_same(got, [each.astype(dtype) for each in want], rtol=rtol, atol=1e-5)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"hidden_size": 4}, "W must have shape"),
        ({"direction": "up"}, "direction"),
        ({"activations": ["Nope"]}, "Nope"),
    ],
)
def test_malformed_nodes(provider, attributes, reason):
    with pytest.raises(errors.Fail, match=reason):
        run_node(provider, "RNN", recurrent_inputs("RNN"), **details("RNN", **attributes))


def test_a_length_beyond_the_sequence(provider):
    with pytest.raises(errors.InvalidArgument, match="index 5 is out of range"):
        run_node(provider, "GRU", recurrent_inputs("GRU", lengths=(5, 1)), **details("GRU"))


@pytest.mark.parametrize("scale_shape", [(2,), (2, 4 * HIDDEN)])
def test_quantised_weights(provider, scale_shape):
    x, _, _, bias, _, h, c, _ = recurrent_inputs("LSTM", 2, lengths=[4])
    w, r = (random_codes((2, size, 4 * HIDDEN), np.int8) // 2 for size in (2, HIDDEN))
    scale, zero = np.abs(random_array(scale_shape)) / 64, np.zeros(scale_shape, np.int8)
    inputs = [x, w, r, bias, None, h, c, None, scale, zero, scale / 2, zero]
    options = details("LSTM", direction="bidirectional", constant=(1, 2, 8, 9, 10, 11))
    assert_like_onnxruntime(provider, "DynamicQuantizeLSTM", inputs, **options, **MICROSOFT)
