"""Models that ONNX's checker refuses, and onnxruntime runs. Each must give what onnxruntime gives."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnx_gpu import Fail, InvalidGraph
from tests.support import (
    CPU,
    assert_same,
    on_both_providers,
    open_session,
    parse_model,
    random_array,
    run_onnxruntime,
)

IMAGE = (2, 3, 4, 5)


def model_of(nodes, *, opset=13, outputs="y", ir_version=8, **constants):
    """Its input has no declared rank, so that onnxruntime's shape inference refuses nothing. It imports one domain."""
    model = parse_model(f"g (float[] x) => ({outputs}) {{ {nodes} }}", opset=opset, **constants)
    model.ir_version = ir_version
    del model.opset_import[1:]
    return model


def case(nodes, shape=(2, 3), **details):
    return pytest.param(model_of(nodes, **details), shape, id=nodes)


def assert_like_onnxruntime(model, provider, shape=(2, 3)):
    feed = {"x": random_array(shape)}
    assert_same(open_session(model, provider).run(None, feed), run_onnxruntime(model, feed), rtol=1e-4, atol=1e-5)


LEGACY_OPERATORS = [
    case("y = LayerNormalization (x, gain, gain)", gain=random_array((3,))),
    case("y, m, r = LayerNormalization <axis = 0> (x, g)", opset=7, outputs="y, m, r", g=random_array((2, 3))),
    case("y = LayerNormalization <epsilon = 0.5, left_behind = 1> (x, gain)", opset=16, gain=random_array((3,))),
    case("y = ImageScaler <scale = 0.5, bias = [1.0, -2.0, 0.25]> (x)", IMAGE, opset=8),
    case("y = Scale <scale = 3.0> (x)", opset=7),
    case("y = Affine <alpha = 2.0, beta = 1.0> (x)", opset=9),
    case("y = ScaledTanh <alpha = 2.0, beta = 3.0> (x)", opset=7),
    case("y = ParametricSoftplus <alpha = 2.0, beta = 300.0> (x)", opset=7),
    case("y = ThresholdedRelu <alpha = 0.2> (x)", opset=7),
    case("y = Crop <border = [1, 0, 2, 1]> (x)", IMAGE, opset=7),
    case("y = Crop <border = [1, 2, 0, 0], scale = [2, 3]> (x)", IMAGE, opset=7),
    case("y = DynamicSlice (x, one, nine)", opset=9, one=[1], nine=[9]),
    case("y = DynamicSlice (x, one, nine, one)", opset=9, one=[1], nine=[9]),
    *(
        case(f"y = MeanVarianceNormalization <across_channels = {a}, normalize_variance = {n}> (x)", shape, opset=8)
        for a in (0, 1)
        for n in (0, 1)
        for shape in (IMAGE, IMAGE[1:])
    ),
    case("z = MemcpyFromHost (x)  y = Relu (z)"),
]
UNIMPORTED_DOMAINS = [
    case("y = com.microsoft.Gelu (x)"),
    case(
        """q = QuantizeLinear (x, step, zero)
        r = com.microsoft.QLinearLeakyRelu <alpha = 0.25> (q, step, zero, step, zero)
        y = DequantizeLinear (r, step, zero)""",
        opset=12,
        step=np.float32(0.125),
        zero=np.uint8(128),
    ),
    case("y = ai.onnx.Relu (x)"),
]
OPERANDS = [
    *(
        case(f"y = {name} <axes = [0]> (x)", (), opset=11)
        for name in ("ReduceSum", "ReduceMax", "ReduceL2", "ReduceMean")
    ),
    case("y = ReduceSum <keepdims = 0> (x, last)", (), last=[-1]),
    case("y = ArgMax (x)", ()),
    case("y = MeanVarianceNormalization (x)", (2, 3, 4)),
    case("y = PRelu (x, slope)", slope=random_array((4, 1, 3))),
    case("y = Gemm (x, w)", (3,), w=random_array((3, 2))),
    case("y = Gemm <transA = 1> (x, w)", (3,), w=random_array((1, 2))),
]
ATTRIBUTES = [
    case("y = Relu <__private = 1> (x)"),
    case('y = Resize <nearest_mode = ""> (x, , scales)', IMAGE, scales=np.float32([1, 1, 1.5, 0.5])),
    case('y = RoiAlign <mode = "AVG"> (x, boxes, at)', IMAGE, boxes=np.float32([[0, 0, 2, 2]]), at=[1]),
    case("w = Constant <any_name = 2.0> ()  y = Add (x, w)"),
    case("w = Constant <value_float = 2.0, value_int = 3> ()  y = Add (x, w)"),
    case("w = elsewhere.Constant <value_float = 2.0> ()  y = Add (x, w)"),
    case("w = Constant <value_float = 2.0> ()  w = Constant <value_float = 3.0> ()  y = Add (x, w)"),
]


