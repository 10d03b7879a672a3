"""Saves a run's outputs, for `--output`."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.errors import InvalidArgument


def check_destination(path: Path, what: str, *suffixes: str) -> None:
    """Called before the run, so that a slip of the keyboard neither wastes it nor overwrites the model."""
    if path.suffix.lower() not in suffixes:
        raise InvalidArgument(f"the name of the {what} ends in {' or '.join(suffixes)}, unlike {path}")
    if not path.parent.is_dir():
        raise InvalidArgument(f"cannot write {path}: there is no folder {path.parent}")


def save_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    try:
        if path.suffix.lower() == ".json":
            path.write_text(json.dumps(to_plain(outputs)) + "\n")
        else:
            _save_npz(path, outputs)
    except OSError as error:
        raise InvalidArgument(f"cannot write {path}: {error.strerror or error}") from error


def to_plain(value: Any) -> Any:
    """Lists, dicts and scalars, which `json` can write."""
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind == "c":
            array = np.stack([array.real, array.imag], axis=-1)
        return (array if array.dtype == object else with_numpy_type(array)).tolist()
    return value


def with_numpy_type(array: NDArray[Any]) -> NDArray[Any]:
    """The same values in a type that numpy can save without pickling, and read back without ml_dtypes."""
    if array.dtype == object:
        return array.astype(str)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.int8 if "int" in array.dtype.name else np.float32)


def _save_npz(path: Path, outputs: Mapping[str, Any]) -> None:
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):
            raise InvalidArgument(f"output {name!r} is not a tensor, so it does not fit a .npz file; use .json")
    # Not np.savez, which would take an output named "file" for its own parameter.
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, with_numpy_type(value), allow_pickle=False)
