"""Small files that ask for more than any machine has. As a script, it tries each with capped memory and time."""

import gc
import json
import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import onnx_gpu
from tests.capped import cap_memory, cap_processor_time, install_gpu_if_needed
from tests.support import parse_model

FEED = {"x": np.float32([1, -2])}
_MAX_SECONDS = 10


def graph(nodes, outputs="y", functions=(), **constants):
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    text = f"g (float[2] x) => ({outputs}) {{ {nodes} }}" + "".join(f"\n{header} {each}" for each in functions)
    model = parse_model(text, **constants)
    model.opset_import.add(domain="local", version=1)
    return model


def steps(template, count):
    return "  ".join(template.format(at=at, next=at + 1) for at in range(count))


def _within_ifs(nodes, depth, result):
    for at in range(depth):
        nodes = (
            f"true{at} = Constant <value = bool {{1}}> ()  r{at} = If (true{at}) "
            f"<then_branch = t () => ({result}) {{ {nodes} }}, else_branch = e () => (o{at}) {{ o{at} = Neg (x) }}>"
        )
        result = f"r{at}"
    return f"{nodes}  y = Identity ({result})"


def nested_ifs(depth):
    return graph(_within_ifs("inner = Relu (x)", depth, "inner"))


def ifs_beyond_protobuf():
    model = graph("y = Relu (x)")
    inner = model.graph
    for _ in range(200):
        inner = inner.node.add(op_type="If").attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        inner.name = "inner"
    return model


def ifs_through_functions():
    """Each is measured at the top level, and then called from within the next."""
    bodies = [f"F{at + 1} (x) => (y) {{ {_within_ifs(f'i = local.F{at} (x)', 10, 'i')} }}" for at in range(40)]
    calls = steps("u{at} = local.F{at} (x)", 41)
    return graph(f"{calls}  y = Relu (u40)", functions=["F0 (x) => (y) { y = Relu (x) }", *bodies])


def calling(depth, calls=1, innermost="b = Relu (a0)"):
    bodies = [
        f"F{level + 1} (a0) => (a{calls}) {{ {steps(f'a{{next}} = local.F{level} (a{{at}})', calls)} }}"
        for level in range(depth - 1)
    ]
    return graph(f"y = local.F{depth - 1} (x)", functions=[f"F0 (a0) => (b) {{ {innermost} }}", *bodies])


def subgraph_passed_twice():
    """Each function hands on a graph that holds its own argument twice."""
    doubled = "d () => (r) { r = If (c) <then_branch: graph = @g, else_branch: graph = @g> }"
    bodies = [f"F{at + 1} <g> (c) => (b) {{ b = local.F{at} <g = {doubled}> (c) }}" for at in range(22)]
    first = "F0 <g> (c) => (b) { b = If (c) <then_branch: graph = @g, else_branch: graph = @g> }"
    return graph("y = local.F22 <g = d () => (r) { r = Neg (x) }> (yes)", functions=[first, *bodies], yes=True)


def large_attribute_in_many_calls():
    model = calling(15, calls=2, innermost="c = Constant <value = float {0}> ()  b = Add (a0, c)")
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.zeros(1 << 20, np.float32)))
    return model


def with_tensor(**fields):
    model = graph("y = Add (x, w)")
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, **fields)
    return model


def sparse(count, size):
    model = graph("y = Relu (x)")
    for at in range(count):
        values, indices = numpy_helper.from_array(np.float32([1]), f"w{at}"), numpy_helper.from_array(np.int64([0]))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    return model


def input_of_rank(rank):
    model = graph("y = Relu (x)")
    model.graph.input[0].type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [1] * rank))
    return model


def long_attribute():
    model = graph("y = Transpose <perm = [0]> (x)")
    model.graph.node[0].attribute[0].ints.extend(range(1, 2_000_000))
    return model


def in_branch_not_taken(nodes, result, **constants):
    """Folding meets these nodes, and no run does."""
    never = f"t () => (a) {{ {nodes}  f = Cast <to = 1> ({result})  m = ReduceMax (f)  a = Add (x, m) }}"
    other = "e () => (b) { b = Relu (x) }"
    decision = "s = ReduceSum <keepdims = 0> (x)  c = Greater (s, zero)"
    return graph(
        f"{decision}  y = If (c) <then_branch = {never}, else_branch = {other}>", zero=np.float32(0), **constants
    )


def many_folded_constants():
    nodes = [
        f"c{at} = ConstantOfShape <value = double[1] {{{at}}}> (n)  s{at + 1} = Add (s{at}, c{at})" for at in range(99)
    ]
    return in_branch_not_taken("s0 = Cast <to = 11> (x)  " + "  ".join(nodes), "s99", n=[1 << 22])


def weights_scaled_many_ways():
    nodes = [f"c{at} = Conv <pads = [{at}, 0]> (x, w)  m{at} = Mul (c{at}, k)" for at in range(200)]
    total = f"all = Sum ({', '.join(f'm{at}' for at in range(200))})"
    return in_branch_not_taken(
        "  ".join([*nodes, total]), "all", w=np.ones((4, 1 << 20, 1), np.float32), k=np.float32(2)
    )


def rank_doubled():
    return graph(f"i0 = Cast <to = 7> (m)  {steps('i{next} = Gather (i{at}, i{at})', 40)}  y = Add (i40, i40)", m=[[0]])


