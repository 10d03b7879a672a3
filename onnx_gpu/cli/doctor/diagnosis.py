"""What is wrong with an installation, and what to do about it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from onnx_gpu.cli.doctor.installation import Installation

_SUPPORTED = 12, 13
_DRIVER_RELEASES = {12: 525, 13: 580}  # the first for each major version of CUDA
_WITHOUT = {
    "NVRTC": "nothing can run on the GPU",
    "cuBLASLt": "matrix products run on a slower kernel",
    "cuDNN": "convolutions run on a slower kernel",
}


@dataclass
class Finding:
    severity: Literal["problem", "note"]
    text: str
    fix: str | None = None


def diagnose(found: Installation) -> list[Finding]:
    findings = [*_of_driver(found), *_of_cupy(found), *_of_libraries(found), *_of_mixed_wheels(found)]
    if found.why_cuda_is_unusable and not any(each.severity == "problem" for each in findings):
        hint = "" if found.visible_devices is None else f" CUDA_VISIBLE_DEVICES is {found.visible_devices!r}."
        findings.insert(0, Finding("problem", f"CUDA cannot be used: {found.why_cuda_is_unusable}.{hint}"))
    return findings


def _of_driver(found: Installation) -> Iterator[Finding]:
    driver, cupy = _major(found.driver_cuda), _major(found.cupy_cuda)
    if driver is None:
        wanted = _DRIVER_RELEASES.get(cupy or 0, _DRIVER_RELEASES[12])
        fix = f"Install NVIDIA's driver, release {wanted} or later. In a container, start it with --gpus all."
        yield Finding("problem", "No NVIDIA driver was found.", fix)
    elif driver < _SUPPORTED[0]:
        fix = f"Update the driver to release {_DRIVER_RELEASES[12]} or later."
        yield Finding("problem", f"The driver supports only CUDA {found.driver_cuda}.", fix)
    elif cupy and driver < cupy:
        text = f"The driver supports CUDA {found.driver_cuda}, and CuPy is built for CUDA {cupy}."
        yield Finding("problem", text, f"Update the driver, or: {_reinstall(found, *_cupy_wheels(found))}")


def _of_cupy(found: Installation) -> Iterator[Finding]:
    wheels = _cupy_wheels(found)
    if len(wheels) > 1:
        text = f"{' and '.join(wheels)} are both installed, and overwrite each other's files."
        yield Finding("problem", text, _reinstall(found, *wheels))
    elif found.cupy_error:
        yield Finding("problem", f"CuPy cannot be imported: {found.cupy_error}", _reinstall(found, *wheels))
    elif found.cupy_cuda is None:
        yield Finding("problem", "CuPy is not installed.", _reinstall(found))


def _of_libraries(found: Installation) -> Iterator[Finding]:
    cupy = _major(found.cupy_cuda)
    for name, library in found.libraries.items():
        if library.error:
            text = f"{name} cannot be used, so {_WITHOUT[name]}: {library.error}."
            yield Finding("problem", text, _reinstall(found))
        elif library.cuda != cupy:
            text = f"{name} is built for CUDA {library.cuda}, and CuPy for CUDA {cupy}."
            stale = _cudnn_wheels(found) if name == "cuDNN" else []
            other_cupy = _cupy_wheels(found) if _best_major(found) != cupy else []
            yield Finding("problem", text, _reinstall(found, *other_cupy, *stale))


def _of_mixed_wheels(found: Installation) -> Iterator[Finding]:
    if len(cudnn := _cudnn_wheels(found)) > 1:
        text = f"{' and '.join(cudnn)} install the same files, so only the one installed last is there."
        yield Finding("note", text, f"If convolutions fail: {_reinstall(found, *cudnn)}")
    cupy = _major(found.cupy_cuda)
    others = [name for name, major in _wheel_majors(found.packages).items() if major != cupy]
    if cupy and others and all(library.cuda == cupy for library in found.libraries.values()):
        text = f"Wheels for another CUDA are installed too: {', '.join(others)}."
        yield Finding("note", f"{text} That is harmless: the libraries loaded are all for CUDA {cupy}, as CuPy is.")


def _major(version: str | None) -> int | None:
    return None if version is None else int(version.partition(".")[0])


def _cupy_wheels(found: Installation) -> list[str]:
    return [name for name in found.packages if re.fullmatch(r"cupy(-cuda[0-9]+x?)?", name)]


def _cudnn_wheels(found: Installation) -> list[str]:
    return [name for name in found.packages if name.startswith("nvidia-cudnn")]


def _wheel_majors(packages: Mapping[str, str]) -> dict[str, int]:
    """From CUDA 13 on, most of NVIDIA's wheels have no suffix, and CUDA's version as their own."""
    majors = {}
    for name, version in packages.items():
        if name.startswith("nvidia-cu") and (
            major := re.search(r"-cu([0-9]+)$", name) or re.match("([0-9]+)", version)
        ):
            majors[name] = int(major[1])
    return majors


def _best_major(found: Installation) -> int:
    """One that the driver runs. Of those, the one that other packages such as PyTorch brought, or else CuPy's."""
    driver, cupy = _major(found.driver_cuda), _major(found.cupy_cuda)
    possible = [major for major in _SUPPORTED if driver is None or major <= driver] or [_SUPPORTED[0]]
    brought = set(_wheel_majors(found.packages).values())
    return max(possible, key=lambda major: (major in brought, major == cupy, major if driver else -major))


def _reinstall(found: Installation, *removed: str) -> str:
    major = _best_major(found)
    unwanted = [name for name in _cupy_wheels(found) if name not in ("cupy", f"cupy-cuda{major}x")]
    names = " ".join(dict.fromkeys([*removed, *unwanted]))
    return f"{f'pip uninstall -y {names} && ' if names else ''}pip install 'onnx-gpu[cuda{major}]'"
