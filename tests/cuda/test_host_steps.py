"""What control flow, sequences and data-dependent sizes cost: waits for the device, lowerings and captures."""

import numpy as np
import pytest

import onnx_gpu
from onnx_gpu.device import driver
from onnx_gpu.errors import Fail, InvalidArgument
from tests.operators.node_cases import floats, ints
from tests.support import CPU, CUDA, assert_same, open_session, parse_model
from tests.support import random_array as rand

pytestmark = pytest.mark.cuda

X = rand((40, 12))
ZEROS = np.zeros(12, np.float32)

SUM_OF_ROWS = """g (int64 trips, float[N, 12] x) => (float[12] total, float[?, 12] totals) {
    total, totals = Loop(trips, yes, zeros) <body = step (i, going, before) => (more, after, float[12] seen) {
        %s
        after = Add(before, row)
        seen = Neg(after)
    }>
}"""
BODIES = {
    "passed through": "more = Identity(going)  row = Gather(x, i)",
    "from the counter": "next = Add(i, one)  more = Less(next, thirty)  row = Gather(x, i)",
    "from a shape": "n = Size(x)  more = Less(i, n)  row = Gather(x, i)",
    "sliced by the counter": """more = Identity(going)  start = Unsqueeze(i, first)  end = Add(start, one)
        rows = Slice(x, start, end, first)  row = Squeeze(rows, first)""",
    "branching on the counter": """more = Identity(going)  late = Less(thirty, i)
        row = If(late) <then_branch = t () => (a) { a = Gather(x, i) },
                        else_branch = e () => (b) { b = Cos(before) }>""",
}
CONSTANTS = {"yes": np.True_, "zeros": ZEROS, "one": np.int64(1), "thirty": np.int64(30)}

SCAN = """g (float[3] start, float[3, T] x) => (float[3] last, float[3, T] all) {
    last, all = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        scan_input_directions = [1],
        body = step (before, a) => (after, seen) { after = Add(before, a)  seen = Neg(after) }>
}"""


def sum_of_rows(body):
    return parse_model(SUM_OF_ROWS % body, first=ints(0), limit=np.float32(3.5), **CONSTANTS)


def counts(session):
    (part,) = session.explain()["parts"]
    return {name: part[name] for name in ("lowerings", "kernels", "captures")}


def assert_agrees(session, model, feed):
    assert_same(session.run(None, feed), open_session(model, CPU).run(None, feed), atol=1e-5)


@pytest.fixture
def queue_run(monkeypatch):
    """Queues a run on a stream. Returns how often the host waited for the device meanwhile, and the results."""

    def queue(session, feed):
        session.run(None, feed)  # loading weights waits
        waits, stream = [], onnx_gpu.Stream()
        with monkeypatch.context() as patch:
            for name in ("wait_for_event", "wait_for_stream"):
                real = getattr(driver, name)
                patch.setattr(driver, name, lambda handle, real=real: (waits.append(handle), real(handle)))
            results = session.run(None, feed, device_outputs=True, stream=stream)
        return len(waits), [result.numpy() for result in results]

    return queue


@pytest.mark.parametrize("body", BODIES)
def test_a_loop_that_the_host_can_steer_never_waits(body, queue_run):
    model, feed = sum_of_rows(BODIES[body]), {"trips": np.int64(35), "x": X}
    waits, results = queue_run(open_session(model, CUDA), feed)
    assert waits == 0
    assert_same(results, open_session(model, CPU).run(None, feed), atol=1e-5)


def test_a_condition_from_the_data_costs_one_wait_in_each_iteration(queue_run):
    model = sum_of_rows("row = Gather(x, i)  top = ReduceMax <keepdims = 0> (before)  more = Less(top, limit)")
    waits, (_, totals) = queue_run(open_session(model, CUDA), {"trips": np.int64(35), "x": np.ones_like(X)})
    assert waits == len(totals) == 5


def test_a_carried_counter_stays_on_the_host(queue_run):
    model = parse_model(
        """g (int64 limit, float[N] x) => (int64 count, float[N] y) {
            count, y = Loop("", yes, one, x) <body = step (i, going, j, before) => (more, next, after) {
                next = Add(j, j)  more = Less(next, limit)  scale = Cast <to = 1> (next)  after = Mul(before, scale)
            }>
        }""",
        **CONSTANTS,
    )
    waits, results = queue_run(open_session(model, CUDA), {"limit": np.int64(9), "x": X[0]})
    assert waits == 0
    assert_same(results, [np.int64(16), X[0] * 2 * 4 * 8 * 16])


