"""The CUDA provider's generator. `tests/operators/test_random.py` has the distributions."""

import numpy as np
import onnx_ir
import pytest

from onnx_gpu.operators.randomness import node_seed
from onnx_gpu.providers.cuda.values.primitives import PRIMITIVES
from tests.support import CUDA, assert_same, open_session, parse_model

UNIFORM = "g (double[] x) => (y) { y = RandomUniformLike <seed = 3.0> (x) }"


def test_the_host_form_of_philox_gives_the_published_answer():
    assert PRIMITIVES["philox"].fold(0, 0) == 0xE169C58D_6627E8D5  # from Random123's known-answer file


@pytest.mark.cuda
def test_the_kernel_is_philox_of_the_key_and_the_position():
    model = parse_model(UNIFORM)
    key = node_seed(onnx_ir.from_proto(model).graph[0]) ^ 2**63
    want = [(PRIMITIVES["philox"].fold(key, position) >> 11) / 2**53 for position in range(70)]
    assert_same(open_session(model, CUDA).run(None, {"x": np.zeros(70)}), [np.array(want)], rtol=0, atol=2e-16)


@pytest.mark.cuda
def test_lowering_again_neither_restarts_nor_shifts_the_sequence():
    steady, changing = (open_session(parse_model(UNIFORM), CUDA) for _ in range(2))
    for shape in ((64,), (1,), (7, 3), (64,)):
        (values,) = changing.run(None, {"x": np.zeros(shape)})
        assert_same(values.ravel(), steady.run(None, {"x": np.zeros(64)})[0][: values.size])
    assert changing.explain()["parts"][0]["lowerings"] > 1
    assert steady.explain()["parts"][0]["captures"] == 1


@pytest.mark.cuda
def test_every_reader_sees_the_same_draw():
    model = parse_model("""g (float16[N, 8] x) => (a, b) {
        r = RandomNormalLike(x)  a = Cast <to = 1> (r)  t = Transpose(r)  b = Cast <to = 11> (t)
    }""")
    a, b = open_session(model, CUDA).run(None, {"x": np.zeros((9, 8), np.float16)})
    assert a.tolist() == b.T.tolist()


@pytest.mark.cuda
def test_each_iteration_of_a_loop_draws_anew():
    model = parse_model("""g (int64 trips) => (all) {
        all = Loop(trips, "") <body = step (i, going) => (going, r) { r = RandomUniform <shape = [8]> () }>
    }""")
    (draws,) = open_session(model, CUDA).run(None, {"trips": np.int64(6)})
    assert len({row.tobytes() for row in draws}) == 6
