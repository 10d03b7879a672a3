"""Floats and sizes that the host must know are run-time scalars: another value is no reason to lower or compile."""

import numpy as np
import pytest

from onnx_gpu import Fail, InferenceSession, SessionOptions
from tests.cuda.small_models import cuda_part
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

IMAGE = "float[1, 2, h, w] x"
CONSTANTS = {"size": [8, 8], "real_size": np.float32([8, 8]), "zero": [0], "last": [3], "eight": [8], "five": [5]}
CONSTANTS |= {"none": np.float32(0), "one": np.float32(1), "odd": np.float32([0.7, 1.3]), "on": np.True_}
TAKE_WIDTH = "n = Shape <start = 3> (x)"
PAD = "pads = Concat <axis = 0> (zero, more)  y = Pad (x, pads, , last)"

FED_SLICE, SLICE = "float[200] x, int64[1] start, int64[1] end, int64[1] step", "y = Slice (x, start, end, zero, step)"


def image(n):
    return {"x": random_array((1, 2, n, n + 3))}


def slice_feed(start, end, step):
    return {"x": random_array((200,)), "start": np.int64([start]), "end": np.int64([end]), "step": np.int64([step])}


def resize(inputs, **attributes):
    spelt = "".join(f", {name} = {value!r}".replace("'", '"') for name, value in attributes.items())
    return f"y = Resize <axes = [2, 3]{spelt}> (x, {inputs})"


def boxes(n):
    corners = np.abs(random_array((1, 40, 4)))
    corners[..., 2:] += 2
    return {"x": corners, "scores": random_array((1, 1, 40)), "t": np.float32([n / 60])}


def float_range(dtype):
    return lambda n: {"x": np.array(-n / 7, dtype), "end": np.array(n * 1.1, dtype), "step": np.array(n / 30, dtype)}


