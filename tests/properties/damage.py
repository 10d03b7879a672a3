"""Seeded damage to a model and its feed: to the file's bytes, to the proto's structure, and to the values fed."""

from dataclasses import dataclass
from random import Random

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

# Sizes are small, or beyond any memory. Those between would only make a valid model that takes long.
_SMALL = (-3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 64)
_HUGE = (2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**31), -(2**32), -(2**62), -(2**63))
_FLOATS = (0.0, -1.0, 0.5, 3.0, 1e-38, 1e12, -1e12, 3e38, -3e38, float("inf"), float("-inf"), float("nan"))
_TEXTS = (b"", b"\xff\xfe", b"none", b"*/ } #error\n", b"a,b->c...", b"SAME_UPPER", b"reflect", b"linear", b"max")
_TYPES = (0, 1, 2, 3, 6, 7, 8, 9, 10, 11, 13, 14, 16, 17, 21, 22, 23, 99)

_NOT_APPLICABLE = (LookupError, ValueError, TypeError, StopIteration, OverflowError, MemoryError, NotImplementedError)


@dataclass
class Victim:
    model: onnx.ModelProto
    feed: dict
    random: Random

    def integer(self):
        return self.random.choice(_SMALL if self.random.random() < 0.55 else _HUGE)

    def graphs(self):
        found = [self.model.graph]
        for graph in found:
            found += [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
        return found

    def node(self):
        return self.random.choice([node for body in (*self.graphs(), *self.model.functions) for node in body.node])

    def tensor(self):
        stored = [tensor for graph in self.graphs() for tensor in graph.initializer]
        nodes = (node for graph in self.graphs() for node in graph.node)
        return self.random.choice(stored + [each.t for node in nodes for each in node.attribute if each.HasField("t")])

    def fed_name(self, kinds=None):
        arrays = {name: value for name, value in self.feed.items() if isinstance(value, np.ndarray)}
        return self.random.choice([name for name, each in arrays.items() if kinds is None or each.dtype.kind in kinds])

    def declaration(self, name):
        return next(value for value in self.model.graph.input if value.name == name)


def wild_attribute(victim):
    """One that the node has, or one that its schema allows."""
    node, random = victim.node(), victim.random
    kinds = {each.name: each.type for each in node.attribute}
    if onnx.defs.has(node.op_type, node.domain) and random.random() < 0.5:
        allowed = onnx.defs.get_schema(node.op_type, node.domain).attributes
        kinds |= {name: int(each.type) for name, each in allowed.items()}
    name = random.choice(sorted(kinds))
    attribute = next((each for each in node.attribute if each.name == name), None)
    attribute = attribute or node.attribute.add(name=name, type=kinds[name])
    match attribute.type:
        case AttributeProto.INT:
            attribute.i = victim.integer()
        case AttributeProto.FLOAT:
            attribute.f = random.choice(_FLOATS)
        case AttributeProto.STRING:
            attribute.s = random.choice(_TEXTS)
        case AttributeProto.INTS:
            _edit_list(attribute.ints, victim.integer, random)
        case AttributeProto.FLOATS:
            _edit_list(attribute.floats, lambda: random.choice(_FLOATS), random)
        case AttributeProto.STRINGS:
            _edit_list(attribute.strings, lambda: random.choice(_TEXTS), random)
        case _:
            attribute.CopyFrom(AttributeProto(name=name, type=attribute.type))


def _edit_list(items, draw, random):
    match random.randrange(6) if items else 0:
        case 0:
            items.extend(draw() for _ in range(random.choice((1, 1, 2, 4))))
        case 1:
            del items[random.randrange(len(items)) :]
        case 2:
            items[:] = [draw()] * len(items)
        case _:
            items[random.randrange(len(items))] = draw()


def malformed_attribute(victim):
    node = victim.node()
    position = victim.random.randrange(len(node.attribute))
    if victim.random.random() < 0.5:
        del node.attribute[position]
    else:
        node.attribute[position].type = victim.random.randrange(15)


def rewired_node(victim):
    node, other = victim.node(), victim.node()
    names = ["", *other.input, *other.output, *victim.feed]
    _edit_list(
        victim.random.choice((node.input, node.input, node.output)), lambda: victim.random.choice(names), victim.random
    )


def other_operator(victim):
    node = victim.node()
    node.op_type = victim.random.choice(sorted({each.name for each in onnx.defs.get_all_schemas()}))
    del node.attribute[:]


def other_opset(victim):
    victim.random.choice(victim.model.opset_import).version = victim.random.randrange(26)


def rewired_graph(victim):
    graph, random = victim.random.choice(victim.graphs()), victim.random
    items = random.choice((graph.input, graph.output, graph.node, graph.initializer))
    position = random.randrange(len(items))
    if random.random() < 0.5:
        del items[position]
    else:
        items.add().CopyFrom(items[position])


def wrong_declaration(victim):
    graph = victim.random.choice(victim.graphs())
    declared = victim.random.choice([*graph.input, *graph.output]).type.tensor_type
    if victim.random.random() < 0.4:
        declared.elem_type = victim.random.choice(_TYPES)
    else:
        victim.random.choice([*declared.shape.dim, declared.shape.dim.add()]).dim_value = victim.integer()


def malformed_tensor(victim):
    tensor = victim.tensor()
    if victim.random.random() < 0.4:
        tensor.data_type = victim.random.choice(_TYPES)
    else:
        _edit_list(tensor.dims, victim.integer, victim.random)


def wild_constant(victim):
    tensor = victim.tensor()
    change = victim.random.choice((_with_wild_values, _with_wild_values, _with_other_shape))
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor), victim), tensor.name))