@on_both_providers
@pytest.mark.parametrize(("model", "shape"), [*LEGACY_OPERATORS, *UNIMPORTED_DOMAINS, *OPERANDS, *ATTRIBUTES])
def test_it_runs_as_in_onnxruntime(provider, model, shape):
    assert_like_onnxruntime(model, provider, shape)


def test_a_domain_of_onnx_that_is_not_imported_has_its_newest_opset():
    assert_like_onnxruntime(model_of("y = ai.onnx.ml.Binarizer (x)"), CPU)


@on_both_providers
def test_an_early_layer_normalization_has_the_type_of_its_scale(provider):
    """onnxruntime has this on CUDA alone, and its float16 converter writes it."""
    x, gain = random_array((2, 8)), random_array((8,), np.float16)
    (y,) = open_session(model_of("y = LayerNormalization (x, gain)", gain=gain), provider).run(None, {"x": x})
    want = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain
    assert_same(y, want.astype(np.float16), rtol=1e-3)


def test_a_withdrawn_operator_is_refused_from_opset_10():
    with pytest.raises(InvalidGraph, match="no operator of opset 10"):
        open_session(model_of("y = Affine (x)", opset=10), CPU)


@on_both_providers
@pytest.mark.parametrize("attributes", ["border = [3, 0, 3, 0]", "border = [1, 1, 0, 0], scale = [4, 2]"])
def test_a_crop_cannot_exceed_the_image(provider, attributes):
    session = open_session(model_of(f"y = Crop <{attributes}> (x)", opset=8), provider)
    with pytest.raises(Fail, match="Crop"):
        session.run(None, {"x": random_array(IMAGE)})


def test_an_initializer_that_nothing_reads_may_be_damaged_or_missing():
    model = model_of("y = Relu (x)")
    model.graph.initializer.add(name="short", data_type=TensorProto.FLOAT, dims=[4], raw_data=b"ab")
    absent = model.graph.initializer.add(name="absent", data_type=1, dims=[4], data_location=TensorProto.EXTERNAL)
    absent.external_data.add(key="location", value="absent.bin")
    assert_like_onnxruntime(model, CPU)


def test_a_segment_that_is_the_whole_tensor():
    model = model_of("y = Add (x, w)", w=random_array((3,)))
    model.graph.initializer[0].segment.end = 3
    assert_like_onnxruntime(model, CPU)


def test_a_constant_takes_the_place_of_an_input_of_its_name():
    model = model_of("w = Constant <value_float = 2.0> ()  y = Add (x, w)")
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, []))
    assert_like_onnxruntime(model, CPU)


def test_an_input_may_be_typed_by_a_hint():
    model = model_of("y = Relu (x)")
    model.graph.value_info.append(model.graph.input[0])
    model.graph.input[0].CopyFrom(onnx.ValueInfoProto(name="x"))
    assert_like_onnxruntime(model, CPU)


@pytest.mark.parametrize("ir_version", [3, 8])
def test_a_subgraph_may_list_its_initializers_as_inputs(ir_version):
    branches = "then_branch = t () => (float[] a) { a = Add (x, w) }, else_branch = e () => (float[] b) { b = Neg (x) }"
    model = model_of(f"y = If (yes) <{branches}>", ir_version=ir_version, yes=True)
    branch = model.graph.node[0].attribute[0].g
    branch.initializer.append(numpy_helper.from_array(random_array((3,)), "w"))
    branch.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [3]))
    assert_like_onnxruntime(model, CPU)
