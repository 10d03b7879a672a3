"""The two ways in which a process loses CUDA for good: a fault that poisons a GPU's context, and a fork."""

import os

from onnx_gpu.errors import EPFail

# The `cudaError_t`s after which, by `driver_types.h`, the process must be relaunched; then uncorrectable errors of
# memory and NVLink, and the unknown error, which may be as bad.
POISONING_STATUSES = frozenset([226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911, 214, 220, 999])

SPAWN_ADVICE = (
    "start worker processes with multiprocessing's 'spawn' method, or fork them before the first use of the GPU"
)

_EVERY_GPU = -1


class CudaLost(EPFail):
    """Trying again, or in another way, cannot help."""


# Why each GPU is lost. It is nearly always empty, and a hot path looks at that before it calls `check`.
losses: dict[int, str] = {}
has_started_cuda = False


def check(device_id: int = _EVERY_GPU) -> None:
    """Takes no lock, so call it before taking one: a forked child inherits locks that nobody will release."""
    if reason := losses.get(_EVERY_GPU) or losses.get(device_id):
        raise CudaLost(reason)


def is_forked() -> bool:
    """Whether this process has inherited another's CUDA state."""
    return _EVERY_GPU in losses


def note_poisoning(device_id: int, error: str) -> None:
    losses.setdefault(
        device_id,
        f"GPU {device_id} cannot be used any more, because a fault has poisoned its CUDA context, and the process "
        f"must restart. The first error was: {error}",
    )


def _note_fork() -> None:
    if has_started_cuda:
        losses[_EVERY_GPU] = f"CUDA cannot be used in a process that was forked from one that used it; {SPAWN_ADVICE}"


os.register_at_fork(after_in_child=_note_fork)
