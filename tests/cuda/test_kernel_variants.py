"""A size that only picks a tiling picks a variant of one kernel when it is bound, and costs no lowering."""

import numpy as np
import pytest

from onnx_gpu.providers.cuda.sizes.compiled import compile_choices
from onnx_gpu.providers.cuda.sizes.conditions import at_most, exceeds, in_every_case, is_multiple
from onnx_gpu.providers.cuda.sizes.polynomial import Symbol
from tests.cuda.small_models import cuda_part, launch_names
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

WIDTH, HEADS, KEY_HEADS, LONGEST = 256, 4, 2, 1104
HEAD_SIZE = WIDTH // HEADS


def test_the_first_case_whose_conditions_hold_is_the_true_one():
    size = Symbol(0, 5).as_index()

    def route(has):
        if has(exceeds(size, 8), is_multiple(size, 4)):
            return "wide, short" if has(at_most(size, 16)) else "wide"
        return "never" if has(at_most(size, 0)) else "short" if has(at_most(size, 16)) else "general"

    *cases, (no_conditions, general) = in_every_case(lambda case: route(case.has))
    results, choose = [*(result for _, result in cases), general], compile_choices([[each for each, _ in cases]])
    assert no_conditions == () and results == ["wide, short", "wide", "short", "general"]
    chosen = [results[choose([n])[0]] for n in (12, 20, 8, 13, 21)]
    assert chosen == [
        "wide, short",
        "wide",
        "short",
        "short",
        "general",
    ]


def counts_after_each(text, shapes, **constants):
    """(lowerings, kernels). Each shape runs three times, the last as a graph, and is checked against the CPU."""
    model = parse_model(text, opset=23, **constants)
    session, oracle, counts = open_session(model, CUDA, use_tf32=False), open_session(model, CPU), []
    for shape in shapes:
        feed = {"x": random_array(shape)}
        for _ in range(3):
            assert_same(session.run(None, feed), oracle.run(None, feed), atol=2e-5)
        counts.append((cuda_part(session)["lowerings"], cuda_part(session)["kernels"]))
    return counts


@pytest.mark.parametrize(
    ("text", "shapes", "kernels"),
    [
        ("g (float[n] x) => (y) { y = Exp (x) }", [(8,), (65540,), (65541,), (65544,), (9,)], [1, 2, 2, 2, 2]),
        (
            "g (float[3, n] x) => (y) { y = Softmax (x) }",
            [(3, n) for n in (5, 128, 129, 1024, 1025, 1028, 1029, 4100, 6)],
            [1, 1, 2, 2, 3, 4, 4, 5, 5],
        ),
        (
            "g (float[m, n] x) => (y) { y = Transpose (x) }",
            [(3, 2), (260, 260), (260, 261), (261, 260), (261, 261)],
            [1, 2, 3, 4, 4],
        ),
    ],
    ids=["map", "rows", "transpose"],
)
def test_a_variant_is_compiled_when_a_run_first_wants_it(text, shapes, kernels):
    assert counts_after_each(text, shapes) == [(1, count) for count in kernels]


def test_a_stencil_narrower_than_its_tile():
    text = "g (float[1, 8, h, w] x) => (y) { c = Conv <group = 8, pads = [1, 1, 1, 1]> (x, taps) y = Relu (c) }"
    counts = counts_after_each(text, [(1, 8, 5, width) for width in (9, 2, 4, 3)], taps=random_array((8, 1, 3, 3)))
    assert {lowerings for lowerings, _ in counts} == {1}


def test_attention_takes_larger_blocks_as_its_rows_grow(emulator):
    model = parse_model("g (float16[b, 4, n, 16] x) => (y) { y = Attention (x, x, x) }", opset=23)
    session, oracle, chosen = open_session(model, CUDA), open_session(model, CPU), []
    for batch, length in (1, 9), (64, 20), (1, 10), (88, 97):
        feed = {"x": random_array((batch, 4, length, 16), np.float16)}
        assert_same(session.run(None, feed), oracle.run(None, feed), atol=4e-3)
        chosen += [launch["candidates"][0] for launch in cuda_part(session)["launches"]]
    assert chosen == ["flash_16_rows", "flash_64_rows", "flash_16_rows", "flash_128_rows"]
    assert cuda_part(session)["lowerings"] == 1


