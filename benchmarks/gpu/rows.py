"""What is measured. To add a model, give it rows here and a recipe in `torch_models.py`."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    dtype: str
    allow_tf32: bool
    # The largest relative error that passes: the norm of an output's difference from float32 on the CPU, over its norm.
    tolerance: float


PRECISIONS = {
    "fp16": Precision("float16", allow_tf32=False, tolerance=1e-2),
    "tf32": Precision("float32", allow_tf32=True, tolerance=1e-2),
}


@dataclass(frozen=True)
class Row:
    model: str
    precision_name: str
    batch: int

    @property
    def name(self) -> str:
        return f"{self.model}-{self.precision_name}-b{self.batch}"

    @property
    def precision(self) -> Precision:
        return PRECISIONS[self.precision_name]


ROWS = {
    row.name: row
    for row in [
        Row("resnet50", "fp16", batch=1),
        Row("bert", "fp16", batch=1),
        Row("resnet50", "fp16", batch=64),
        Row("bert", "fp16", batch=64),
        Row("resnet50", "tf32", batch=1),
        Row("bert", "tf32", batch=1),
    ]
}


def select_rows(patterns: Sequence[str]) -> list[Row]:
    """A pattern is a row's name, a model's name or a glob. With none, all rows are chosen."""
    chosen: dict[Row, None] = {}
    for pattern in patterns or ["*"]:
        found = [row for name, row in ROWS.items() if pattern == row.model or fnmatch.fnmatchcase(name, pattern)]
        if not found:
            raise ValueError(f"there is no row {pattern!r}; the rows are {', '.join(ROWS)}")
        chosen |= dict.fromkeys(found)
    return list(chosen)