# The inputs, the nodes, the feed for each n, and the lowerings. A fed value is a literal until it is seen to change.
CASES = {
    "antialias": (IMAGE, resize(", , size", mode="linear", antialias=1), image, 1),
    "cubic antialias": (IMAGE, resize(", , size", mode="cubic", antialias=1, exclude_outside=1), image, 1),
    "aspect ratio": (IMAGE, resize(", , size", mode="linear", keep_aspect_ratio_policy="not_larger"), image, 1),
    "inexact scales": (IMAGE, resize(", odd", mode="nearest"), image, 1),
    "scales from sizes": (
        IMAGE,
        "d = Shape <start = 2> (x)  f = Cast <to = 1> (d)  q = Div (real_size, f) " + resize(", q", mode="linear"),
        image,
        1,
    ),
    "fed scales": (
        f"{IMAGE}, float[2] q",
        resize(", q", mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
        lambda n: image(9) | {"q": np.float32([n / 8, n / 50])},
        2,
    ),
    "fed region": (
        f"{IMAGE}, float[4] roi",
        resize("roi, , size", mode="linear", coordinate_transformation_mode="tf_crop_and_resize"),
        lambda n: image(9) | {"roi": np.float32([n / 100 - 0.205, 0.1, 0.9, n / 21])},
        2,
    ),
    "range up to a sum": (
        "float[n] x",
        "end = ReduceSum <keepdims = 0> (x)  y = Range (none, end, one)",
        lambda n: {"x": np.full(n, 0.75, np.float32)},
        3,
    ),
    "fed range": ("float x, float end, float step", "y = Range (x, end, step)", float_range(np.float32), 2),
    "fed double range": ("double x, double end, double step", "y = Range (x, end, step)", float_range(np.float64), 2),
    "float that crosses to another segment": (
        "float[n] x",
        """n = Size (x)  f = Cast <to = 1> (n)  step = Div (one, f)  end = ReduceMax <keepdims = 0> (x)
        y = Range (none, end, step)""",
        lambda n: {"x": np.full(n, 2, np.float32)},
        2,
    ),
    "fed threshold": (
        "float[1, 40, 4] x, float[1, 1, 40] scores, float[1] t",
        "y = NonMaxSuppression (x, scores, five, t)",
        boxes,
        4,
    ),
    "depth in floats": (
        "int64[3] x, float depth",
        "y = OneHot (x, depth, odd)",
        lambda n: {"x": np.int64([0, -1, 20]), "depth": np.float32(n + 0.5)},
        2,
    ),
    "negative dividend": (IMAGE, f"{TAKE_WIDTH}  m = Neg (n)  more = Mod (m, eight)  {PAD}", image, 2),
    "negative quotient": (IMAGE, f"{TAKE_WIDTH}  m = Neg (n)  q = Div (m, five)  more = Neg (q)  {PAD}", image, 1),
    "unsigned size": (
        IMAGE,
        f"""{TAKE_WIDTH}  u = Cast <to = 13> (n)  by = Cast <to = 13> (last)
        shifted = BitShift <direction = "RIGHT"> (u, by)  more = Cast <to = 7> (shifted)  {PAD}""",
        image,
        1,
    ),
    "unsigned depth": (
        "int64[3] x, uint8 depth",
        "y = OneHot (x, depth, odd)",
        lambda n: {"x": np.int64([0, -1, 20]), "depth": np.uint8(n)},
        2,
    ),
    "start from the end": (FED_SLICE, SLICE, lambda n: slice_feed(-n, 1 << 62, 1), 2),
    "step": (FED_SLICE, SLICE, lambda n: slice_feed(3, 190, n - 14), 2),
    "backward step": (FED_SLICE, SLICE, lambda n: slice_feed(-n, -(1 << 63), 14 - n), 2),
    "signs that take turns": (FED_SLICE, SLICE, lambda n: slice_feed(n * (-1) ** n, 195, 2), 3),
    "pads that crop": (
        "float[99] x, int64[2] pads",
        "y = Pad (x, pads)",
        lambda n: {"x": random_array((99,)), "pads": np.int64([-n, n + 2])},
        2,
    ),
    "integer range": (
        "int32 x, int32 end, int32 step",
        "y = Range (x, end, step)",
        lambda n: {"x": np.int32(n), "end": np.int32(-9 * n), "step": np.int32(14 - n)},
        2,
    ),
    "bits of a size": (IMAGE, f"{TAKE_WIDTH}  more = BitwiseAnd (n, five)  {PAD}", image, 1),
}


def model_of(inputs, nodes):
    return parse_model(f"g ({inputs}) => (y) {{ {nodes} }}", opset=21, **CONSTANTS)


@pytest.mark.parametrize(("inputs", "nodes", "feed", "lowerings"), CASES.values(), ids=CASES)
def test_new_values_give_the_right_results_from_the_same_plans(inputs, nodes, feed, lowerings):
    session, oracle = (open_session(model_of(inputs, nodes), provider) for provider in (CUDA, CPU))
    for n in (*range(17, 28), 17):
        assert_same(session.run(None, feed(n)), oracle.run(None, feed(n)), atol=1e-5)
    assert cuda_part(session)["lowerings"] <= lowerings, cuda_part(session)["lowering_causes"]


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize(
    "case", ["fed scales", "fed double range", "backward step", "float that crosses to another segment"]
)
def test_a_replayed_graph_sees_each_value(case, is_deterministic):
    inputs, nodes, feed, _ = CASES[case]
    options, model = SessionOptions(), model_of(inputs, nodes)
    options.use_deterministic_compute = is_deterministic
    session, oracle = InferenceSession(model, options, [CUDA]), open_session(model, CPU)
    for n in [n for n in (*range(17, 25), 90, 18) for _ in range(3)]:
        assert_same(session.run(None, feed(n)), oracle.run(None, feed(n)), atol=1e-5)
    assert cuda_part(session)["captures"]


def test_a_fed_ratio_of_dropout():
    session = open_session(model_of("float[4000] x, float ratio", "y = Dropout (x, ratio, on)"), CUDA)
    for ratio in np.float32([0.1, 0.3, 0.5, 0.8]):
        (y,) = session.run(None, {"x": np.ones(4000, np.float32), "ratio": ratio})
        assert abs((y == 0).mean() - ratio) < 0.05 and np.allclose(y[y != 0], 1 / (1 - ratio))
    assert cuda_part(session)["lowerings"] == 2


def test_a_fed_scale_that_is_a_fraction_stays_exact_on_a_long_axis():
    model = model_of("uint8[n] x, float[1] q", "y = Resize (x, , q)")
    session, x = open_session(model, CUDA), np.zeros(1_048_639, np.uint8)
    for sixty_fourths in (2, 3, 65):
        (y,) = session.run(None, {"x": x, "q": np.float32([sixty_fourths / 64])})
        assert y.size == x.size * sixty_fourths // 64


def test_the_most_extreme_bounds_of_a_slice_may_be_symbols_too():
    session = open_session(model_of(FED_SLICE, SLICE), CUDA)
    least, most = -(1 << 63), (1 << 63) - 1
    for bounds in (-3, -90, -2), (-4, -91, -3), (-1, least, least), (-5, -50, -1), (least, most, most), (least, 9, 1):
        feed = slice_feed(*bounds)
        for _ in range(3):
            assert_same(session.run(None, feed), [feed["x"][slice(*bounds)]])


@pytest.mark.parametrize(
    ("case", "name", "value", "message"),
    [
        ("fed threshold", "t", [1.5], "iou_threshold must be from 0 to 1, not 1.5"),
        ("fed scales", "q", [-2, 1], r"scales must be positive, not \[-2.0, 1.0\]"),
        ("fed range", "step", 0, "delta cannot be 0"),
        ("step", "step", [0], "a step cannot be 0"),
        ("fed range", "end", np.nan, "NaN"),
    ],
)
def test_a_bad_value_is_refused_by_a_plan_that_takes_any(case, name, value, message):
    inputs, nodes, feed, _ = CASES[case]
    session = open_session(model_of(inputs, nodes), CUDA)
    for n in (17, 18):
        session.run(None, feed(n))
    with pytest.raises(Fail, match=message):
        session.run(None, feed(19) | {name: np.array(value, feed(19)[name].dtype)})
