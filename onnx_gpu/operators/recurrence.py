"""What RNN, GRU and LSTM nodes say: their sizes, their directions and their activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx_gpu.operators.sizes import Size

GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}

_DEFAULT_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_IS_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}

# The defaults of alpha and beta. An activation takes only those that it has from the node's lists.
_PARAMETERS: dict[str, tuple[float, ...]] = {
    "Affine": (1.0, 0.0),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "Relu": (),
    "ScaledTanh": (1.0, 1.0),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "Tanh": (),
    "ThresholdedRelu": (1.0,),
}
_SPELLINGS = {name.lower(): name for name in _PARAMETERS}


@dataclass(frozen=True)
class Activation:
    name: str
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True)
class Direction:
    is_reversed: bool
    activations: tuple[Activation, ...]  # f, g and h, as far as the operator has them


@dataclass(frozen=True, eq=False)
class Recurrence:
    steps: Size
    batch: Size
    hidden: Size
    ways: tuple[Direction, ...]


class RecurrentAttributes(NamedTuple):
    direction: str
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    hidden_size: int | None = None
    layout: int = 0
    linear_before_reset: int = 0  # GRU's
    input_forget: int = 0  # LSTM's


def _directions(op_type: str, attributes: RecurrentAttributes) -> tuple[Direction, ...]:
    if (direction := attributes.direction) not in _IS_REVERSED:
        raise ValueError(f"direction must be forward, reverse or bidirectional, not {direction!r}")
    reversals, each = _IS_REVERSED[direction], len(_DEFAULT_ACTIVATIONS[op_type])
    names = attributes.activations or _DEFAULT_ACTIVATIONS[op_type] * 2
    if len(names) not in (each * len(reversals), each * 2):  # RNN's default lists two, whatever the direction
        raise ValueError(f"activations must be {each * len(reversals)} names, not {list(names)}")
    supplies = iter(attributes.activation_alpha), iter(attributes.activation_beta)
    decoded = []
    for given in names:
        if (name := _SPELLINGS.get(given.lower())) is None:
            raise ValueError(f"there is no activation {given!r}")
        decoded.append(Activation(name, *map(next, supplies, _PARAMETERS[name])))
    return tuple(Direction(flag, tuple(decoded[at * each : (at + 1) * each])) for at, flag in enumerate(reversals))


def check_quantized_weights(codes: Sequence[Size], scale: Sequence[Size], zero_point: Sequence[Size]) -> None:
    """The codes are the transposes of LSTM's weights, with a scale for each direction, or for each of its columns."""
    if len(codes) != 3 or scale not in (codes[:1], codes[::2]) or zero_point != scale:
        raise ValueError(
            "weights must have rank 3, and scales and zero points shape [directions] or [directions, gates]"
        )


def recurrence(op_type: str, shapes: Sequence[Sequence[Size] | None], attributes: RecurrentAttributes) -> Recurrence:
    """Check the shapes of the node's inputs, which are in order, with None for one that is absent."""
    ways, layout = _directions(op_type, attributes), attributes.layout
    x, r, direction_count = shapes[0] or (), shapes[2] or (), len(ways)
    if len(x) != 3 or len(r) != 3:
        raise ValueError("X, W and R must have rank 3")
    if layout not in (0, 1):
        raise ValueError(f"layout must be 0 or 1, not {layout}")
    steps, batch = (x[1], x[0]) if layout else (x[0], x[1])
    hidden = attributes.hidden_size or r[2]
    gates = GATE_COUNTS[op_type] * hidden
    state = (batch, direction_count, hidden) if layout else (direction_count, batch, hidden)
    expected = {
        "W": (direction_count, gates, x[2]),
        "R": (direction_count, gates, hidden),
        "B": (direction_count, 2 * gates),
        "sequence_lens": (batch,),
        "initial_h": state,
        "initial_c": state,
        "P": (direction_count, 3 * hidden),
    }
    for (name, wanted), shape in zip(expected.items(), shapes[1:], strict=False):
        if shape is not None and tuple(shape) != wanted:
            raise ValueError(f"{name} must have shape {list(wanted)}, not {list(shape)}")
    return Recurrence(steps, batch, hidden, ways)
