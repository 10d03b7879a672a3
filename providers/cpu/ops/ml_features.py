"""The operators of ai.onnx.ml that prepare features and present results."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_gpu.ir.types import STRING
from onnx_gpu.operators.inputs import listed, one_of
from onnx_gpu.operators.shapes import same_size
from onnx_gpu.providers.cpu.arrays import Array, check_unsigned_indices, zero_of
from onnx_gpu.providers.cpu.conversion import convert
from onnx_gpu.providers.cpu.ml_scores import ML, class_labels, feature_rows
from onnx_gpu.providers.cpu.registry import operators
from onnx_gpu.providers.cpu.specialization import prepared


class _Vocabulary:
    """Finds the positions of keys: the last of equal ones, or -1 for an unknown one. NaN matches NaN."""

    def __init__(self, keys: Sequence[Any] | Array, dtype: np.dtype[Any]) -> None:
        self.size = len(keys)
        self._by_text = {key: position for position, key in enumerate(keys)} if dtype == STRING else None
        numbers = np.array(keys if self._by_text is None else (), dtype)
        self._order = np.argsort(numbers, kind="stable")
        self._sorted = numbers[self._order]

    def find(self, x: Array) -> Array:
        if self._by_text is not None:
            return np.array([self._by_text.get(text, -1) for text in listed(x)], np.int64).reshape(x.shape)
        if self.size == 0:
            return np.full(x.shape, -1)
        places = np.searchsorted(self._sorted, x, side="right") - 1
        nearest = self._sorted[places]
        return np.where((nearest == x) | ((nearest != nearest) & (x != x)), self._order[places], -1)


def _translate(
    node: ir.Node, x: Array, keys: Sequence[Any] | Array, values: Sequence[Any] | Array, default: Any
) -> Array:
    same_size(len(keys), len(values), "the numbers of keys and of values")
    dtype = STRING if isinstance(default, str) else None
    vocabulary, table = prepared(node, lambda: (_Vocabulary(keys, x.dtype), np.array([*values, default], dtype)))
    return np.asarray(table[vocabulary.find(x)], table.dtype)


@operators.register("CategoryMapper", domain=ML)
def category_mapper(
    x: Array,
    *,
    node: ir.Node,
    default_int64: int,
    default_string: str,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
) -> Array:
    if x.dtype == STRING:
        return _translate(node, x, cats_strings, cats_int64s, default_int64)
    return _translate(node, x, cats_int64s, cats_strings, default_string)


@operators.register("LabelEncoder", domain=ML, until=2)
def first_label_encoder(
    x: Array, *, node: ir.Node, default_int64: int, default_string: str, classes_strings: Sequence[str] = ()
) -> Array:
    if x.dtype == STRING:
        return _translate(node, x, classes_strings, range(len(classes_strings)), default_int64)
    return _translate(node, x, range(len(classes_strings)), classes_strings, default_string)


@operators.register("LabelEncoder", domain=ML, since=2)
def label_encoder(
    x: Array,
    *,
    node: ir.Node,
    output_dtypes: tuple[np.dtype[Any]],
    default_float: float,
    default_int64: int,
    default_string: str,
    default_tensor: Array | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Array | None = None,
) -> Array:
    keys = keys_floats or keys_int64s or keys_strings if keys_tensor is None else keys_tensor
    values = values_floats or values_int64s or values_strings if values_tensor is None else values_tensor
    default = {"O": default_string, "f": default_float, "i": default_int64}[output_dtypes[0].kind]
    return _translate(node, x, keys, values, default if default_tensor is None else default_tensor.item())


@operators.register("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: Array, *, node: ir.Node, zeros: int, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = ()
) -> Array:
    given, categories = (x, cats_strings) if x.dtype == STRING else (x.astype(np.int64), cats_int64s)
    positions = prepared(node, lambda: _Vocabulary(categories, given.dtype)).find(given)
    if not zeros and (positions < 0).any():
        raise ValueError(f"{listed(given[positions < 0])[0]!r} is not one of the categories")
    return np.asarray(positions[..., None] == np.arange(len(categories)))


@operators.register("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: Mapping[Any, Any],
    *,
    output_dtypes: tuple[np.dtype[Any]],
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[str] = (),
) -> Array:
    absent = zero_of(output_dtypes[0]).item()
    return np.array([[x.get(key, absent) for key in int64_vocabulary or string_vocabulary]], output_dtypes[0])


@operators.register("CastMap", domain=ML)
def cast_map(
    x: Mapping[int, Any], *, output_dtypes: tuple[np.dtype[Any]], cast_to: str, map_form: str, max_map: int
) -> Array:
    keys = sorted(x)
    values = np.array([x[key] for key in keys])
    values = convert(values.astype(STRING if values.dtype.kind in "OU" else np.float32), output_dtypes[0])
    if one_of("map_form", map_form, "DENSE", "SPARSE") == "DENSE":
        return values[None]
    columns = np.array(keys, np.int64)
    check_unsigned_indices(columns[columns < max_map], max_map, "key")
    y = np.full((1, max_map), "0.f" if cast_to == "TO_STRING" else 0, values.dtype)  # onnxruntime's padding
    y[0, columns[columns < max_map]] = values[columns < max_map]
    return y


@operators.register("ZipMap", domain=ML)
def zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels, rows = listed(class_labels(classlabels_int64s, classlabels_strings)), feature_rows(x)
    same_size(rows.shape[1], len(labels), "the numbers of scores and of labels")
    return [dict(zip(labels, row, strict=True)) for row in rows.tolist()]


@operators.register("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Array, indices: Array) -> Array:
    """From a vector it gives a matrix of one row, as onnxruntime does."""
    rows = np.atleast_2d(x)
    check_unsigned_indices(indices, rows.shape[-1])
    return rows[..., indices.ravel()]


@operators.register("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int] = ()) -> Array:
    """Each input is cut, or padded with zeros, to its stated width."""
    same_size(len(inputs), len(inputdimensions), "the numbers of inputs and of inputdimensions")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = feature_rows(x.reshape(len(x), -1) if x.ndim > 2 else x)[:, :width]
        parts.append(np.pad(rows, [(0, 0), (0, width - rows.shape[1])]))
    return np.hstack(parts)


@operators.register("Binarizer", domain=ML)
def binarizer(x: Array, *, threshold: float) -> Array:
    return x > threshold


@operators.register("Imputer", domain=ML)
def imputer(
    x: Array,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
) -> Array:
    if x.dtype.kind != "f":
        return np.where(x == replaced_value_int64, _per_feature("imputed_value_int64s", imputed_value_int64s, x), x)
    is_missing = np.isnan(x) if np.isnan(replaced_value_float) else x == replaced_value_float
    return np.where(is_missing, _per_feature("imputed_value_floats", imputed_value_floats, x), x)


@operators.register("Scaler", domain=ML)
def scaler(x: Array, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Array:
    values = x if x.dtype == np.float64 else x.astype(np.float32)
    return np.asarray((values - _per_feature("offset", offset, values)) * _per_feature("scale", scale, values))


def _per_feature(name: str, values: Sequence[float], x: Array) -> Array:
    if (len(values),) not in ((1,), x.shape[-1:]):
        raise ValueError(f"{name} must have one value, or one for each feature, not {len(values)}")
    return np.array(values, x.dtype).squeeze()


@operators.register("Normalizer", domain=ML)
def normalizer(x: Array, *, norm: str) -> Array:
    rows = feature_rows(x)
    if one_of("norm", norm, "MAX", "L1", "L2") == "MAX":
        divisors = rows.max(axis=1, keepdims=True, initial=-np.inf)
    else:
        divisors = np.linalg.norm(rows, 1 if norm == "L1" else 2, axis=1, keepdims=True)
    return np.reshape(rows / np.where(divisors == 0, 1, divisors), x.shape)
