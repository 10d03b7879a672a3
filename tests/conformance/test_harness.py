"""The harness must notice a wrong result, and read its lists strictly."""

from types import SimpleNamespace

import numpy as np
import pytest

from onnx_gpu.errors import Fail, InvalidGraph
from tests.conformance.case import Case, Mismatch
from tests.conformance.failure_lists import Expected, describe, hold_to, nearest_path, read_expected
from tests.support import CPU, node_model, open_session

RIGHT, NEAR = np.float32([1, 2]), np.float32([1, 2.25])
ONE_WRONG = "Mismatch: at most 1 values, by at most 0.5"


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (np.float32([1]), np.float32([1.01])),
        (np.float32([1]), np.float64([1])),
        (np.float32([1]), np.float32(1)),
        (np.float32([1]), np.float32([np.nan])),
        (np.int64([2**60]), np.int64([2**60 + 1])),
    ],
    ids=["value", "type", "rank", "nan", "last_bit_of_an_integer"],
)
def test_a_wrong_result_fails_its_case(given, wanted):
    model, _ = node_model("Identity", [given])
    session = open_session(model, CPU)
    Case(b"", [([given], [given])], rtol=1e-3, atol=1e-7).check(session)
    with pytest.raises(AssertionError):
        Case(b"", [([given], [given]), ([given], [wanted])], rtol=1e-3, atol=1e-7).check(session)


@pytest.mark.parametrize(("version", "nearest"), [("1.23.1", "1.23"), ("1.26.0rc1", "1.24"), ("1.9.0", "1.23")])
def test_an_unknown_release_takes_the_nearest_list(tmp_path, version, nearest):
    for name in ("cpu-1.23.txt", "cpu-1.24.txt", "cuda-1.26.txt"):
        (tmp_path / name).touch()
    assert nearest_path("cpu", version, tmp_path).name == f"cpu-{nearest}.txt"


@pytest.mark.parametrize(
    "text",
    [
        "node/test_abs\n",
        "node/test_abs only a reason\n",
        "node/test_abs | Fail: it has no Abs |\n",
        "node/test_abs | Fail | any message\n",
        "node/test_abs | Mismatch: some | without bounds\n",
        "node/test_abs | Fail: a | one reason\nnode/test_abs | Fail: a | another\n",
    ],
)
def test_a_case_is_listed_once_with_its_failure_and_a_reason(tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(ValueError, match="node/test_abs once, with its failure and a reason"):
        read_expected(tmp_path / "list.txt")


def giving(*results):
    """A case whose two outputs should each be [1, 2]."""
    session = SimpleNamespace(get_inputs=list, run=lambda names, feed: list(results))
    return lambda: Case(b"", [([], [RIGHT, RIGHT])], rtol=1e-3, atol=1e-7).check(session)


def raising(error):
    def run():
        raise error

    return run


@pytest.mark.parametrize(
    ("failure", "run", "outcome"),
    [
        (ONE_WRONG, giving(NEAR, RIGHT), pytest.xfail.Exception),
        (ONE_WRONG, giving(RIGHT, RIGHT), pytest.fail.Exception),
        (ONE_WRONG, giving(NEAR, NEAR), Mismatch),
        (ONE_WRONG, giving(np.float32([1, 3]), RIGHT), Mismatch),
        (ONE_WRONG, giving(np.float32([1, np.nan]), RIGHT), Mismatch),
        (ONE_WRONG, giving(NEAR, RIGHT[None]), AssertionError),
        (ONE_WRONG, giving(NEAR.astype(np.float64), RIGHT), AssertionError),
        (ONE_WRONG, raising(Fail("it has no Abs")), Fail),
        ("Fail: it has no Abs", raising(Fail("node 0: it has no Abs")), pytest.xfail.Exception),
        ("Fail: it has no Abs", raising(Fail("a kernel did not compile")), Fail),
        ("Fail: it has no Abs", raising(InvalidGraph("it has no Abs")), InvalidGraph),
        ("Fail: it has no Abs", giving(NEAR, RIGHT), Mismatch),
    ],
)
def test_only_the_listed_failure_is_excused(failure, run, outcome):
    with pytest.raises((Exception, pytest.fail.Exception)) as caught:
        hold_to(Expected(failure, "a reason"), run)
    assert caught.type is outcome


@pytest.mark.parametrize("error", [Mismatch(3, 0.1234), Mismatch(1, np.inf), Fail("two nodes:\n  it has no Abs")])
def test_an_error_matches_its_description(error):
    assert Expected(describe(error), "a reason").matches(error)
