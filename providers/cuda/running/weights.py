"""A part's weights on the device. Each layout of one is uploaded once, for all the plans that read it."""

import itertools
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import cast

from onnx_gpu.device import transfer
from onnx_gpu.device.arena import Block, align, mark_used
from onnx_gpu.device.stream import Stream
from onnx_gpu.providers.cuda.running.resources import Resources
from onnx_gpu.providers.cuda.sizes.polynomial import example_of
from onnx_gpu.providers.cuda.values.memory import Buffer
from onnx_gpu.providers.cuda.values.recipes import Recipe


@dataclass(frozen=True)
class LoadedWeights:
    addresses: dict[Buffer, int]
    blocks: tuple[Block, ...]


class WeightStore:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._places: dict[Hashable, tuple[Block, int]] = {}
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in {block for block, _ in list(self._places.values())})

    def load(self, weights: Sequence[Buffer]) -> LoadedWeights:
        """Weights that are not shared were made by one lowering, and are freed with its plan."""
        shared = [each for each in weights if each.is_shared]
        with self._lock:
            missing = {each.recipe: each for each in shared if each.recipe not in self._places}
            self._places.update(zip(missing, self._upload(list(missing.values())), strict=True))
            places = {each: self._places[each.recipe] for each in shared}
        private = [each for each in weights if each not in places]
        places.update(zip(private, self._upload(private), strict=True))
        addresses = {weight: block.address + offset for weight, (block, offset) in places.items()}
        return LoadedWeights(addresses, tuple({block for block, _ in places.values()}))

    def _upload(self, weights: Sequence[Buffer]) -> list[tuple[Block, int]]:
        """Into one block, so that a run has few to mark as in use."""
        if not weights:
            return []
        sizes = (align(example_of(weight.nbytes)) for weight in weights)
        *offsets, total = itertools.accumulate(sizes, initial=0)
        block, stream = self._resources.allocate(total), Stream(self._resources.device.id)
        places = zip(offsets, weights, strict=True)
        work = transfer.upload_all(
            ((block.address + at, cast(Recipe, each.recipe).make()) for at, each in places), stream
        )
        mark_used([block], work.fence)
        work.wait()
        block.last_uses.clear()  # or the stream would live as long as the weights
        return [(block, offset) for offset in offsets]
