"""What a card has, for everything that chooses a kernel or a tiling. Making a `Target` needs no card."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_gpu.device.device import AMPERE, DeviceProperties
from onnx_gpu.providers.cuda.values.element_types import BFLOAT16, FLOAT16, FLOAT32, DType

# The same on every card.
WARP = 32
VECTOR_BYTES = 16  # the widest access, which tensor cores also want their rows aligned to
STATIC_SHARED_BYTES = 48 << 10  # what a kernel may declare without asking for more

# For planning without a GPU: the multiprocessors of a common card, and the KiB of shared memory that it grants a block.
_TYPICAL_CARDS = {
    75: (40, 64),  # T4
    80: (108, 163),  # A100
    86: (72, 99),  # A10
    89: (58, 99),  # L4
    90: (132, 227),  # H100
    100: (148, 227),  # B200
    120: (170, 99),  # RTX 5090
}


@dataclass(frozen=True)
class Target:
    architecture: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int  # the most that a block may ask for
    allow_tf32: bool  # by the session, whether or not the card has it

    @classmethod
    def of(cls, card: DeviceProperties, allow_tf32: bool) -> Target:
        return cls(card.architecture, card.multiprocessors, card.shared_bytes, allow_tf32)

    @classmethod
    def typical(cls, architecture: int, allow_tf32: bool) -> Target:
        multiprocessors, kibibytes = _TYPICAL_CARDS[max(each for each in _TYPICAL_CARDS if each <= architecture)]
        return cls(architecture, multiprocessors, kibibytes << 10, allow_tf32)

    @property
    def wave(self) -> int:
        """About one block for each multiprocessor. It is a multiple of 8, which the sizes of real layers reach."""
        return max(self.multiprocessors // 8, 1) * 8

    @property
    def has_bfloat16(self) -> bool:
        return self.architecture >= AMPERE

    @property
    def has_async_copies(self) -> bool:
        return self.architecture >= AMPERE

    def uses_tensor_cores(self, dtype: DType) -> bool:
        """For a product of floats."""
        if dtype == FLOAT32:
            return self.allow_tf32 and self.architecture >= AMPERE
        return dtype == FLOAT16 or (dtype == BFLOAT16 and self.has_bfloat16)