def int4_decoder():
    """One layer as onnxruntime-genai's builder spells it. Even the cache's head size is declared dynamic."""
    cache, widths = f"float[batch, {KEY_HEADS}, past, size]", {"q": WIDTH, "k": WIDTH // 2, "v": WIDTH // 2, "y": WIDTH}
    weights = {}
    for seed, (name, width) in enumerate(widths.items()):
        weights[f"{name}_codes"] = np.random.default_rng(seed).integers(0, 256, (width, WIDTH // 32, 16), np.uint8)
        weights[f"{name}_scales"] = random_array((width * WIDTH // 32,), seed=seed) / 100

    def product(name, x):
        attributes = f"K = {WIDTH}, N = {widths[name]}, bits = 4, block_size = 32"
        return f"{name} = com.microsoft.MatMulNBits <{attributes}> ({x}, {name}_codes, {name}_scales)"

    angles = random_array((LONGEST, HEAD_SIZE // 2))
    return parse_model(
        f"""g (float[batch, length, {WIDTH}] x, int64[batch, total] mask, {cache} past_k, {cache} past_v)
                => (y, present_k, present_v) {{
            seen = ReduceSum <keepdims = 0> (mask, one)  before = Sub (seen, one)  last = Cast <to = 6> (before)
            sizes = Shape <start = 1> (mask)  total = Cast <to = 6> (sizes)
            {product("q", "x")} {product("k", "x")} {product("v", "x")}
            mixed, present_k, present_v = com.microsoft.GroupQueryAttention
                <num_heads = {HEADS}, kv_num_heads = {KEY_HEADS}, do_rotary = 1>
                (q, k, v, past_k, past_v, last, total, cos, sin)
            {product("y", "mixed")} }}""",
        one=[1],
        cos=np.cos(angles),
        sin=np.sin(angles),
        **weights,
    )


def float_decoder():
    """Its causal mask is a tensor of its own, as in an export from PyTorch."""
    cache = f"float[batch, {KEY_HEADS}, past, {HEAD_SIZE}]"
    widths = {"wq": WIDTH, "wk": WIDTH // 2, "wv": WIDTH // 2, "wy": WIDTH}
    return parse_model(
        f"""g (float[batch, length, {WIDTH}] x, int64[batch, total] mask, {cache} past_k, {cache} past_v)
                => (y, present_k, present_v, visible) {{
            places = CumSum (mask, second)  start = Shape <start = 2, end = 3> (past_k)  end = Shape <start = 1> (mask)
            own = Slice (places, start, end, one)  keys = Unsqueeze (places, across)  queries = Unsqueeze (own, down)
            visible = LessOrEqual (keys, queries)
            q = MatMul (x, wq)  k = MatMul (x, wk)  v = MatMul (x, wv)
            mixed, present_k, present_v = Attention <q_num_heads = {HEADS}, kv_num_heads = {KEY_HEADS}>
                (q, k, v, visible, past_k, past_v)
            y = MatMul (mixed, wy) }}""",
        opset=23,
        second=1,
        one=[1],
        across=[1, 2],
        down=[1, 3],
        **{name: random_array((WIDTH, width), seed=seed) / 16 for seed, (name, width) in enumerate(widths.items())},
    )


@pytest.mark.parametrize(
    ("model", "gemv", "lowerings"), [(int4_decoder, "packed_gemv_kernel", 3), (float_decoder, "gemv_kernel", 2)]
)
def test_longer_prompts_and_a_growing_cache_keep_their_plans(model, gemv, lowerings):
    """Only int4 weights need another, for prompts that are long enough to unpack them first."""
    session, oracle = open_session(model(), CUDA, use_tf32=False), open_session(model(), CPU)
    steps = [(1, past) for past in (127, 128, 129, 341, 512, 513, 1023, 1024, 1025, 1026, 1027, 1100)]
    for length, past in (12, 0), (1, 12), (21, 0), (200, 0), (264, 0), *steps:
        cache = random_array((1, KEY_HEADS, past, HEAD_SIZE))
        feed = {"x": random_array((1, length, WIDTH)), "mask": np.ones((1, past + length), np.int64)}
        feed |= {"past_k": cache, "past_v": -cache}
        assert_same(session.run(None, feed), oracle.run(None, feed), atol=1e-4)
        assert length > 1 or {gemv, "split_attention_kernel"} <= set(launch_names(session))
    assert cuda_part(session)["lowerings"] == lowerings, cuda_part(session)["lowering_causes"]


def test_lengths_that_take_turns_between_two_variants_have_a_graph_each():
    session = open_session(parse_model("g (float[2, n] x) => (y) { y = Softmax (x) }"), CUDA)
    for length in range(1030, 1060):
        x = random_array((2, length))
        assert_same(session.run(None, {"x": x}), [np.exp(x) / np.exp(x).sum(1, keepdims=True)])
    assert cuda_part(session)["captures"] == 2


@pytest.mark.parametrize("first", [(1, 1, 1), (2, 3, 3), (2, 8, 2)], ids=str)
def test_a_first_shape_that_is_smaller_than_a_variants_tile(first):
    model = parse_model("g (float[a, b, c] x) => (y) { y = Transpose <perm = [0, 2, 1]> (x) }")
    session = open_session(model, CUDA)
    for shape in first, (2, 256, 132), (3, 5, 2):
        x = random_array(shape)
        assert_same(session.run(None, {"x": x}), [x.transpose(0, 2, 1)], rtol=0, atol=0)
