"""What fuses and what is stored; and that a look-alike of a fusion is still right."""

import numpy as np
import pytest

from onnx_gpu import InvalidArgument
from tests.cuda.small_models import cuda_part, launch_names
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

pytestmark = pytest.mark.cuda

GEMM, CONV, MAP, ROW = "cublaslt_gemm", "cudnn_convolution", "map_kernel", "row_kernel"
WEIGHTS = {
    "w": random_array((8, 8)),
    "row": random_array((8,)),
    "column": random_array((8, 1)),
    "filters": random_array((8, 8, 1, 1)),
    "last": [-1],
    "first": [0],
}


def run(nodes, shape=(8, 8), outputs="y", atol=1e-5, **constants):
    model = parse_model(f"g (float{list(shape)} x) => ({outputs}) {{ {nodes} }}", **WEIGHTS | constants)
    session, feed = open_session(model, CUDA), {"x": random_array(shape)}
    assert_same(session.run(None, feed), open_session(model, CPU, optimize=False).run(None, feed), atol=atol)
    return session


@pytest.mark.parametrize(
    ("tail", "fused"),
    [
        ("y = Add (p, row)", 2),
        ("b = Add (row, p)  y = Relu (b)", 3),
        ('b = Add (p, row)  y = Gelu <approximate = "tanh"> (b)', 2),  # in strict float32
        ("b = Add (p, row)  y = Gelu (b)", 2),  # the library has only the tanh form
        ("r = Relu (p)  y = Add (r, row)", 2),
        ("y = Add (p, column)", 1),
        ("b = Add (p, row)  y = Mul (b, p)", 1),
        ("b = Add (p, row)  y = Add (b, row)", 2),
    ],
)
def test_what_a_product_takes_into_its_epilogue(tail, fused):
    launches = cuda_part(run(f"p = MatMul (x, w)  {tail}"))["launches"]
    assert [len(launch["nodes"]) for launch in launches if launch["name"] == GEMM] == [fused]


@pytest.mark.parametrize(("element", "dtype", "use_tf32"), [("float", np.float32, 1), ("float16", np.float16, 0)])
def test_the_librarys_gelu_serves_where_ten_bits_will_do(element, dtype, use_tf32):
    text = f'g ({element}[8, 8] x) => (y) {{ p = MatMul (x, w)  y = Gelu <approximate = "tanh"> (p) }}'
    model, feed = parse_model(text, w=random_array((8, 8), dtype) / 4), {"x": random_array((8, 8), dtype)}
    session = open_session(model, CUDA, use_tf32=use_tf32)
    assert_same(session.run(None, feed), open_session(model, CPU).run(None, feed), atol=4e-3)
    assert [len(launch["nodes"]) for launch in cuda_part(session)["launches"] if launch["name"] == GEMM] == [2]


@pytest.mark.parametrize(
    ("tail", "outputs", "fused"),
    [
        ("s = Add (second, first_)  y = Relu (s)", "y", 3),
        ("s = Add (second, first_)  y = Relu (s)", "y, s", 2),
        ("r = Relu (second)  y = Add (r, first_)", "y", 2),
        ("y = Add (second, x)", "y", 1),  # the caller's tensor is out of the library's reach
        ("m = GlobalMaxPool (first_)  y = Add (second, m)", "y", 1),
    ],
)
@pytest.mark.parametrize(("side", "library"), [(3, CONV), (1, GEMM)])
def test_what_a_convolution_takes_into_its_epilogue(tail, outputs, fused, side, library):
    convolve, filters = 'Conv <auto_pad = "SAME_UPPER">', random_array((8, 8, side, side)) / side
    nodes = f"first_ = {convolve} (x, filters)  second = {convolve} (first_, filters)  {tail}"
    launches = cuda_part(run(nodes, (2, 8, 3, 3), outputs, 1e-4, filters=filters))["launches"]
    assert [len(launch["nodes"]) for launch in launches if launch["name"] == library] == [1, fused]


def test_maps_and_rearrangements_are_one_kernel():
    session = run(
        """t = Transpose (x)  s = Slice (t, first, last)  c = Concat <axis = 0> (s, x)  g = Gather (c, picks)
           e = Exp (g)  y = Mul (e, row)""",
        picks=[[3, 14], [-1, 0]],
    )
    assert launch_names(session) == [MAP]


def test_a_transposed_or_sliced_operand_reaches_the_library_as_strides():
    session = run("p = MatMul (x, w)  t = Transpose (p)  s = Slice (p, first, last)  y = MatMul (s, t)", atol=1e-4)
    assert launch_names(session) == [MAP, GEMM, GEMM, MAP]  # the maps carry the input in and the output out


