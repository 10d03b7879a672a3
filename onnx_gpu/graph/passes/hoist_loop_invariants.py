"""Takes out of a Loop the carried values that never change, as TensorFlow's exports carry their weights.

The body then reads them from the graph around it, so a constant is one there too.
"""

import onnx_ir as ir

from onnx_gpu.ir.editing import GraphEdit
from onnx_gpu.ir.structure import is_operator, reader_count
from onnx_gpu.ir.types import type_of

_CONTROLS = 2  # the inputs before the carried values, of the node and of its body


def hoist_loop_invariants(graph: ir.Graph) -> bool:
    with GraphEdit(graph) as edit:
        for node in [each for each in graph if is_operator(each, "Loop")]:
            body = node.attributes["body"].as_graph()
            unchanging = [slot for slot in range(len(node.inputs) - _CONTROLS) if _is_handed_on(slot, body)]
            if all(slot in unchanging or not reader_count(each) for slot, each in enumerate(node.outputs)):
                continue  # or the Loop would go too, though it may never end
            if hoisted := [slot for slot in unchanging if _hoist(slot, node, body, edit)]:
                _drop_slots(hoisted, node, body, graph, edit)
    return edit.has_removed


def _is_handed_on(slot: int, body: ir.Graph) -> bool:
    """To the same slot of the next iteration, and to no other output."""
    return [at for at, each in enumerate(body.outputs) if each is body.inputs[_CONTROLS + slot]] == [1 + slot]


def _hoist(slot: int, node: ir.Node, body: ir.Graph, edit: GraphEdit) -> bool:
    """Have everything read the initial value, where that can be."""
    initial, carried = node.inputs[_CONTROLS + slot], body.inputs[_CONTROLS + slot]
    if initial is None:
        return False
    finals = [each for each in node.outputs[slot : slot + 1] if each.name]
    if any(type_of(each) != type_of(initial) for each in (carried, *finals)):
        return False
    if not all(edit.replace(final, initial) for final in finals):
        return False
    for reader, position in tuple(carried.uses()):
        reader.replace_input_with(position, initial)
    return True


def _drop_slots(slots: list[int], node: ir.Node, body: ir.Graph, graph: ir.Graph, edit: GraphEdit) -> None:
    for slot in reversed(slots):
        body.outputs.pop(1 + slot)
        body.inputs.pop(_CONTROLS + slot)
    kept = [each for slot, each in enumerate(node.outputs) if slot not in slots]
    inputs = [each for at, each in enumerate(node.inputs) if at - _CONTROLS not in slots]
    attributes = [node.attributes.pop("body")]
    shorter = ir.Node("", "Loop", inputs, attributes, num_outputs=len(kept), version=node.version, name=node.name)
    shorter.meta.update(node.meta)
    graph.insert_before(node, shorter)
    for old, new in zip(kept, shorter.outputs, strict=True):
        new.name, new.type, new.shape = old.name, old.type, old.shape
        new.meta.update(old.meta)
        edit.replace(old, new)
    edit.remove(node)
