"""Options do what they say: weights that the program gives, CUDA's options, and disabled passes."""

import numpy as np
import onnx
import pytest

from onnx_gpu import Fail, InferenceSession, OrtValue, OutOfMemory, SessionOptions, UnknownOptionWarning
from tests.support import (
    CPU,
    CUDA,
    assert_same,
    on_both_providers,
    open_session,
    parse_model,
    random_array,
    run_onnxruntime,
)

X, BASE = random_array((2, 4)), random_array((4, 3))
ADAPTERS = [random_array((4, 3), seed=seed) for seed in (1, 2)]


def adapted(location=None):
    """The sum of the weights is folded, so a value that came too late would be lost."""
    model = parse_model(
        "g (float[n, 4] x) => (float[n, 3] y) { w = Add (base, adapter)  y = MatMul (x, w) }",
        base=BASE,
        adapter=np.zeros_like(BASE),
    )
    if location:
        onnx.external_data_helper.set_external_data(model.graph.initializer[1], location, offset=8)
        model.graph.initializer[1].ClearField("raw_data")
    return model


def run(model, options, provider=CPU):
    return InferenceSession(model, options, [(provider, {"use_tf32": 0} if provider == CUDA else {})]).run(
        None, {"x": X}
    )


def giving(method="add_initializer", **arrays):
    options, values = SessionOptions(), list(map(OrtValue.ortvalue_from_numpy, arrays.values()))
    if method == "add_initializer":
        for name, value in zip(arrays, values, strict=True):
            options.add_initializer(name, value)
    else:
        options.add_external_initializers(list(arrays), values)
    return options


@on_both_providers
@pytest.mark.parametrize(("method", "location"), [("add_initializer", None), ("add_external_initializers", "absent")])
def test_sessions_of_one_model_each_get_their_weights(provider, method, location):
    for adapter in ADAPTERS:
        assert_same(run(adapted(location), giving(method, adapter=adapter), provider), [X @ (BASE + adapter)])


@pytest.mark.cuda
def test_a_weight_may_be_given_from_the_gpu():
    options = SessionOptions()
    options.add_initializer("adapter", OrtValue.ortvalue_from_numpy(ADAPTERS[0], "cuda"))
    assert_same(run(adapted(), options, CUDA), [X @ (BASE + ADAPTERS[0])])


@pytest.mark.parametrize("method", ["add_initializer", "add_external_initializers"])
def test_given_weights_are_copied_and_outlast_a_change_of_providers(method):
    adapter = ADAPTERS[0].copy()
    session = InferenceSession(adapted("absent"), giving(method, adapter=adapter), [CPU])
    adapter[:] = 0
    session.set_providers([CPU])
    assert_same(session.run(None, {"x": X}), [X @ (BASE + ADAPTERS[0])])


def test_sessions_share_the_memory_of_an_added_initializer():
    options = giving(w=np.ones(4, np.float32))
    model = parse_model("g (float[2, 4] x) => (y) { y = Mul (x, w) }", w=np.zeros(4, np.float32))
    session = InferenceSession(model, options, [CPU])
    assert np.shares_memory(session.get_session_options()._weights.shared["w"], options._weights.shared["w"])
    assert_same(session.run(None, {"x": X}), [X])


def test_a_data_file_may_be_given_from_memory():
    options, content = SessionOptions(), bytearray(bytes(8) + ADAPTERS[0].tobytes())
    options.add_external_initializers_from_files_in_memory(["weights.bin"], [content], [len(content)])
    content.clear()
    assert_same(run(adapted("./weights.bin"), options), [X @ (BASE + ADAPTERS[0])])
    with pytest.raises(RuntimeError, match="has 2 bytes, and not 3"):
        options.add_external_initializers_from_files_in_memory(["other.bin"], [b"ab"], [3])


def test_a_constant_in_a_branch_is_replaced_and_the_reported_shape_follows():
    model = parse_model(
        """g (float[2, 4] x) => (y, z) { z = Reshape (x, shape)
        y = If (yes) <then_branch = t () => (w) { w = Constant <value = float[1] {0}> () },
                      else_branch = e () => (b) { b = Neg (x) }> }""",
        yes=True,
        shape=[8],
    )
    session = InferenceSession(model, giving(w=BASE, shape=np.array([4, 2])), [CPU])
    assert session.get_outputs()[1].shape != [8]
    assert_same(session.run(None, {"x": X}), [BASE, X.reshape(4, 2)])