@pytest.mark.parametrize("body", ["passed through", "from the counter", "sliced by the counter"])
def test_a_body_is_lowered_and_captured_once_whatever_the_trip_count(body):
    model = sum_of_rows(BODIES[body])
    session = open_session(model, CUDA)
    for _ in range(2):
        assert_agrees(session, model, {"trips": np.int64(6), "x": X})
    first = counts(session)
    plans = 2 if body == "sliced by the counter" else 1  # a size of 0 is always a literal
    assert (first["lowerings"], first["captures"]) == (plans, plans)
    assert_agrees(session, model, {"trips": np.int64(25), "x": X})
    assert counts(session) == first


def test_a_scan_over_unaligned_slices_serves_every_length_with_one_graph(queue_run):
    model = parse_model(SCAN)
    session = open_session(model, CUDA)
    for length in (5, 2, 17, 1):
        assert_agrees(session, model, {"start": floats(1, 2, 3), "x": rand((3, length))})
    assert counts(session) == {"lowerings": 1, "kernels": 4, "captures": 1}
    assert queue_run(session, {"start": floats(1, 2, 3), "x": rand((3, 9))})[0] == 0
    names = [launch["name"] for launch in session.explain()["parts"][0]["launches"]]
    assert (names[0], names[-1], len(names)) == ("cut_pieces", "join_pieces", 4)


def test_a_large_captured_feed_is_uploaded_once(monkeypatch):
    session, feed = open_session(sum_of_rows(BODIES["passed through"]), CUDA), {"trips": np.int64(20), "x": X}
    sizes, real = [], driver.copy_to_device
    monkeypatch.setattr(driver, "copy_to_device", lambda *copy: (sizes.append(copy[2]), real(*copy)))
    session.run(None, feed)
    assert sum(size >= X.nbytes for size in sizes) == 1


@pytest.mark.parametrize("reduction", ["ReduceProd", "ReduceMax"])
def test_a_reduction_of_sizes_stays_on_the_host(reduction):
    nodes = f"sizes = Shape(x)  count = {reduction}(sizes)  y = ConstantOfShape(count)"
    model = parse_model(f"g (float[N, M] x) => (y) {{ {nodes} }}")
    session = open_session(model, CUDA)
    assert_agrees(session, model, {"x": X})
    assert session.explain()["parts"][0]["segments"] == 1


def test_an_if_on_a_shape_fuses_with_its_neighbours(queue_run):
    model = parse_model(
        """g (float[N, 12] x) => (y) {
            e = Exp(x)  shape = Shape <end = 1> (e)  single = Equal(shape, one)
            picked = If(single) <then_branch = t () => (a) { a = Squeeze(e, first) },
                                 else_branch = f () => (b) { b = Abs(e) }>
            y = Neg(picked)
        }""",
        first=ints(0),
        **CONSTANTS,
    )
    session = open_session(model, CUDA)
    for x, want in ((X, -np.exp(X)), (X[:1], -np.exp(X[0])), (X[:7], -np.exp(X[:7]))):
        assert queue_run(session, {"x": x})[0] == 0
        assert_same(session.run(None, {"x": x}), [want])
        assert len(session.explain()["parts"][0]["launches"]) == 1
    assert counts(session)["lowerings"] == 2


def test_an_if_on_the_data_lowers_only_the_branch_taken(queue_run):
    model = parse_model("""g (float[N] x) => (y) {
        top = ReduceMax <keepdims = 0> (x)  any = Cast <to = 9> (top)
        y = If(any) <then_branch = t () => (a) { a = Div(x, top) }, else_branch = f () => (b) { b = Exp(x) }>
    }""")
    session = open_session(model, CUDA)
    waits, results = queue_run(session, {"x": floats(1, 4)})
    assert (waits, counts(session)["lowerings"]) == (1, 2)
    assert_same(results, [floats(0.25, 1)])
    assert_same(session.run(None, {"x": floats(0, 0)}), [floats(1, 1)])
    assert counts(session)["lowerings"] == 3


