"""A part's weights on the device. Each layout of one is uploaded once, for all the plans and sessions that use it."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary, WeakSet

from onnx_gpu.device import transfer
from onnx_gpu.device.arena import Block, align, mark_used
from onnx_gpu.device.device import Device
from onnx_gpu.device.stream import Stream
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.sizes.polynomial import example_of
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.recipes import Array, Derived, Recipe

# A block lives until the last of its users ends. A session that wants less of it than this uploads its own copy, so
# that a small model never keeps a large one's memory.
_LEAST_SHARE = 1 / 4


@dataclass(frozen=True)
class LoadedWeights:
    addresses: dict[Buffer, int]
    blocks: tuple[Block, ...]


class _Place(NamedTuple):
    block: Block
    offset: int
    nbytes: int


class _Lenders:
    """The stores on one GPU. One at a time adds weights, so sessions that start together still share them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stores: WeakSet[WeightStore] = WeakSet()


_lenders: WeakKeyDictionary[Device, _Lenders] = WeakKeyDictionary()


class WeightStore:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._places: dict[Recipe | None, _Place] = {}
        # Its keys are this session's own arrays, so a weight is never compared with a file that no session uses.
        self._by_content: dict[Recipe, _Place] = {}
        self._lenders = _lenders.setdefault(resources.device, _Lenders())

    @property
    def nbytes(self) -> int:
        return sum(place.nbytes for place in set(self._places.copy().values()))

    def load(self, weights: Sequence[Buffer]) -> LoadedWeights:
        """Weights that are not shared were made by one lowering, and are freed with its plan."""
        shared = [each for each in weights if each.is_shared]
        if any(each.recipe not in self._places for each in shared):
            with self._lenders.lock:
                self._add({each.recipe: each for each in shared if each.recipe not in self._places}.values())
        places = {each: self._places[each.recipe] for each in shared}
        private = [each for each in weights if each not in places]
        places.update(zip(private, self._upload(private), strict=True))
        addresses = {weight: place.block.address + place.offset for weight, place in places.items()}
        return LoadedWeights(addresses, tuple({place.block for place in places.values()}))

    def _add(self, weights: Iterable[Buffer]) -> None:
        contents = {each: cast(Recipe, each.recipe).without_names() for each in weights}
        places, borrowed_bytes = self._borrow(contents)
        missing = [each for each in contents if each not in places]
        places.update(zip(missing, self._upload(missing), strict=True))
        if borrowed_bytes:
            self._resources.device.arena.charge(self._resources.budget, borrowed_bytes)
        for weight, place in places.items():
            self._places[weight.recipe] = self._by_content[contents[weight]] = place
        self._lenders.stores.add(self)

    def _borrow(self, contents: Mapping[Buffer, Recipe]) -> tuple[dict[Buffer, _Place], int]:
        """The places of those that other stores hold, and how many of their bytes are new to this session."""
        places: dict[Buffer, _Place] = {}
        new_bytes = 0
        others = [store for store in self._lenders.stores if store is not self]
        for store in sorted(others, key=lambda store: store._resources is not self._resources):
            is_foreign = store._resources is not self._resources
            by_block: dict[Block, dict[Buffer, _Place]] = defaultdict(dict)
            for weight, content in contents.items():
                if weight not in places and (place := store._by_content.get(content)):
                    by_block[place.block][weight] = place
            for block, found in by_block.items():
                nbytes = sum(place.nbytes for place in set(found.values()))
                if not is_foreign or nbytes >= block.nbytes * _LEAST_SHARE:
                    places |= found
                    new_bytes += nbytes * is_foreign
        return places, new_bytes

    def _upload(self, weights: Sequence[Buffer]) -> list[_Place]:
        """Into one block, so that a run has few to mark as in use."""
        if not weights:
            return []
        sizes = [align(example_of(weight.nbytes)) for weight in weights]
        *offsets, total = itertools.accumulate(sizes, initial=0)
        block, stream = self._resources.allocate(total), Stream(self._resources.device.id)
        copies = (
            copy
            for at, each in zip(offsets, weights, strict=True)
            for copy in _copies(block.address + at, cast(Recipe, each.recipe))
        )
        work = transfer.upload_all(copies, stream)
        mark_used([block], work.fence)
        work.wait()
        block.last_uses.clear()  # or the stream would live as long as the weights
        return [_Place(block, offset, size) for offset, size in zip(offsets, sizes, strict=True)]


def _copies(address: int, recipe: Recipe) -> Iterator[tuple[int, list[Array]]]:
    """Joined weights are joined only as they are uploaded, which spares them a copy."""
    match recipe:
        case Derived("concat", sources, (0,)):
            for source in sources:
                yield address, [array := source.make()]
                address += array.nbytes
        case Derived("concat", sources, (1,)):
            yield address, [source.make() for source in sources]
        case _:
            yield address, [recipe.make()]