_COLUMN, _ROW = np.ones((20_000, 1), np.float32), np.ones((1, 20_000), np.float32)

# Each has the error that it must end in, and a pattern for its text; or None, if it must run.
CASES = {
    "subgraphs at the limit": (lambda: nested_ifs(24), None),
    "functions at the limit": (lambda: calling(64), None),
    "subgraphs": (lambda: nested_ifs(25), "InvalidGraph: .*subgraphs over 24 deep"),
    "subgraphs beyond protobuf": (ifs_beyond_protobuf, "InvalidProtobuf: .*nests subgraphs"),
    "subgraphs through functions": (ifs_through_functions, "InvalidGraph: .*subgraphs over 24 deep"),
    "functions": (lambda: calling(65), "InvalidGraph: .*functions over 64 deep"),
    "function bomb": (lambda: calling(40, calls=2), "InvalidGraph: .*over 500,000 nodes"),
    "subgraph bomb": (subgraph_passed_twice, "InvalidGraph: .*over 500,000 nodes"),
    "attribute bomb": (large_attribute_in_many_calls, "InvalidGraph: .*functions expand to over"),
    "long attribute": (long_attribute, r"(?s)Fail: .{,2500}$"),
    "inputs of a node": (lambda: graph(f"y = Mean ({'x, ' * 10_000} x)"), "InvalidGraph: .*limit is 10,000"),
    "rank of an input": (lambda: input_of_rank(65), "InvalidGraph: .*rank 65, and the limit is 64"),
    "rank of a tensor": (lambda: with_tensor(dims=[2] * 100_000), "InvalidGraph: .*rank 100,000"),
    "rank of a result": (lambda: graph("y = Reshape (x, s)", s=[2] + [1] * 100_000), "Fail: .*64"),
    "rank that doubles": (rank_doubled, "(Fail|InvalidArgument): .*64"),
    "tensor without data": (lambda: with_tensor(dims=[1 << 20, 1 << 20]), "InvalidGraph: .*no data"),
    "tensor beyond 64 bits": (lambda: with_tensor(dims=[1 << 32] * 2, raw_data=b""), "InvalidGraph: .*no tensor can"),
    "sparse tensor": (lambda: sparse(1, 1 << 40), "InvalidGraph: .*sparse tensors take over"),
    "sparse tensors together": (lambda: sparse(100, 1 << 26), "InvalidGraph: .*sparse tensors take over"),
    "folded broadcast": (lambda: in_branch_not_taken("z = Add (p, q)", "z", p=_COLUMN, q=_ROW), None),
    "folded product": (lambda: in_branch_not_taken("z = MatMul (p, q)", "z", p=_COLUMN, q=_ROW), None),
    "folded pad": (lambda: in_branch_not_taken('z = Pad <mode = "edge"> (p, q)', "z", p=[1], q=[0, 1 << 27]), None),
    "folded doubling": (
        lambda: in_branch_not_taken(steps("d{next} = Concat <axis = 0> (d{at}, d{at})", 40), "d40", d0=[1]),
        None,
    ),
    "folded constants together": (many_folded_constants, None),
    "folded weights together": (weights_scaled_many_ways, None),
    "huge result": (lambda: graph("y = Expand (x, s)", s=[1 << 40, 2]), "OutOfMemory: "),
    "huge fill": (lambda: graph("y = ConstantOfShape (s)", s=[1 << 40]), "OutOfMemory: "),
    "result beyond 64 bits": (lambda: graph("y = Expand (x, s)", s=[1 << 32, 1 << 32, 2]), "OutOfMemory: "),
    "repeats beyond 64 bits": (
        lambda: graph("y = Tile (t, n)", t=np.ones((2, 2, 2)), n=[4, 7, 1 << 62]),
        "OutOfMemory: ",
    ),
    "huge transform": (lambda: graph("c = Reshape (x, s)  y = DFT (c, n)", s=[1, 2, 1], n=1 << 40), "OutOfMemory: "),
    "huge shape arithmetic": (
        lambda: graph(
            "s = Shape (x)  e = Expand (s, n)  r = Range (zero, most, one)  t = Add (e, r)  m = ReduceMin (t) "
            "y = Reshape (x, m)",
            n=[1 << 36],
            zero=0,
            one=1,
            most=1 << 36,
        ),
        "OutOfMemory: |Fail: .*shape arithmetic",
    ),
}


def _outcome(content, provider):
    try:
        with onnx_gpu.InferenceSession(content, providers=[provider]) as session:
            return session.run(None, FEED)[0].tolist()
    except onnx_gpu.OnnxGpuError as error:
        return f"{type(error).__name__}: {error.reason}"
    except Exception as error:
        return f"not one of our errors: {error!r}"


def _peak_megabytes():
    """Since the last call."""
    gc.collect()
    with open("/proc/self/status") as status, open("/proc/self/clear_refs", "w") as references:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
        references.write("5")
    return peak >> 10


def main(provider, *names):
    install_gpu_if_needed(provider)
    _outcome(graph("y = Relu (x)").SerializeToString(), provider)
    cap_memory()
    for name in names or CASES:
        cap_processor_time(0)
        content = CASES[name][0]().SerializeToString()
        cap_processor_time(_MAX_SECONDS)
        print(json.dumps([name, _outcome(content, provider), _peak_megabytes()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
