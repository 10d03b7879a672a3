"""What a kernel stores besides its result, so that no later kernel computes it again.

Whether any will want it is not known yet. A store that nothing loads is dropped later.
"""

from typing import NamedTuple

from onnx_gpu.providers.cuda.fusion.inlining import Inliner, ReduceFirst, is_read_outside
from onnx_gpu.providers.cuda.fusion.kernels import Store
from onnx_gpu.providers.cuda.fusion.loops import Splits, digits_of
from onnx_gpu.providers.cuda.sizes.polynomial import Index, coefficients_of, example_of
from onnx_gpu.providers.cuda.values.memory import Buffer, View, dense_strides
from onnx_gpu.providers.cuda.values.primitives import SLOW
from onnx_gpu.providers.cuda.values.scalars import Load, Reduction, Scalar, walk
from onnx_gpu.providers.cuda.values.tensor import Coordinates, Tensor, element_count
from onnx_gpu.providers.cuda.values.tracing import tensors_between


class RowSum(NamedTuple):
    """A sum or product of floats. Its last bits depend on how a kernel shares out a row, so only one may compute it."""

    tensor: Tensor
    position: Index
    value: Scalar


def row_sums(inliner: Inliner, result: Tensor, splits: Splits) -> list[RowSum]:
    """Those on the way to `result`. Raises ReduceFirst for one that the kernel cannot keep, and should."""
    sums = []
    for tensor, indices in inliner.inlined.items():
        body = tensor.formula.body if tensor.formula else None
        if tensor is result or not isinstance(body, Reduction) or body.origin is not tensor:
            continue
        if body.combine in ("add", "multiply") and tensor.dtype.kind == "f":
            for index in indices:
                position, value = _new_view(tensor).position(index), inliner.unmasked_value(tensor, index)
                if value is not None and digits_of(splits.index(position), element_count(tensor)) is not None:
                    sums.append(RowSum(tensor, position, value))
                    break
            else:
                if _may_be_needed_again(tensor, result, inliner):
                    raise ReduceFirst(
                        tensor, "it is a sum that several kernels need, and the first has only a part of it"
                    )
    return sums


def keep_row_sums(sums: list[RowSum]) -> list[Store]:
    stores = []
    for each in sums:
        if each.tensor.view is None:
            each.tensor.view = _new_view(each.tensor)
            stores.append(Store(each.tensor.view.buffer, each.position, each.value))
    return stores


def _may_be_needed_again(tensor: Tensor, result: Tensor, inliner: Inliner) -> bool:
    """Whether anything between it and `result` has a reader outside this kernel."""
    if result.node is None or len(result.node.outputs) > 1:
        return True
    inside = {each.node for each in inliner.inlined}
    return any(is_read_outside(each, inside) for each in tensors_between(tensor, result) if each is not result)


def _new_view(tensor: Tensor) -> View:
    return View(Buffer("activation", tensor.dtype, element_count(tensor)), dense_strides(tensor.shape))


def keep_shared_values(inliner: Inliner, result: Tensor, main: Store, main_may_change: bool) -> list[Store]:
    """The values on the way to `result` that have other readers, such as a residual stream."""
    stores = []
    may_share_main = main.buffer.kind == "activation" and not main_may_change
    for tensor, indices in inliner.inlined.items():
        if tensor is result or tensor.readers < 2 or not tensor.is_lazy or tensor.is_read_unrounded:
            continue
        if element_count(tensor) != element_count(result):
            continue
        for index in indices:
            value = inliner.unmasked_value(tensor, index)
            strides = _strides_giving(main.position, tensor, index)
            if value is None or strides is None:
                continue
            if value is main.value and tensor.dtype == result.dtype and may_share_main:
                tensor.view = View(main.buffer, strides)
            elif _is_worth_keeping(value, tensor):
                tensor.view = View(Buffer("activation", tensor.dtype, element_count(tensor)), strides)
                stores.append(Store(tensor.view.buffer, main.position, value))
            break
    return stores


def _strides_giving(position: Index, tensor: Tensor, index: Coordinates) -> tuple[Index, ...] | None:
    """Dense strides under which `index` is at `position`, so that a kernel meets each element exactly once."""
    steps = coefficients_of(position)

    def step_of(axis: int) -> int:
        return max((example_of(steps.get(atoms, 0)) for atoms in coefficients_of(index[axis])), default=0)

    for order in (None, sorted(range(tensor.rank), key=step_of, reverse=True)):
        strides = dense_strides(tensor.shape, order)
        if View(Buffer("activation", tensor.dtype, 0), strides).position(index) == position:
            return strides
    return None


def _is_worth_keeping(value: Scalar, tensor: Tensor) -> bool:
    nodes = list(walk([value]))
    size = example_of(element_count(tensor))
    large_loads = sum(isinstance(node, Load) and example_of(node.buffer.size) >= size for node in nodes)
    return large_loads > 1 or sum(node.cost for node in nodes) >= SLOW
