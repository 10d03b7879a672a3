"""Replacing a C entry point by a Python method, and handing its work to the emulated GPU."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from onnx_gpu.providers.cuda.launch import Region
from tests.emulator.libraries.operands import Operand

# Operands up to this size are computed even in count-only mode, so that the bindings' known-answer checks pass.
_TINY_ELEMENTS = 512
_POISON = 0xFF  # a NaN in every float type


class LibraryMisuse(AssertionError):
    """A call that the real library might accept, but that breaks its rules or a promise made to it."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise LibraryMisuse(complaint)


class Gpu(Protocol):
    architecture: int
    count_only: bool

    def enqueue_library_call(
        self, stream_ptr: int, name: str, frozen: Hashable, touched: Sequence[Region], compute: Callable[[], None]
    ) -> None: ...

    def report_fault(self, exception: Exception) -> None: ...


class StandIn:
    """One library's replaced entry points."""

    fault_status: int

    def __init__(self, library: ctypes.CDLL, gpu: Gpu) -> None:
        self.library = library
        self.gpu = gpu
        self.injected_status: Callable[[str], int] = lambda name: 0
        self._handles: set[int] = set()

    def real(self, name: str, *parameters: Any) -> Any:
        """The library's own function, as an object that is ours alone to declare."""
        function = self.library[name]
        function.argtypes = parameters
        return function

    def replace(self, name: str, method: Callable[..., int | None], *parameters: Any) -> None:
        def guarded(*arguments: Any) -> int:
            try:
                if status := self.injected_status(name):
                    return status
                return method(*[argument or 0 for argument in arguments]) or 0  # ctypes gives None for NULL
            except Exception as fault:  # ctypes would print it, and return an arbitrary status
                self.gpu.report_fault(fault)
                return self.fault_status

        setattr(self.library, name, ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(guarded))

    def create_handle(self, handle_address: int) -> None:
        # Unlike the other library's, and above 32 bits, so that a mixed-up or truncated handle shows.
        handle = id(self) + (len(self._handles) + 1 << 48)
        self._handles.add(handle)
        ctypes.c_void_p.from_address(handle_address).value = handle

    def require_handle(self, handle: int) -> None:
        require(handle in self._handles, f"{handle:#x} is not one of this library's handles")

    def enqueue(
        self,
        stream: int,
        name: str,
        frozen: Hashable,
        *,
        inputs: Sequence[Operand],
        output: Operand,
        workspace: Operand | None,
        compute: Callable[[], None],
    ) -> None:
        def run() -> None:
            if workspace:
                workspace.array()[...] = _POISON
            with np.errstate(all="ignore"):
                compute()

        touched = [operand.region(written=False) for operand in inputs]
        touched += [operand.region(written=True) for operand in (output, workspace) if operand]
        self.gpu.enqueue_library_call(stream, name, frozen, touched, run)
        if self.gpu.count_only and all(operand.size <= _TINY_ELEMENTS for operand in (*inputs, output)):
            # The GPU will skip `run`. Out of stream order is good enough: a known-answer check has waited for its
            # inputs, and nothing else reads values in this mode.
            run()


def check_operands(inputs: dict[str, Operand], output: Operand, workspace: Operand | None) -> None:
    """Each operand is there and aligned as promised, and nothing that is written overlaps anything else."""
    written = {"the output": output} | ({"the workspace": workspace} if workspace else {})
    operands = inputs | written
    for name, operand in operands.items():
        require(operand.address, f"{name} is a null pointer")
        require(
            operand.address % operand.alignment == 0,
            f"{name} is at {operand.address:#x}, but must be aligned to {operand.alignment} bytes",
        )
    require(not output.overlaps_itself(), "elements of the output overlap each other")
    for written_name, written_operand in written.items():
        for name, operand in operands.items():
            require(name == written_name or not written_operand.overlaps(operand), f"{written_name} overlaps {name}")
