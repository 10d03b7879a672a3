"""The cases that the installed onnx package brings, named `suite/case`."""

import contextlib
import functools
import math
import pickle
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

from onnx_gpu.operators.randomness import set_seed
from tests.conformance.case import Case, read_case, read_value, required_inputs
from tests.emulator.cache import TEST_CACHE, creating
from tests.support import open_session

LIGHT_MODELS = "real"  # the suite of whole networks, whose weights are constants

_DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"
_STORED_SUITES = ("simple", "pytorch-converted", "pytorch-operator", LIGHT_MODELS)  # onnx 1.24 dropped PyTorch's

# The generated values depend on all three.
_NODE_CACHE = (
    TEST_CACHE / "conformance" / f"onnx{onnx.__version__}-numpy{np.__version__}-ml_dtypes{ml_dtypes.__version__}.pickle"
)


def case_names() -> list[str]:
    return sorted([*_pickled_node_cases(), *_stored_cases()])


def run_case(name: str, provider: str) -> None:
    """Raises unless the provider passes."""
    case = _load_case(name)
    set_seed(0)  # or a small random case would now and then pass by luck, which the strict lists forbid
    try:
        case.check(open_session(case.model, provider), bfloat16_allowance=True)
    finally:
        set_seed(None)


def _load_case(name: str) -> Case:
    if name in _pickled_node_cases():
        return Case(*pickle.loads(_pickled_node_cases()[name]))
    stored = _stored_cases()[name]
    if name.startswith(f"{LIGHT_MODELS}/"):
        return _light_model(stored)
    return read_case(Path(stored.model_dir), stored.rtol, stored.atol)


@functools.cache
def _stored_cases():
    from onnx.backend.test.loader import load_model_tests

    suites = [suite for suite in _STORED_SUITES if (_DATA / suite).is_dir()]
    return {f"{suite}/{case.name}": case for suite in suites for case in load_model_tests(kind=suite)}


def _light_model(stored) -> Case:
    """The package has only the outputs. They belong to inputs that rise evenly from 0 toward 1."""
    path = _DATA / "light" / Path(stored.url).name
    model = onnx.load(path)
    shapes = [[size.dim_value or 1 for size in value.type.tensor_type.shape.dim] for value in required_inputs(model)]
    inputs = [(np.arange(math.prod(shape)) / math.prod(shape)).astype(np.float32).reshape(shape) for shape in shapes]
    outputs = [
        read_value(path.with_name(f"{path.stem}_output_{position}.pb"), value.type)
        for position, value in enumerate(model.graph.output)
    ]
    return Case(model.SerializeToString(), [(inputs, outputs)], stored.rtol, stored.atol)


@functools.cache
def _pickled_node_cases() -> dict[str, bytes]:
    """Generating them takes a quarter of a minute. Each is pickled alone, so that listing them unpacks none."""
    if _NODE_CACHE.exists():
        return pickle.loads(_NODE_CACHE.read_bytes())
    cases = _generate_node_cases()
    with contextlib.suppress(OSError), creating(_NODE_CACHE) as scratch:  # the checkout may be read-only
        scratch.write_bytes(pickle.dumps(cases))
    return cases


def _generate_node_cases() -> dict[str, bytes]:
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        generated = load_model_tests(kind="node")
    return {
        f"node/{case.name}": pickle.dumps(
            (
                case.model.SerializeToString(),
                [(_plain(inputs), _plain(outputs)) for inputs, outputs in case.data_sets],
                case.rtol,
                case.atol,
            )
        )
        for case in generated
    }


def _plain(value):
    """A generator may give a tensor as a TensorProto or as a scalar."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value if value is None or isinstance(value, dict) else np.asarray(value)
