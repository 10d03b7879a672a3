"""Finds the PTX behind a cubin. The product loads cubins, and the emulator can run only PTX."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from onnx_gpu.device import nvrtc
from tests.emulator import cache
from tests.emulator.faults import EmulatorFault
from tests.emulator.gpu import EmulatedGpu

_NVRTC_OUT_OF_MEMORY = 1

_NO_CONTRACTION = "--ptxas-options=--fmad=false"
# ptxas may fuse a product into a float sum unless that names its rounding.
_FUSIBLE_SUM = re.compile(r"\b(?:add|sub)(?:\.ftz|\.sat)*\.b?f\d+")


@dataclass(frozen=True)
class Compilation:
    source: str
    options: Sequence[str]
    ptx: str

    def check_rounds_as_written(self) -> None:
        """The emulator rounds after each instruction of the PTX, so the cubin must too."""
        if _NO_CONTRACTION not in self.options and (found := _FUSIBLE_SUM.search(self.ptx)):
            raise EmulatorFault(
                f"a cubin was compiled without {_NO_CONTRACTION}, so a card may fuse a product into its {found[0]}, "
                "and round otherwise than the PTX that the emulator runs"
            )

    def unoptimised_ptx(self) -> str:
        return nvrtc.compile_ptx(self.source, [*self.options, "--Ofast-compile=max"])


def remember_compilations(gpu: EmulatedGpu) -> None:
    """From now on keep the PTX of every cubin, which NVRTC has made on the way, to save a second compilation."""
    compile_program = nvrtc._compile

    def compile_and_remember(source: str, options: Sequence[str], read_result: Callable[[int], bytes]) -> bytes:
        def read_and_remember(program: int) -> bytes:
            with gpu.lock:
                if gpu.injected_status("compileProgram"):
                    raise nvrtc._binding().NVRTCError(_NVRTC_OUT_OF_MEMORY)
            result = read_result(program)
            if result.startswith(b"\x7fELF"):
                _store(result, Compilation(source, list(options), nvrtc._binding().getPTX(program).decode()))
            return result

        return compile_program(source, options, read_and_remember)

    nvrtc._compile = compile_and_remember
    gpu.failable_calls.add("compileProgram")


def find_compilation(cubin: bytes, path: Path | None) -> Compilation:
    record = _record_path(cubin)
    if record.exists():
        return Compilation(**json.loads(record.read_bytes()))
    if not (path and path.with_suffix(".cu").exists() and path.with_suffix(".json").exists()):
        raise EmulatorFault("a cubin was loaded that was compiled before install(), and has no source beside it")
    source = path.with_suffix(".cu").read_text()
    options = json.loads(path.with_suffix(".json").read_bytes())["options"]
    compilation = Compilation(source, options, nvrtc.compile_ptx(source, options))
    _store(cubin, compilation)
    return compilation


def _store(cubin: bytes, compilation: Compilation) -> None:
    with cache.creating(_record_path(cubin)) as scratch:
        scratch.write_text(json.dumps(asdict(compilation)))


def _record_path(cubin: bytes) -> Path:
    name = cache.digest(cubin.rstrip(b"\0"))  # CuPy drops the last zero, and the product puts it back
    return cache.folder() / f"{name}.json"
