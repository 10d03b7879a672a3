"""Resize, and Upsample before it."""

import numpy as np

from tests.operators.node_cases import INF, NAN, case, cases, floats, ints
from tests.support import random_array as rand

X = rand((1, 2, 5, 6))
UP, MIXED = floats(1, 1, 2, 2), floats(1, 1, 0.6, 1.7)
TRANSFORMATIONS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")


def resize(x, scales=None, sizes=None, roi=None, transformation="half_pixel", **details):
    return case("Resize", x, roi, scales, sizes, coordinate_transformation_mode=transformation, atol=1e-5, **details)


@cases(
    resize(X, UP, transformation="asymmetric", nearest_mode="floor", constant=(2,)),
    *(
        resize(X, floats(1, 1, 2, 0.5), transformation="asymmetric", nearest_mode=mode)
        for mode in ("round_prefer_floor", "round_prefer_ceil", "ceil")
    ),
    resize(X, sizes=ints(2, 2, 7, 4)),
    resize(X, floats(1, 1, 1, 1)),
    resize(X, floats(2), axes=[-2], want=X.repeat(2, -2)),
    resize(ints(2**60 + 1, 2), floats(2), want=ints(2**60 + 1, 2**60 + 1, 2, 2)),
    resize(floats(INF, NAN), floats(2), want=floats(INF, INF, NAN, NAN)),
    resize(rand((0, 1, 2, 2)), UP),
    case(
        "Resize",
        X,
        floats(),
        floats(),
        ints(1, 2, 10, 3),
        opset=11,
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    ),
    case("Resize", X, MIXED, opset=10),
    case("Upsample", X, opset=7, scales=[1.0, 1.0, 2.0, 1.5]),
    *(
        resize(X, sizes=ints(3, 9), axes=[2, 3], keep_aspect_ratio_policy=policy)
        for policy in ("not_larger", "not_smaller")
    ),
)
def test_nearest(node, provider):
    node.check(provider)


@cases(
    *(resize(X, MIXED, mode="linear", transformation=each) for each in TRANSFORMATIONS),
    resize(X, sizes=ints(1, 2, 1, 9), mode="linear", transformation="pytorch_half_pixel"),
    resize(X.astype(np.float16), UP, mode="linear"),
    resize(rand((1, 1, 2, 3, 4)), floats(1, 1, 2, 2, 0.5), mode="linear"),
    resize(np.uint8([0, 255]), floats(2), mode="linear", want=np.uint8([0, 63, 191, 255])),
    resize(np.full(3, 255, np.uint8), sizes=ints(7), mode="linear", want=np.full(7, 255, np.uint8)),
    case("Upsample", X, UP, opset=9, mode="linear"),
    resize(X, MIXED, mode="cubic"),
    resize(X, UP, mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
    *(resize(X, sizes=ints(1, 2, 2, 4), mode=mode, antialias=1) for mode in ("linear", "cubic")),
    resize(
        X,
        sizes=ints(1, 2, 4, 4),
        roi=floats(0, 0, 0.2, -0.3, 1, 1, 1.3, 0.8),
        mode="linear",
        transformation="tf_crop_and_resize",
        extrapolation_value=9.0,
    ),
)
def test_interpolation(node, provider):
    node.check(provider)


@cases(
    resize(X, UP, ints(1, 2, 3, 4), error="exactly one of scales and sizes"),
    resize(X, floats(2, 2), error="must have 4 values"),
    resize(X, floats(1, 1, 0, 1), error="scales must be positive"),
    resize(X, UP, mode="area", error="mode cannot be 'area'"),
    resize(X, UP, transformation="corners", error="cannot be 'corners'"),
)
def test_malformed_resize(node, provider):
    node.check(provider)