def test_mistakes_in_given_weights_are_named():
    with pytest.raises(Fail, match="'adapter' is float64, but the model's is float"):
        run(adapted(), giving(adapter=np.zeros((4, 3))))
    with pytest.raises(Fail, match=r"'adapter' has the shape \[2, 4\], but the model's has \[4, 3\]"):
        run(adapted("absent"), giving("add_external_initializers", adapter=X))
    with pytest.raises(Fail, match="given 'adaptor', but the model has no such initializer"):
        run(adapted(), giving("add_external_initializers", adaptor=BASE))
    with pytest.warns(UnknownOptionWarning, match="such as 'adaptor'"):
        assert_same(run(adapted(), giving(adaptor=BASE)), [X @ BASE])
    with pytest.raises(RuntimeError, match="'adapter' has already been added"):
        giving(adapter=BASE).add_initializer("adapter", OrtValue.ortvalue_from_numpy(BASE))
    with pytest.raises(RuntimeError, match="2 names, but a list of 0"):
        SessionOptions().add_external_initializers(["a", "b"], [])
    with pytest.raises(TypeError, match="must be an OrtValue"):
        SessionOptions().add_initializer("adapter", BASE)


@pytest.mark.cuda
def test_every_cuda_option_can_be_read_changed_and_set_again():
    session = open_session(
        adapted(), CUDA, arena_extend_strategy="kSameAsRequested", gpu_mem_limit=3 << 30, prefer_nhwc=True
    )
    options = session.get_provider_options()[CUDA]
    assert options.items() >= {
        ("arena_extend_strategy", "kSameAsRequested"),
        ("gpu_mem_limit", str(3 << 30)),
        ("prefer_nhwc", "1"),
        ("cudnn_conv_algo_search", "EXHAUSTIVE"),
        ("user_compute_stream", "0"),
        ("fp32_nodes", ""),
    }
    session.set_providers([CUDA], [options | {"gpu_mem_limit": 1 << 29}])
    assert session.get_provider_options()[CUDA] == options | {"gpu_mem_limit": str(1 << 29)}
    assert_same(session.run(None, {"x": X}), [X @ BASE])


@pytest.mark.cuda
def test_gpu_device_mem_limit_limits_the_session():
    session = open_session(adapted(), CUDA, gpu_device_mem_limit=1 << 16)
    with pytest.raises(OutOfMemory, match="allows 65,536"):
        session.run(None, {"x": np.zeros((1 << 14, 4), np.float32)})


@pytest.mark.cuda
@pytest.mark.parametrize("enable_cudnn", [0, 1])
def test_cudnn_can_be_turned_off(enable_cudnn):
    model = parse_model("g (float[1, 8, 6, 6] x) => (y) { y = Conv (x, w) }", w=random_array((8, 8, 3, 3)))
    session, feed = open_session(model, CUDA, enable_cudnn=enable_cudnn), {"x": random_array((1, 8, 6, 6))}
    assert_same(session.run(None, feed), open_session(model, CPU).run(None, feed), atol=1e-5)
    launches = [launch["name"] for launch in session.explain()["parts"][0]["launches"]]
    assert launches.count("cudnn_convolution") == enable_cudnn


@pytest.mark.cuda
def test_an_external_allocator_is_not_ignored_in_silence():
    with pytest.warns(UnknownOptionWarning, match="gpu_external_alloc is ignored"):
        open_session(adapted(), CUDA, gpu_external_alloc="1234")


@pytest.mark.parametrize("how", ["keyword", "config entry", "not"])
def test_a_disabled_optimiser_leaves_its_nodes(tmp_path, how):
    options = SessionOptions()
    options.optimized_model_filepath = tmp_path / "saved.onnx"
    if how == "config entry":
        options.add_session_config_entry("optimization.disable_specified_optimizers", "GeluFusion;ConstantFolding")
    keywords = {"disabled_optimizers": ["ConstantFolding"]} if how == "keyword" else {}
    session = InferenceSession(adapted(), options, [CPU], **keywords)
    saved = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    assert saved == (["MatMul"] if how == "not" else ["Add", "MatMul"])
    assert len(session.explain()["nodes"]) == len(saved)


@pytest.mark.parametrize("node", ["Neg (x)", "Shape (x)", "SplitToSequence (x)"])
def test_a_saved_model_gives_a_type_to_an_output_that_had_none(tmp_path, node):
    model, options = parse_model(f"g (float[n, 3] x) => (y) {{ y = {node} }}"), SessionOptions()
    options.optimized_model_filepath = tmp_path / "saved.onnx"
    feed = {"x": random_array((2, 3))}
    want = InferenceSession(model, options, [CPU]).run(None, feed)
    assert_same(run_onnxruntime(onnx.load(options.optimized_model_filepath), feed), want)
