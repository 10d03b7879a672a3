"""The cases that a provider is known to fail: expected_failures/PROVIDER-ONNX_VERSION.txt, each line `case reason`."""

from pathlib import Path

import onnx

from tests.support import CPU, CUDA

PROVIDERS = {"cpu": CPU, "cuda": CUDA}

_FOLDER = Path(__file__).parent / "expected_failures"


def exact_path(provider: str, onnx_version: str = onnx.__version__, folder: Path = _FOLDER) -> Path:
    major, minor = _release(onnx_version)
    return folder / f"{provider}-{major}.{minor}.txt"


def nearest_path(provider: str, onnx_version: str = onnx.__version__, folder: Path = _FOLDER) -> Path | None:
    """The list for this release of onnx, or else for the nearest that has one."""
    major, minor = _release(onnx_version)

    def distance(path: Path) -> tuple[int, int]:
        its_major, its_minor = _release(path.stem.partition("-")[2])
        return abs(its_major - major), abs(its_minor - minor)

    return min(sorted(folder.glob(f"{provider}-*.txt"), reverse=True), key=distance, default=None)


def read_reasons(path: Path | None) -> dict[str, str]:
    reasons = {}
    for line in path.read_text().splitlines() if path else ():
        if name := listed_name(line):
            reason = line.strip().removeprefix(name).strip()
            if not reason or name in reasons:
                raise ValueError(f"{path} must list {name} once, with a reason")
            reasons[name] = reason
    return reasons


def listed_name(line: str) -> str | None:
    """None for a comment or an empty line."""
    words = line.split()
    return words[0] if words and not words[0].startswith("#") else None


def _release(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)
