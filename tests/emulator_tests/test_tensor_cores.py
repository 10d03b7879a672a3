"""Each form of `mma`, on fragments that the host lays out by the PTX manual's tables, so no `ldmatrix` can cancel a
mistake. CUTLASS's `mma_traits_sm80.hpp` gives the same layouts."""

import numpy as np
import pytest

from onnx_gpu.device.device import get_device
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.providers.cuda.codegen.kernel_text import headers_text
from tests.emulator_tests.harness import Written, record, run
from tests.support import BFLOAT16

pytestmark = pytest.mark.cuda

GROUP, MEMBER = np.divmod(np.arange(32), 4)

# For each element of a lane's fragment, in order: its row and its column.
SUMS = [(GROUP + down, 2 * MEMBER + right) for down in (0, 8) for right in (0, 1)]
A_OF_16 = SUMS + [(row, column + 8) for row, column in SUMS]
B_OF_16 = [(2 * MEMBER + down, GROUP) for down in (0, 1, 8, 9)]
A_OF_TF32 = [(GROUP, MEMBER), (GROUP + 8, MEMBER), (GROUP, MEMBER + 4), (GROUP + 8, MEMBER + 4)]
B_OF_TF32 = [(MEMBER, GROUP), (MEMBER + 4, GROUP)]

# The depth, the PTX type, its numpy type, the layouts of A and B, and the first architecture with the form.
FORMS = {
    "f16": (16, "f16", np.float16, A_OF_16, B_OF_16, 80),
    "bf16": (16, "bf16", BFLOAT16, A_OF_16, B_OF_16, 80),
    "f16 of Turing": (8, "f16", np.float16, A_OF_16[:4], B_OF_16[:2], 75),
    "tf32": (8, "tf32", np.float32, A_OF_TF32, B_OF_TF32, 80),
}


def needs_architecture(first):
    if get_device().properties.architecture < first:
        pytest.skip(f"needs sm_{first}")


def fragments(matrix, layout):
    return np.stack([matrix[place] for place in layout], axis=1)


@pytest.mark.parametrize("form", FORMS)
def test_mma(form):
    depth, ptx_type, dtype, a_layout, b_layout, first_architecture = FORMS[form]
    needs_architecture(first_architecture)
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-99, 100, shape).astype(np.float32) for shape in ((16, depth), (depth, 8), (16, 8)))
    a_words, b_words = (fragments(x.astype(dtype), at).view(np.uint32) for x, at in ((a, a_layout), (b, b_layout)))
    operands = "{%4,%5,%6,%7}, {%8,%9}" if a_words.shape[1] == 4 else "{%4,%5}, {%8}"
    text = f"""KERNEL probe(float *c, const u32 *a, const u32 *b) {{
      const int n = {b_words.shape[1]};
      c += 4 * threadIdx.x, a += 2 * n * threadIdx.x, b += n * threadIdx.x;
      asm("mma.sync.aligned.m16n8k{depth}.row.col.f32.{ptx_type}.{ptx_type}.f32 "
          "{{%0,%1,%2,%3}}, {operands}, {{%0,%1,%2,%3}};" : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[0]), "r"(a[1]), "r"(a[2 * n - 2]), "r"(a[2 * n - 1]), "r"(b[0]), "r"(b[n - 1]));
    }}"""
    sums, *inputs = map(DeviceTensor.from_numpy, (fragments(c, SUMS), a_words, b_words))
    run(record(text, Written(sums, also_read=True), *inputs, threads=32))
    np.testing.assert_array_equal(sums.numpy(), fragments(a @ b + c, SUMS))


# sums[16, 16] = a[16, depth] b[depth, 16], over two chunks, by the functions that the product's kernels call.
THROUGH_THE_HEADER = """KERNEL probe(float *sums, const uint4 *a, const uint4 *b) {
  __shared__ uint4 left[16][2], right[16][2];
  const int lane = threadIdx.x;
  cp_async(shared_address(&left[lane / 2][lane % 2]), a + lane, true);
  cp_async(shared_address(&right[lane / 2][lane % 2]), b + lane, true);
  cp_async_wait();
  __syncthreads();
  uint32_t rows[4], columns[4];
  ldmatrix(rows, shared_address(&left[lane % 16][lane / 16]));
  LOAD_RIGHT(columns, shared_address(&right[lane % 16][lane / 16]));
  for (int half = 0; half < 2; half++) {
    float tile[4] = {};
    mma<ELEMENT>(tile, rows, columns[FIRST_CHUNK], columns[SECOND_CHUNK]);
    for (int i = 0; i < 4; i++) sums[(lane / 4 + i / 2 * 8) * 16 + half * 8 + lane % 4 * 2 + i % 2] = tile[i];
  }
}"""


@pytest.mark.parametrize(
    ("element", "dtype", "is_b_stored_by_columns"),
    [
        ("Float16", np.float16, True),
        ("Float16", np.float16, False),
        ("BFloat16", BFLOAT16, True),
        ("BFloat16", BFLOAT16, False),
        ("float", np.float32, True),
    ],
)
def test_the_products_own_functions_multiply_exactly(compute, request, element, dtype, is_b_stored_by_columns):
    if element != "Float16":
        needs_architecture(80)
        if request.node.callspec.params["compute"] == "sm_75":
            pytest.skip("Turing has only float16")
    random, depth = np.random.default_rng(0), 32 // np.dtype(dtype).itemsize
    a, b = random.integers(-99, 100, (16, depth)), random.integers(-99, 100, (depth, 16))
    load, first, second = (
        ("ldmatrix", "half", "half + 2")
        if is_b_stored_by_columns
        else ("ldmatrix_transposed", "2 * half", "2 * half + 1")
    )
    choices = {"ELEMENT": element, "LOAD_RIGHT": load, "FIRST_CHUNK": first, "SECOND_CHUNK": second}
    text = "\n".join(
        [
            "using index_t = int;",
            headers_text(("tensor_cores.cuh",)),
            *(f"#define {name} {value}" for name, value in choices.items()),
            THROUGH_THE_HEADER,
        ]
    )
    sums, stored = np.zeros((16, 16), np.float32), (a, b.T if is_b_stored_by_columns else b)
    compute(text, sums, *(np.ascontiguousarray(each, dtype) for each in stored), threads=32)
    np.testing.assert_array_equal(sums, a @ b)


def test_rounding_to_tf32_takes_ties_away_from_zero():
    needs_architecture(80)
    step, nan = 2.0**-10, np.uint32(0x7FFFFFFF).view(np.float32)
    given = np.float32([1 + step / 4, 1 + step / 2, -1 - step / 2, 1 + step * 1.25, 2 - step / 4, -np.inf, nan])
    text = """KERNEL probe(u32 *y, const float *x) {
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y[threadIdx.x]) : "f"(x[threadIdx.x]));
    }"""
    y, x = DeviceTensor.empty(given.shape, np.float32), DeviceTensor.from_numpy(given)
    run(record(text, Written(y), x, threads=len(given)))
    np.testing.assert_array_equal(y.numpy(), [1, 1 + step, -1 - step, 1 + step, 2, -np.inf, np.nan])
