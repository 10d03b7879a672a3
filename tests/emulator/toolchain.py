"""Builds the C runtime and translated kernels into shared libraries, and loads them."""

import ctypes
import functools
import platform
import shutil
import subprocess
from pathlib import Path

from tests.emulator import cache
from tests.emulator.faults import EmulatorFault
from tests.emulator.ptx import translate

_PACKAGE = Path(__file__).resolve().parent
_NATIVE = _PACKAGE / "native"
_NEEDED_CPU_FLAGS = {"avx2", "fma", "f16c"}

# The first three make gcc agree with tcc, and with PTX, on overflow, punned pointers and unfused arithmetic.
_GCC = ["gcc", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-fPIC", "-pipe"]
_GCC += [f"-m{flag}" for flag in sorted(_NEEDED_CPU_FLAGS)]
# tcc's own linker leaves the stack executable, which newer glibc refuses to load. The last two options halve the
# mappings of each library: a process may have 65,530, and a test run loads thousands of kernels.
_LINK = ["ld", "-shared", "-Bsymbolic", "-z", "noexecstack", "-z", "noseparate-code", "-z", "norelro"]


@functools.cache
def load_runtime() -> ctypes.CDLL:
    _check_host()
    path = cache.folder() / f"runtime-{_version()}.so"
    if not path.exists():
        with cache.creating(path) as scratch:
            # The stack switch returns to places that it was not called from, which a shadow stack would refuse.
            options = ["-O3", "-shared", "-fcf-protection=none", "-fno-semantic-interposition"]
            _run([*_GCC, *options, *sorted(_NATIVE.glob("*.c")), "-o", scratch])
    ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)  # kernels bind to both as they are loaded


def is_optimised(ptx: str, kernel_name: str) -> bool:
    return _library_path(ptx, kernel_name, optimised=True).exists()


def load_kernel(ptx: str, kernel_name: str, *, optimised: bool) -> int:
    """The address of the kernel's `Kernel` structure, which stays loaded until the process ends."""
    load_runtime()
    path = _library_path(ptx, kernel_name, optimised)
    if not path.exists():
        source = translate(ptx, kernel_name)
        with cache.creating(path) as scratch:
            compiled = scratch.with_suffix(".o")
            compiler, support = _choose_compiler(optimised)
            _run([*compiler, "-w", "-I", _NATIVE, "-c", "-o", compiled, "-xc", "-"], source)
            _run([*_LINK, compiled, *support, "-o", scratch])
    return ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(path)), "emu_kernel"))


@functools.cache
def _choose_compiler(optimised: bool) -> tuple[list[str], list[str]]:
    """The command, and the libraries that its output needs."""
    if optimised:
        return [*_GCC, "-O1"], []
    if not shutil.which("tcc"):
        return [*_GCC, "-O0"], []
    return ["tcc"], [_run(["tcc", "-print-search-dirs"]).partition("libtcc1:")[2].split()[0]]


def _library_path(ptx: str, kernel_name: str, optimised: bool) -> Path:
    key = cache.digest(_version().encode(), ptx.encode(), kernel_name.encode())
    return cache.folder() / f"{key}-{'optimised' if optimised else 'quick'}.so"


@functools.cache
def _version() -> str:
    """Changes with any file that decides what is built."""
    files = [Path(__file__), *sorted(_NATIVE.glob("*.[ch]")), *sorted(_PACKAGE.glob("ptx/*.py"))]
    return cache.digest(*(file.read_bytes() for file in files))


def _check_host() -> None:
    on_linux_x86 = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    if not (on_linux_x86 and _NEEDED_CPU_FLAGS.issubset(Path("/proc/cpuinfo").read_text().split())):
        raise EmulatorFault("the emulator runs kernels only on x86-64 Linux with AVX2, FMA and F16C")
    if not shutil.which("gcc"):
        raise EmulatorFault("the emulator needs gcc to run kernels; tcc as well makes it faster")


def _run(command: list[str | Path], source: str | None = None) -> str:
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    if result.returncode:
        raise EmulatorFault(f"{command[0]} failed:\n{result.stderr[:2000]}")
    return result.stdout
