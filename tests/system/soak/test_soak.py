"""The soak notices what grows, and only that."""

import math

import pytest

from onnx_gpu import DeviceTensor, Stream
from tests.system.soak import __main__ as soak

pytestmark = pytest.mark.usefixtures("emulator")


def test_growth_is_told_from_noise():
    def rounds(*values):
        return [{"it": value} for value in values]

    assert soak.grown(rounds(1, 2, 3, 4, 5, 6, 7, 8), {}) == ["it"]
    assert soak.grown(rounds(5, 9, 5, 5, 5, 9, 5, 12), {}) == []
    assert soak.grown(rounds(1, 2, 3, 4, 5, 6, 7, 8), {"it": 3}) == []


@pytest.mark.slow
def test_a_leak_fails_it(emulator, capsys):
    leaked = []

    def leak():
        leaked.append((DeviceTensor.empty([4], "float32"), [Stream() for _ in range(20)], [[] for _ in range(2000)]))

    assert not soak.soak("leaking", leak, emulator, math.inf)
    growing = {line[:32].strip() for line in capsys.readouterr().out.splitlines() if line.endswith("GROWS")}
    assert {"device bytes in use", "streams", "Python blocks"} <= growing


def test_so_does_running_out_of_time(emulator):
    assert not soak.soak("late", list, emulator, -math.inf)
