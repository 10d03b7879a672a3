"""Heads over 256 in 16 bits, whose values the blocks take in slices."""

import pytest

from onnx_gpu.device.device import get_device
from tests.cuda.attention_cases import assert_accurate, check, expected, launch_names, operands, run_attention
from tests.cuda.preferences import prefer

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("variant", "rows", "head_size", "value_size"),
    [("float16", 64, 512, 512), ("float16", 16, 264, 328), ("bfloat16", 64, 40, 301), ("float16", 16, 290, 24)],
)
def test_a_large_head_is_one_kernel(variant, rows, head_size, value_size, monkeypatch):
    if get_device().properties.shared_bytes < 160 << 10:
        pytest.skip("this GPU lacks the shared memory")
    prefer(monkeypatch, f"flash_{rows}_rows")
    session = check(variant, *operands(variant, 1, 2, 1, 37, 83, head_size, value_size), None, [80], is_causal=1)
    (launch,) = session.explain()["parts"][0]["launches"]
    assert launch["tensor_cores"] and launch["candidates"][0] == f"flash_{rows}_rows"


@pytest.mark.parametrize(
    ("variant", "queries", "size"), [("float16", 1, 512), ("float16", 20, 520), ("strict", 20, 264)]
)
def test_any_other_large_head_is_unfused(variant, queries, size):
    inputs = operands(variant, 1, 1, 1, queries, 30, size)
    got, session = run_attention(variant, *inputs)
    assert_accurate(variant, got, *expected(*inputs))
    assert "attention_kernel" not in launch_names(session)
