"""The border with code of the user's: it cannot change a run's arrays, and what it returns is checked."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnx_gpu.ir.types import STRING


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view


def checked_results(returned: object, dtypes: Sequence[np.dtype[Any]]) -> tuple[NDArray[Any], ...]:
    """Copies, since the code may keep its arrays and write to them again. Raises ValueError for wrong ones."""
    results = returned if isinstance(returned, tuple | list) else (returned,)
    if len(results) != len(dtypes):
        raise ValueError(f"it returned {len(results)} values for {len(dtypes)} outputs")
    return tuple(_checked(position, *each) for position, each in enumerate(zip(results, dtypes, strict=True)))


def _checked(position: int, result: object, dtype: np.dtype[Any]) -> NDArray[Any]:
    if not isinstance(result, np.ndarray | np.generic):
        raise ValueError(f"it returned {type(result).__name__} for output {position}, not a numpy array")
    if result.dtype != dtype and not (dtype == STRING and result.dtype.kind in "UT"):
        raise ValueError(f"it returned {result.dtype} for output {position}, which is {dtype}")
    array = np.array(result, dtype, order="C")
    if dtype == STRING and not all(isinstance(item, str) for item in array.flat):
        raise ValueError(f"it returned objects other than str for output {position}")
    return array