def test_a_branch_that_needs_a_read_back_still_works_under_a_known_condition():
    model = parse_model("""g (bool c, float[N] x, int64[M] s) => (y) {
        y = If(c) <then_branch = t () => (a) { sizes = Abs(s)  a = Reshape(x, sizes) },
                   else_branch = f () => (b) { b = Neg(x) }>
    }""")
    session = open_session(model, CUDA)
    for condition in (True, False):
        assert_agrees(session, model, {"c": np.array(condition), "x": X[0], "s": ints(-3, 4)})


def test_a_condition_over_many_elements_is_left_to_the_device():
    model = parse_model(
        """g (int64 n, float[N] x) => (y) {
            y = Loop(n, yes, x) <body = step (i, going, before) => (more, after) {
                left = Sub(table, i)  least = ReduceMin <keepdims = 0> (left)  more = Greater(least, one)
                after = Add(before, x)
            }>
        }""",
        table=np.arange(500) + 4,
        **CONSTANTS,
    )
    session = open_session(model, CUDA)
    assert_agrees(session, model, {"n": np.int64(9), "x": X[0]})
    assert len(session.explain()["parts"][0]["launches"]) == 3


def test_an_if_whose_condition_reduces_a_long_range_is_not_lowered_for_each_length():
    model = parse_model(
        """g (float[N] x) => (y) {
            n = Size(x)  positions = Range(one, n, one)  last = ReduceMax <keepdims = 0> (positions)
            long = Greater(last, thirty)
            y = If(long) <then_branch = t () => (a) { a = Neg(x) }, else_branch = f () => (b) { b = Abs(x) }>
        }""",
        **CONSTANTS,
    )
    session, lowerings = open_session(model, CUDA), []
    for length in (9, 3001, 3003, 3005):
        assert_agrees(session, model, {"x": rand((length,))})
        lowerings.append(counts(session)["lowerings"])
    assert lowerings[-1] == lowerings[-2]


