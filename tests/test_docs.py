"""The manual is current, and its examples run."""

import re
from pathlib import Path

import onnx
import pytest

from tests import operator_table
from tests.cuda.small_models import encoder, encoder_feed

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(not onnx.__version__.startswith(operator_table.ONNX_VERSION), reason="made for another onnx")
def test_the_table_of_operators_is_not_stale():
    assert operator_table.PAGE.read_text() == operator_table.render(), "run python -m tests.operator_table"


@pytest.mark.cuda
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/api.md",
        "docs/device-tensors.md",
        "docs/explain.md",
        "docs/migration.md",
        "docs/threads-and-memory.md",
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """A page's examples run in order. They may assume `model.onnx`, and a `feed` for it."""
    monkeypatch.chdir(tmp_path)
    onnx.save(encoder(), "model.onnx")
    names = {"feed": encoder_feed(2, 5)}
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, names)


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
