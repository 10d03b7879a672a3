"""RNN, GRU and LSTM, and the LSTM with quantised weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu.operators.contrib import MICROSOFT
from onnx_gpu.operators.inputs import shapes_of
from onnx_gpu.operators.recurrence import Activation, RecurrentAttributes, check_quantized_weights, recurrence
from onnx_gpu.providers.cpu.arrays import Array, check_unsigned_indices
from onnx_gpu.providers.cpu.ops.movement import reversed_rows
from onnx_gpu.providers.cpu.ops.quantization import dynamic_quantize_linear
from onnx_gpu.providers.cpu.registry import operators, widens
from onnx_gpu.providers.cpu.special import sigmoid
from onnx_gpu.providers.cpu.specialization import prepared

_Map = Callable[[Array], Array]
_Step = Callable[..., tuple[Array, ...]]  # from one step's projected input and the states, to the next states
_Cell = Callable[[int, Sequence[_Map]], tuple[_Map, _Step]]  # for a direction and its activations

_PLAIN_ACTIVATIONS: dict[str, _Map] = {
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Softsign": lambda x: x / (1 + np.abs(x)),
}
_PARAMETRISED_ACTIVATIONS: dict[str, Callable[[float, float, Array], Array]] = {
    "Affine": lambda alpha, beta, x: alpha * x + beta,
    "Elu": lambda alpha, _, x: np.where(x < 0, alpha * np.expm1(x), x),
    "HardSigmoid": lambda alpha, beta, x: np.clip(alpha * x + beta, 0, 1),
    "LeakyRelu": lambda alpha, _, x: np.where(x < 0, alpha * x, x),
    "ScaledTanh": lambda alpha, beta, x: alpha * np.tanh(beta * x),
    "ThresholdedRelu": lambda alpha, _, x: np.where(x > alpha, x, 0),
}


@operators.register("RNN")
@widens
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    attributes: RecurrentAttributes,
) -> tuple[Array, ...]:
    def cell(way: int, functions: Sequence[_Map]) -> tuple[_Map, _Step]:
        (f,), shift, feedback = functions, _summed_bias(bias, way), r[way].T
        return lambda inputs: inputs @ w[way].T + shift, lambda gate, h: (f(gate + h @ feedback),)

    return _recur("RNN", [x, w, r, bias, lengths, initial_h], attributes, cell)


@operators.register("GRU")
@widens
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    attributes: RecurrentAttributes,
) -> tuple[Array, ...]:
    def cell(way: int, functions: Sequence[_Map]) -> tuple[_Map, _Step]:
        (f, g), hidden = functions, r.shape[2]
        gate_weights, candidate_weights = r[way, : 2 * hidden].T, r[way, 2 * hidden :].T
        shift, inner_shift = np.split(np.zeros(6 * hidden, x.dtype) if bias is None else bias[way].copy(), 2)
        shift[: 2 * hidden] += inner_shift[: 2 * hidden]
        candidate_shift = inner_shift[2 * hidden :]

        def step(projected: Array, h: Array) -> tuple[Array]:
            gates = f(projected[:, : 2 * hidden] + h @ gate_weights)
            update, reset = gates[:, :hidden], gates[:, hidden:]
            if attributes.linear_before_reset:
                remembered = reset * (h @ candidate_weights + candidate_shift)
            else:
                remembered = (reset * h) @ candidate_weights + candidate_shift
            return ((1 - update) * g(projected[:, 2 * hidden :] + remembered) + update * h,)

        return lambda inputs: inputs @ w[way].T + shift, step

    return _recur("GRU", [x, w, r, bias, lengths, initial_h], attributes, cell)


@operators.register("LSTM")
@widens
def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    multiply: Callable[[Array, Array], Array] = np.matmul,
    *,
    attributes: RecurrentAttributes,
) -> tuple[Array, ...]:
    """`multiply` is no input: it is how the quantised form takes its products."""

    def cell(way: int, functions: Sequence[_Map]) -> tuple[_Map, _Step]:
        (f, g, squash), hidden = functions, r.shape[2]
        shift, feedback = _summed_bias(bias, way), r[way].T
        peep = None if peepholes is None else peepholes[way].reshape(3, 1, hidden)

        def step(projected: Array, h: Array, c: Array) -> tuple[Array, Array]:
            gates = (projected + multiply(h, feedback)).reshape(len(h), 4, hidden).swapaxes(0, 1)
            admit, emit, keep = f(gates[:3] if peep is None else gates[:3] + peep * c)  # in one call, which is quicker
            c = (1 - admit if attributes.input_forget else keep) * c + admit * g(gates[3])
            if peep is not None:  # the output gate looks at the new state
                emit = f(gates[1] + peep[1] * c)
            return emit * squash(c), c

        return lambda inputs: multiply(inputs, w[way].T) + shift, step

    return _recur("LSTM", [x, w, r, bias, lengths, initial_h, initial_c, peepholes], attributes, cell)


@operators.register("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(*inputs: Any, attributes: RecurrentAttributes, node: ir.Node) -> tuple[Array, ...]:
    """The whole input is quantised once, and the state at each step."""
    x, w, r, *as_in_lstm, w_scale, w_zero_point, r_scale, r_zero_point = inputs
    weights = prepared(
        node,
        lambda: (_real_weights(w, w_scale, w_zero_point), _real_weights(r, r_scale, r_zero_point)),
        from_inputs=(1, 2, 8, 9, 10, 11),
    )
    arguments: list[Any] = [x, *weights, *as_in_lstm, _multiply_quantized]
    return lstm(*arguments, attributes=attributes)


def _real_weights(codes: Array, scale: Array, zero_point: Array) -> Array:
    check_quantized_weights(codes.shape, scale.shape, zero_point.shape)
    centered = codes.astype(np.float32) - zero_point.reshape(len(codes), 1, -1)
    return np.swapaxes(centered * scale.reshape(len(codes), 1, -1), 1, 2)


def _multiply_quantized(x: Array, weights: Array) -> Array:
    codes, scale, zero_point = dynamic_quantize_linear(x)
    return np.asarray(((codes.astype(np.float32) - zero_point) * scale) @ weights)


def _recur(op_type: str, inputs: Sequence[Any], attributes: RecurrentAttributes, cell: _Cell) -> tuple[Array, ...]:
    """Y, and then the last value of each state. `inputs` are all the node's, in order."""
    found, layout = recurrence(op_type, shapes_of(*inputs), attributes), attributes.layout
    ways, hidden = found.ways, found.hidden
    x, _, _, _, lengths, *initial = inputs[:7]
    if layout:
        x, initial = x.swapaxes(0, 1), [None if state is None else state.swapaxes(0, 1) for state in initial]
    steps, batch, features = x.shape
    if lengths is None:
        lengths = np.full(batch, steps)
    check_unsigned_indices(lengths, steps + 1)
    y = np.zeros((steps, len(ways), batch, hidden), x.dtype)
    final = np.zeros((len(initial), len(ways), batch, hidden), x.dtype)
    for way, direction in enumerate(ways):
        functions = list(map(_activation, direction.activations))
        project, step = cell(way, [*(_clipped(each, attributes.clip) for each in functions[:2]), *functions[2:]])
        projected = project(x.reshape(steps * batch, features))
        projected = projected.reshape(steps, batch, projected.shape[1])
        states = tuple(np.zeros((batch, hidden), x.dtype) if state is None else state[way] for state in initial)
        if direction.is_reversed:
            projected = reversed_rows(projected, lengths)
        _run_steps(step, projected, states, lengths, y[:, way], final[:, way])
        if direction.is_reversed:
            y[:, way] = reversed_rows(y[:, way], lengths)
    return (y.transpose(2, 0, 1, 3), *final.swapaxes(1, 2)) if layout else (y, *final)


def _run_steps(step: _Step, inputs: Array, states: tuple[Array, ...], lengths: Array, y: Array, final: Array) -> None:
    """Rows that have ended run on unseen, which is quicker than leaving them out. One of length 0 ends in zeros."""
    start = 0
    for end in np.unique(lengths[lengths > 0]).tolist():
        for time in range(start, end):
            states = step(inputs[time], *states)
            y[time] = states[0]
        y[start:end, lengths < end] = 0
        final[:, lengths == end] = np.stack(states)[:, lengths == end]
        start = end


def _summed_bias(bias: Array | None, way: int) -> Array | int:
    return 0 if bias is None else bias[way].reshape(2, -1).sum(axis=0)


def _activation(activation: Activation) -> _Map:
    if activation.name in _PLAIN_ACTIVATIONS:
        return _PLAIN_ACTIVATIONS[activation.name]
    return functools.partial(_PARAMETRISED_ACTIVATIONS[activation.name], activation.alpha, activation.beta)


def _clipped(function: _Map, clip: float | None) -> _Map:
    return function if clip is None else lambda x: function(np.clip(x, -clip, clip))