def test_sequence_operators_never_wait_and_compile_nothing_for_a_new_length(queue_run):
    model = parse_model(
        """g (float[3, N] x) => (y) {
            columns = SplitToSequence <axis = 1> (x)
            n = SequenceLength(columns)  middle = Div(n, two)
            column = SequenceAt(columns, middle)  negated = Neg(column)
            longer = SequenceInsert(columns, negated, middle)
            y = ConcatFromSequence <axis = 1> (longer)
        }""",
        two=np.int64(2),
    )
    session = open_session(model, CUDA)
    for length in (2, 9, 300):
        x = rand((3, length))
        waits, results = queue_run(session, {"x": x})
        assert_same(results, [np.insert(x, length // 2, -x[:, length // 2], 1)])
        assert (waits, counts(session)) == (0, {"lowerings": 1, "kernels": 3, "captures": 1})


def test_results_that_pass_through_share_no_memory_with_feeds_or_constants():
    model = parse_model(
        """g (int64 trips, float[40, 12] x) => (a, b, c) {
            a, b, c = Loop(trips, yes, x, table, table) <body = step (i, going, p, q, r) => (going, p, q, r) {}>
        }""",
        table=-X,
        yes=np.True_,
    )
    session, x = open_session(model, CUDA), onnx_gpu.DeviceTensor.from_numpy(X)
    runs = [session.run(None, {"trips": np.int64(trips), "x": x}, device_outputs=True) for trips in (0, 2)]
    assert len({x.ptr, *(result.ptr for results in runs for result in results)}) == 7
    for results in runs:
        assert_same([result.numpy() for result in results], [X, -X, -X])


def test_bad_indices_in_many_iterations_of_a_queued_run_are_reported_once():
    model = parse_model(
        """g (int64 trips, float[N, 12] x) => (rows) {
            rows = Loop(trips, yes) <body = step (i, going) => (going, row) { row = Gather(x, i) }>
        }""",
        yes=np.True_,
    )
    session, stream = open_session(model, CUDA), onnx_gpu.Stream()
    with pytest.raises(InvalidArgument, match=r"\(Gather\).*index 40 "):
        session.run(None, {"trips": np.int64(600), "x": X}, device_outputs=True, stream=stream)
        stream.synchronize()
    stream.synchronize()
    assert_same(session.run(None, {"trips": np.int64(40), "x": X}), [X])


def test_the_reason_for_a_refusal_names_the_inner_node():
    model = parse_model("""g (bool c, float[2] x) => (y) {
        y = If(c) <then_branch = t () => (a) { [spell] text = Cast <to = 8> (x)  a = Cast <to = 1> (text) },
                   else_branch = f () => (b) { b = Neg(x) }>
    }""")
    with pytest.raises(Fail, match=r"tensor\(string\).*'spell' \(Cast\) in its subgraph"):
        open_session(model, CUDA)


def test_a_count_is_a_symbol_from_the_first_run(queue_run):
    model = parse_model("""g (float[64] x, float[64] y) => (a, b) {
        p = NonZero(x)  q = NonZero(y)  a = Neg(p)  b = Neg(q)
    }""")
    session = open_session(model, CUDA)
    for count in (5, 9, 33, 2):
        feed = {"x": np.float32(np.arange(64) < count), "y": np.float32(np.arange(64) > count)}
        waits, results = queue_run(session, feed)
        assert_same(results, [-np.array(np.nonzero(each)) for each in feed.values()])
        assert (waits, counts(session)["lowerings"]) == (1, 2)


def test_sizes_stay_symbolic_from_one_segment_to_the_next():
    model = parse_model("""g (float[N] x) => (y) {
        e = Abs(x)  p = NonZero(e)  q = Neg(p)  r = NonZero(q)  n = Shape(e)  wide = Expand(e, n)
        f = Cast <to = 1> (r)  total = ReduceMax(f)  y = Add(wide, total)
    }""")
    session = open_session(model, CUDA)
    for length in (35, 39, 43):
        assert_agrees(session, model, {"x": rand((length,))})
        assert counts(session)["lowerings"] == 3


SIZES_THROUGH_FLOATS = {
    "rounded up": "q = Div(f, three)  c = Ceil(q)  g = Mul(c, three)",
    "scaled, as float32 rounds it": "q = Mul(f, ratio)  g = Floor(q)",
    "negative": "q = Mul(f, ratio)  g = Neg(q)",
    "compared": "q = Sqrt(f)  long = Greater(q, three)  g = Where(long, q, f)",
    "in float16": "h = Cast <to = 10> (f)  q = Mul(h, h)  r = Cast <to = 1> (q)  g = Mod <fmod = 1> (r, odd)",
}


@pytest.mark.parametrize("steps", SIZES_THROUGH_FLOATS.values(), ids=SIZES_THROUGH_FLOATS)
def test_a_size_worked_out_in_floats_needs_no_new_plan(steps):
    text = """g (float[N] x) => (float[?] y) {
        n = Shape(x)  f = Cast <to = 1> (n)  %s  end = Cast <to = 7> (g)
        twice = Concat <axis = 0> (x, x)  part = Slice(twice, zero, end)  y = Mul(part, g)
    }"""
    model = parse_model(text % steps, zero=ints(0), three=floats(3), ratio=floats(0.7), odd=floats(13))
    session = open_session(model, CUDA)
    for length in (10, 11, 20, 31, 47, 90):
        assert_agrees(session, model, {"x": rand((length,))})
    assert counts(session)["lowerings"] == 1


@pytest.mark.parametrize("bounds", ["zero, f, two", "f, zero, minus_one", "half, f, two", "zero, f, half"])
def test_a_range_of_floats_needs_no_new_plan(bounds):
    text = "g (float[N] x) => (float[?] y) { n = Size(x)  f = Cast <to = 1> (n)  y = Range(%s) }"
    numbers = {"zero": 0, "two": 2, "minus_one": -1, "half": 0.5}
    model = parse_model(text % bounds, **{name: np.float32(number) for name, number in numbers.items()})
    session = open_session(model, CUDA)
    for length in (10, 13, 31):
        assert_agrees(session, model, {"x": rand((length,))})
    assert counts(session)["lowerings"] == 1


def test_padding_to_a_multiple_has_one_plan_whether_or_not_it_adds_anything():
    text = """g (float[N] x) => (float[?] y) {
        n = Shape(x)  over = Mod(n, four)  short = Sub(four, over)  extra = Mod(short, four)
        pads = Concat <axis = 0> (extra, extra)  y = Pad(x, pads)
    }"""
    model = parse_model(text, four=ints(4))
    session = open_session(model, CUDA)
    for length in (8, 9, 11, 12):
        assert_agrees(session, model, {"x": rand((length,))})
    assert counts(session)["lowerings"] == 1
