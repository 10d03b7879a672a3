"""What one measuring process is asked to do."""

from dataclasses import dataclass

from benchmarks.gpu.exports import Export
from benchmarks.gpu.rows import Row


@dataclass(frozen=True)
class Job:
    row: Row
    export: Export
    small: bool
    emulate: bool

    @property
    def baseline_device(self) -> str:
        """The emulator serves onnx_gpu alone, so beside it the others try their code on the CPU."""
        return "cpu" if self.emulate else "cuda"
