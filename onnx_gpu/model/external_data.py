"""Tensors stored beside the model. Each file is mapped or read once, however many tensors it holds."""

import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_gpu.errors import Fail
from onnx_gpu.model.given_weights import GivenWeights, file_key
from onnx_gpu.model.parsing import LFS_ADVICE, LFS_POINTER

# A mapping keeps a file open, and a model may have a file for each tensor. So small files are read, as are the last.
_MIN_MAPPED_BYTES = 1 << 20
_MAX_MAPPINGS = 256
_SHARED_STORE_MARK = ".huggingface-shared-blobs"


class ExternalData:
    def __init__(self, model_path: Path | None, data_folder: str | None, given: GivenWeights) -> None:
        self._given = given
        self._folder = model_path.parent if model_path else Path(data_folder).absolute() if data_folder else None
        self._allowed = [_resolved(self._folder)] if self._folder else []
        if model_path:  # in a download cache, the model and its data are links into one folder of blobs
            self._allowed += [_resolved(model_path).parent, *_cache_blob_folders(model_path)]
        self._contents: dict[Path, mmap.mmap | bytes] = {}
        self._mapping_count = 0
        self._paths: dict[str, Path] = {}  # by location; resolving one takes a system call for each folder

    def read(self, tensor: ir.ExternalTensor) -> NDArray[Any]:
        if (given := self._given.array_for(tensor.name)) is not None:
            return given
        shape, start = tensor.shape.numpy(), tensor.offset or 0
        if tensor.dtype == ir.DataType.STRING:
            raise _failure(tensor, "holds strings, which ONNX keeps only in the model")
        if tensor.size == 0:
            return np.empty(shape, tensor.dtype.numpy())
        mapping = self._file_of(tensor)
        if mapping[: len(LFS_POINTER)] == LFS_POINTER:
            raise _failure(tensor, LFS_ADVICE)
        too_short = tensor.length is not None and tensor.length < tensor.nbytes
        if start < 0 or too_short or start + tensor.nbytes > len(mapping):
            raise _failure(tensor, f"is too short for its {tensor.nbytes:,} bytes at offset {start:,}")
        if tensor.dtype.bitwidth < 8:
            packed = mapping[start : start + tensor.nbytes]
            return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=tensor.dtype, dims=shape, raw_data=packed))
        array = np.frombuffer(mapping, tensor.dtype.numpy(), tensor.size, start).reshape(shape)
        return array if array.flags.aligned else array.copy()

    def _file_of(self, tensor: ir.ExternalTensor) -> mmap.mmap | bytes:
        if (given := self._given.files.get(file_key(tensor.location))) is not None:
            return given
        if (location := os.fspath(tensor.location)) not in self._paths:
            self._paths[location] = self._locate(tensor)
        return self._content(self._paths[location], tensor)

    def _locate(self, tensor: ir.ExternalTensor) -> Path:
        if self._folder is None:
            raise _failure(
                tensor,
                "cannot be found, since the model came without a path; load it from its file, or name the folder in "
                "the config entry session.model_external_initializers_file_folder_path",
            )
        location = Path(os.path.normpath(tensor.location))
        path = _resolved(self._folder / location)
        if location.is_absolute() or ".." in location.parts or not any(map(path.is_relative_to, self._allowed)):
            raise _failure(tensor, "is outside the model's folder")
        if not os.path.isfile(path):
            raise _failure(tensor, f"is missing from {str(self._folder)!r}")
        return path

    def _content(self, path: Path, tensor: ir.ExternalTensor) -> mmap.mmap | bytes:
        if path not in self._contents:
            try:
                with path.open("rb") as file:
                    if os.fstat(file.fileno()).st_size < _MIN_MAPPED_BYTES or self._mapping_count >= _MAX_MAPPINGS:
                        self._contents[path] = file.read()
                    else:
                        self._contents[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                        self._mapping_count += 1
            except (OSError, ValueError) as error:
                raise _failure(tensor, f"cannot be read: {error}") from error
        return self._contents[path]


def _cache_blob_folders(model_path: Path) -> list[Path]:
    """Hugging Face's cache links a file to its repository's blobs, and may link that on to a store that all share."""
    if not os.path.islink(model_path):
        return []
    blobs = _resolved((model_path.parent / os.readlink(model_path)).parent)
    store = blobs.parent.parent / "blobs"
    return [blobs, store] if blobs.name == "blobs" and os.path.isfile(store / _SHARED_STORE_MARK) else []


def _resolved(path: Path) -> Path:
    """Unlike `Path.resolve`, it leaves a loop of links or a NUL for opening the file to find."""
    return path if "\0" in str(path) else Path(os.path.realpath(path))


def _failure(tensor: ir.ExternalTensor, problem: str) -> Fail:
    return Fail(f"the external data of tensor {tensor.name!r}, {str(tensor.location)!r}, {problem}")
