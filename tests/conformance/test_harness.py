"""The harness must notice a wrong result, and read its lists strictly."""

import numpy as np
import pytest

from tests.conformance.case import Case
from tests.conformance.failure_lists import nearest_path, read_reasons
from tests.support import CPU, node_model, open_session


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


@pytest.mark.parametrize("text", ["node/test_abs\n", "node/test_abs one reason\nnode/test_abs another\n"])
def test_a_case_is_listed_once_and_with_a_reason(tmp_path, text):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(ValueError, match="node/test_abs once, with a reason"):
        read_reasons(tmp_path / "list.txt")
