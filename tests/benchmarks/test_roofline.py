import onnx
import pytest

from benchmarks.gpu import device_timing
from benchmarks.gpu.launch_profile import describe_launches
from benchmarks.gpu.measurement import REHEARSAL
from benchmarks.gpu.node_costs import NodeCost, read_node_costs
from benchmarks.gpu.report import Report
from benchmarks.gpu.roofline import Roofline, place_on_roofline
from benchmarks.gpu.rows import ROWS
from benchmarks.gpu.table import format_report
from onnx_gpu import Event, Stream
from onnx_gpu.providers.cuda import launch
from tests.support import parse_model, random_array


def timed(name, nbytes, flops, device_ms):
    return {"name": name, "op_types": ["Op"], "bytes": nbytes, "flops": flops, "device_ms": device_ms}


def explained(nodes, reads, writes):
    regions = [{"kind": kind, "bytes": nbytes} for kind, nbytes in reads.items()]
    return {"name": "kernel", "nodes": nodes, "reads": regions, "writes": [{"kind": "activation", "bytes": writes}]}


LAUNCHES = [timed("map", 1e6, 0, 2.0), timed("gemm", 1e6, 6e9, 8.0), timed("gemm", 2e6, 1e9, 2.0)]


def test_each_launch_is_bound_by_the_slower_of_memory_and_arithmetic():
    placed = place_on_roofline(LAUNCHES, Roofline(bytes_per_s=1e9, flops_per_s=1e12))
    shares = [(each["share"], each["limited_by"]) for each in placed["launches"]]
    assert shares == [(0.5, "memory"), (0.75, "arithmetic"), (1.0, "memory")]
    assert [(each["name"], each["count"], each["share"]) for each in placed["kernels"]] == [
        ("gemm", 2, 0.8),
        ("map", 1, 0.5),
    ]
    assert placed["total"]["share"] == 0.75


def test_there_is_no_share_without_the_ceiling_that_it_needs():
    placed = place_on_roofline(LAUNCHES, Roofline(bytes_per_s=1e9, flops_per_s=None))
    assert [each.get("share") for each in (*placed["launches"], placed["total"])] == [0.5, None, None, None]


@pytest.mark.parametrize(("row", "share"), [("bert-fp16-b1", "25%"), ("bert-tf32-b1", "50%")])
def test_the_table_uses_the_ceiling_of_the_rows_precision(row, share):
    ceilings = {
        "copy": {"status": "ran", "bytes_per_s": 1e12},
        "gemm": {"status": "ran", "fp16_flops_per_s": 2e12, "tf32_flops_per_s": 1e12},
    }
    report = Report({"gpu": "a GPU"}, [ROWS[row]], emulated=False, small=False, ceilings=ceilings)
    report.add(ROWS[row], "roofline", {"status": "agrees", "launches": [timed("gemm", 1e6, 4e9, 8.0)]})
    line = format_report(report).splitlines()[1]
    assert line.split() == [row, "gemm", "Op", "1", "8.000", "1.000", "4000.00", share, "arithmetic"]


def test_operations_follow_from_shapes_that_the_model_computes(tmp_path):
    text = """g (float[n, 6, 5, 5] x, int64[n] ids) => (float[a, b] y, float[c, d] z) {
        [conv] c = Conv <group = 2> (x, filters)
        n = Shape <end = 1> (c)
        shape = Concat <axis = 0> (n, rest)
        rows = Reshape(c, shape)
        [matmul] y = MatMul(rows, matrix)
        [gather] found = Gather(table, ids)
        [gemm] z = Gemm <transA = 1> (y, found)
    }"""
    shapes = {"filters": (4, 3, 3, 3), "matrix": (36, 7), "table": (100, 8)}
    constants = {name: random_array(shape) for name, shape in shapes.items()}
    onnx.save(parse_model(text, rest=[-1], **constants), tmp_path / "model.onnx")
    costs = read_node_costs(tmp_path / "model.onnx", {"x": (2, 6, 5, 5), "ids": (2,)})
    assert [costs[name].flops for name in ("conv", "matmul", "gemm")] == [2 * 72 * 27, 2 * 14 * 36, 2 * 56 * 2]
    assert costs["gather"] == NodeCost("Gather", 0)


def test_a_product_counts_once_and_one_that_no_launch_names_is_reported():
    costs = {"product": NodeCost("MatMul", 1000), "lost": NodeCost("MatMul", 7)}
    copy, product = explained(["product"], {"external": 500}, 500), explained(["product"], {"weight": 9}, 1)
    profile = describe_launches([copy, product], [1.0, 2.0], costs)
    assert [(each["bytes"], each["flops"]) for each in profile["launches"]] == [(1000, 0), (10, 1000)]
    assert profile["uncounted_products"] == {"lost": 7} and profile["device_ms"] == 3.0


@pytest.mark.cuda
def test_like_launches_take_turns_and_share_their_mean(monkeypatch):
    issued = []
    monkeypatch.setattr(Event, "elapsed_ms", lambda start, end: 12.0)  # for each graph of repeats

    def record(name):
        return launch.Launch(name, (), lambda stream: issued.append(name))

    timer = device_timing.LaunchTimer(["like", "other", "like"], REHEARSAL._replace(fewest_calls=4))
    with device_timing.observed_by(timer):
        launch.issue_all(list(map(record, "abc")), Stream())
    assert timer.timed == [("a", 3.0), ("b", 3.0), ("c", 3.0)]
    assert "".join(issued) == "abc" + "acac" + "a" + "bbbb" + "abc"
    assert timer not in launch.observers
