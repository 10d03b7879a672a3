"""The slab packer, on random lifetimes."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_gpu.providers.cuda.planning.slab import Lifetime, SlabPacker, SlotPacker, packer_for
from tests.properties.settings import examples


@pytest.mark.parametrize("make_packer", [SlabPacker, SlotPacker])
@examples(60)
@given(random=st.randoms(use_true_random=True))
def test_buffers_that_are_alive_together_never_share_a_byte_at_any_sizes(make_packer, random):
    lives = [Lifetime(first, first + random.choice([0, 1, 1, 2, 9])) for first in random.choices(range(20), k=25)]
    kinds = random.choices(range(random.choice([3, 25])), k=len(lives))
    packer = make_packer(lives, kinds)
    for _ in range(4):
        by_kind = random.choices([0, 1, 300, 4096, 100_000], k=25)
        sizes = [by_kind[kind] for kind in kinds]
        (offsets, nbytes), peak = packer.pack(by_kind), packer.peak_live_bytes(by_kind)
        assert all(offset % 256 == 0 and offset + size <= nbytes for offset, size in zip(offsets, sizes, strict=True))
        alive = [[at for at, life in enumerate(lives) if life.first <= time <= life.last] for time in range(30)]
        assert peak == max(sum(sizes[at] for at in buffers) for buffers in alive)
        for buffers in alive:
            spans = sorted((offsets[at], offsets[at] + sizes[at]) for at in buffers if sizes[at])
            assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))


@pytest.mark.parametrize(("steps_alive", "packer"), [(3, SlabPacker), (5000, SlotPacker)])
def test_a_crowd_of_buffers_is_not_searched_pair_by_pair(steps_alive, packer):
    lives = [Lifetime(first, first + steps_alive) for first in range(5000)]
    assert isinstance(packer_for(lives, [0] * len(lives)), packer)