def test_a_residual_stream_is_stored_by_the_norm_that_reads_it():
    layer = "s{1} = Add (s{0}, p{0})  n{1} = LayerNormalization (s{1}, row)  p{1} = MatMul (n{1}, w)"
    layers = " ".join(layer.format(number, number + 1) for number in range(4))
    session = run(f"s0 = Neg (x)  p0 = Abs (x)  {layers}  y = Add (s4, p4)", atol=1e-4)
    assert launch_names(session) == [ROW, GEMM] * 4 + [MAP]
    for launch in cuda_part(session)["launches"][4::2]:
        assert sum(region["kind"] == "activation" for region in launch["reads"]) == 2


def test_a_costly_value_is_stored_before_it_is_broadcast_and_a_cheap_one_is_not():
    tail = "y = Add (b, wide)"
    wide = random_array((16, 8, 8))
    assert launch_names(run(f"b = Neg (x)  {tail}", wide=wide)) == [MAP]
    assert launch_names(run(f"a = Sin (x)  b = Erf (a)  {tail}", wide=wide)) == [MAP, MAP]


def test_reductions_over_different_axes_are_separate_kernels():
    session = run("m = ReduceMean (x, last)  c = Sub (x, m)  s = ReduceMax (c, first)  y = Mul (c, s)")
    assert launch_names(session).count(ROW) == 2


@pytest.mark.slow
def test_a_few_long_rows_are_reduced_by_many_blocks():
    (launch,) = cuda_part(run("y = ReduceMean (x, last)", (2, 40_001)))["launches"]
    assert launch["name"] == ROW and launch["blocks"] > 64


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(70_000, 3), (3, 5_001), (5, 2_048), (2, 700, 40)])
@pytest.mark.parametrize("axis", [0, 1])
def test_rows_of_every_length_and_direction(shape, axis):
    run(f"y = Softmax <axis = {axis}> (x)", shape, atol=1e-7)


@pytest.mark.slow
def test_a_long_chain_fuses_piecewise_without_deep_recursion():
    links = " ".join(f"v{number + 1} = {('Tanh', 'Neg')[number % 2]} (v{number})" for number in range(2000))
    session = run(f"v0 = Abs (x)  {links}  y = Abs (v2000)")
    assert len(launch_names(session)) < 60


@pytest.mark.slow
def test_repeated_stencils_do_not_multiply_out():
    pool = "v{1} = AveragePool <kernel_shape = [3], pads = [1, 1]> (v{0})"
    session = run(f"v0 = Abs (x)  {' '.join(pool.format(n, n + 1) for n in range(24))}  y = Neg (v24)", (1, 2, 9))
    assert len(launch_names(session)) <= 24


def test_sixteen_bit_values_round_once_in_a_kernel_but_always_at_a_cast():
    model = parse_model(
        """g (float16[1] x) => (y, z) {
            s = Add (x, large)  y = Sub (s, large)
            wide = Cast <to = 1> (x)  sum = Add (wide, large32)  half = Cast <to = 10> (sum)  z = Sub (half, large)
        }""",
        large=np.float16(2048),
        large32=np.float32(2048),
    )
    assert [each.item() for each in open_session(model, CUDA).run(None, {"x": np.float16([0.5])})] == [0.5, 0]


def test_denormals_are_not_flushed():
    model = parse_model("g (float[1] x) => (y) { y = Add (x, x) }")
    assert open_session(model, CUDA).run(None, {"x": np.float32([1e-42])})[0] == np.float32(1e-42) * 2


def test_a_size_in_float_arithmetic_does_not_pin_the_plan():
    model = parse_model("g (float[n] x) => (y) { s = Shape (x)  f = Cast <to = 1> (s)  r = Sqrt (f)  y = Div (x, r) }")
    session = open_session(model, CUDA)
    for size in 4, 9, 25:
        assert_same(session.run(None, {"x": np.ones(size, np.float32)}), [np.full(size, size**-0.5, np.float32)])
    assert cuda_part(session)["lowerings"] == 1


def test_a_shape_computed_on_the_device_cuts_the_part_and_becomes_a_size():
    model = parse_model(
        """g (int64[n] lengths) => (y) {
            longest = ReduceMax <keepdims = 0> (lengths)  steps = Range (zero, longest, one)
            column = Unsqueeze (lengths, last)  y = Less (steps, column)
        }""",
        zero=0,
        one=1,
        last=[-1],
    )
    session = open_session(model, CUDA)
    for lengths in [2, 3], [5, 1, 2], [1, 7], [9, 4, 4], [6, 6], [0, 0]:
        want = np.arange(max(lengths)) < np.array(lengths)[:, None]
        assert_same(session.run(None, {"lengths": np.array(lengths)}), [want])
    assert cuda_part(session)["segments"] == 2
    assert cuda_part(session)["lowerings"] <= 4