def wild_integers(victim):
    """Indices, lengths, pads, counts, zero points and positions."""
    name = victim.fed_name("iu")
    victim.feed[name] = _with_wild_values(victim.feed[name], victim)


def wild_floats(victim):
    """Scales, boxes and sampling grids."""
    name = victim.fed_name("f")
    victim.feed[name] = _with_wild_values(victim.feed[name], victim)


def other_shape(victim):
    name = victim.fed_name()
    array = victim.feed[name] = _with_other_shape(victim.feed[name], victim)
    shape = array.shape if victim.random.random() < 0.5 else [None] * array.ndim
    declared = victim.declaration(name).type
    declared.CopyFrom(helper.make_tensor_type_proto(declared.tensor_type.elem_type, shape))


def other_type(victim):
    """For all the inputs of one type, or the node would only be refused."""
    old = victim.feed[victim.fed_name("fiub")].dtype
    new = np.dtype(victim.random.choice(("f2", "f4", "f8", "i1", "u1", "i4", "i8", "u8", "?")))
    for name, value in victim.feed.items():
        if isinstance(value, np.ndarray) and value.dtype == old:
            victim.feed[name] = value.astype(new)
            victim.declaration(name).type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(new)
    for output in victim.model.graph.output:
        output.ClearField("type")


def input_made_constant(victim):
    """No damage in itself, but constants take other paths: they are folded, repacked and given to shape inference."""
    name = victim.fed_name()
    victim.model.graph.initializer.append(numpy_helper.from_array(victim.feed.pop(name), name))
    victim.model.graph.input.remove(victim.declaration(name))


def outputs_undeclared(victim):
    """Which makes the loader infer their shapes."""
    for output in victim.model.graph.output:
        output.ClearField("type")


def _with_wild_values(array, victim):
    random, changed = victim.random, np.array(array)
    for _ in range(random.choice((1, 1, 2, 4))):
        value = np.array(victim.integer() if array.dtype.kind in "iub" else random.choice(_FLOATS)).astype(array.dtype)
        changed.flat[slice(None) if random.random() < 0.15 else random.randrange(array.size)] = value
    return changed


def _with_other_shape(array, victim):
    shape = list(array.shape)
    _edit_list(shape, lambda: victim.random.choice((0, 1, 1, 2, 3, 5)), victim.random)
    return np.resize(array, shape) if array.size else np.zeros(shape, array.dtype)


def flipped_bytes(content, random):
    damaged = bytearray(content)
    for _ in range(random.choice((1, 1, 2, 8))):
        # The nodes come first in a file, and most of the rest is weights.
        position = random.randrange(min(len(damaged), random.choice((300, 2**31))))
        damaged[position] ^= 1 << random.randrange(8)
    return bytes(damaged)


def truncated(content, random):
    return content[: random.randrange(len(content))]


_TO_VALUES = [wild_integers] * 4 + [wild_floats, wild_constant, other_shape, other_shape] + [wild_attribute] * 3
_TO_STRUCTURE = [
    *(malformed_attribute, rewired_node, rewired_node, other_operator, other_opset, rewired_graph),
    *(wrong_declaration, malformed_tensor, other_type, wild_attribute),
]
_DETOURS = [input_made_constant, input_made_constant, outputs_undeclared]
_TO_BYTES = [flipped_bytes] * 4 + [truncated]

# Damage to values leaves a model that loads, so it is what reaches the kernels.
KINDS = {"values": _TO_VALUES, "structure": _TO_STRUCTURE, "bytes": _TO_BYTES}


def damaged(content, feed, kind, random):
    """The damaged file and feed, and the names of what was done to them."""
    if kind == "bytes":
        edit = random.choice(KINDS[kind])
        return edit(content, random), feed, [edit.__name__]
    victim = Victim(onnx.ModelProto.FromString(content), dict(feed), random)
    done = _apply(KINDS[kind], random.choice((1, 1, 2, 3)), victim) + _apply(_DETOURS, random.randrange(3), victim)
    return victim.model.SerializeToString(), victim.feed, done


def _apply(edits, count, victim):
    done = []
    for edit in victim.random.choices(edits, k=10 * count):
        if len(done) < count:
            try:
                with np.errstate(all="ignore"):
                    edit(victim)
            except _NOT_APPLICABLE:
                continue  # the model has nothing of the sort, or an earlier edit has spoilt it
            done.append(edit.__name__)
    return done