def test_an_input_that_the_host_must_know_is_a_guard():
    model = parse_model("g (float[12] x, int64[2] shape) => (y) { r = Reshape (x, shape)  y = Transpose (r) }")
    session, x = open_session(model, CUDA), random_array((12,))
    for shape in (3, 4), (3, 4), (3, 4), (2, 6), (-1, 1), (4, 3), (3, 4):
        assert_same(session.run(None, {"x": x, "shape": np.array(shape)}), [x.reshape(shape).T])


def test_axes_of_one_name_may_differ_or_broadcast():
    session = open_session(parse_model("g (float[n, n] x, float[n] z) => (y) { y = Add (x, z) }"), CUDA)
    for x_shape, z_shape in ((3, 3), (3,)), ((2, 5), (5,)), ((4, 4), (1,)), ((1, 1), (6,)), ((0, 2), (2,)):
        x, z = random_array(x_shape), random_array(z_shape)
        assert_same(session.run(None, {"x": x, "z": z}), [x + z])


def test_a_result_that_the_host_computed_is_fresh_in_every_run():
    model = parse_model("g (float[2, 3] x) => (s, y) { s = Shape (x)  n = Neg (x)  y = Reshape (n, s) }")
    session, feed = open_session(model, CUDA), {"x": random_array((2, 3))}
    session.run(None, feed)[0][:] = 99
    assert session.run(None, feed)[0].tolist() == [2, 3]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather (x, at)",
        "f = Flatten <axis = 0> (x)  u = Unsqueeze (at, first)  y = GatherElements (f, u)",
        "y = GatherND (x, at)",
        "e = Expand (x, three_rows)  y = Gather (e, at)",
        "c = ConstantOfShape (three_rows)  y = Gather (c, at)",
        "r = Reshape (x, last)  s = Shape (r)  g = Gather (s, at)  y = Reshape (x, g)",
    ],
)
def test_an_index_is_checked_even_where_every_choice_gives_the_same(nodes):
    model = parse_model(f"g (float[1, 4] x, int64[1] at) => (y) {{ {nodes} }}", three_rows=[3, 4], **WEIGHTS)
    session, x = open_session(model, CUDA), random_array((1, 4))
    good = {"x": x, "at": np.int64([-1])}
    assert_same(session.run(None, good), open_session(model, CPU).run(None, good))
    with pytest.raises(InvalidArgument, match="index 7 is out of range"):
        session.run(None, {"x": x, "at": np.int64([7])})


def test_a_tensor_that_is_never_stored_may_have_over_four_billion_elements():
    model = parse_model(
        """g (float[n, 1] a, float[1, n] b, int64[2] at) => (y) {
            s = Add (a, b)  f = Reshape (s, last)  y = Gather (f, at)
        }""",
        last=[-1],
    )
    session = open_session(model, CUDA)
    for size in 5, 70_000:
        counts = np.arange(size, dtype=np.float32)
        feed = {"a": counts[:, None], "b": 2 * counts[None], "at": np.int64([size * (size - 1) + 3, -1])}
        assert session.run(None, feed)[0].tolist() == [size - 1 + 6, 3 * (size - 1)]


def test_a_looped_pool_can_be_read_at_an_index_computed_from_itself():
    pool = "p = MaxPool <kernel_shape = [33]> (x)  i = Cast <to = 7> (p)"
    run(f"{pool}  y = GatherElements <axis = 2> (p, i)", (1, 1, 64))


@pytest.mark.slow
def test_wide_accesses_to_dynamic_sizes_are_used_only_while_their_guard_holds():
    model = parse_model(
        """g (float[rows, columns] x, float[columns] z) => (mapped, normalized, total) {
            mapped = Add (x, z)  normalized = LayerNormalization (x, z)  total = ReduceMax (x)
        }"""
    )
    session, oracle = open_session(model, CUDA), open_session(model, CPU)
    for shape in (36, 2048), (33, 2051), (36, 2051), (3, 24_000), (2, 1028), (1, 70_002), (5, 7), (36, 2052):
        feed = {"x": random_array(shape), "z": random_array(shape[1:])}
        assert_same(session.run(None, feed), oracle.run(None, feed), atol=1e-5)
