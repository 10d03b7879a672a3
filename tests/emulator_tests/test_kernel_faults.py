"""Faults planted in kernels and their launches are caught and named."""

import numpy as np
import pytest

from onnx_gpu.device.stream import Stream
from onnx_gpu.device.tensor import DeviceTensor
from onnx_gpu.errors import OnnxGpuError
from onnx_gpu.providers.cuda.launch import Region
from tests.emulator import EmulatorFault, UnsupportedPtx
from tests.emulator_tests.harness import ADD_ONE, TENSOR_CORE_MATMUL, Written, add_one, floats, load, record, run

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("emulator")]

# 128 threads, numbered `t`, with tensors of `n` = 100 floats.
PLANTED = {
    "read before the barrier": (
        "__shared__ float s[128]; s[t] = t; if (t < n && t) y[t] = s[t - 1];",
        "race in shared memory: read after a write",
    ),
    "broadcast without a barrier": (
        "__shared__ float s; if (t == 0) s = x[0]; if (t < n) y[t] = s;",
        "race in shared memory: read after a write by thread 0",
    ),
    "reuse without a barrier": (
        "__shared__ volatile float s[128]; s[t] = t; __syncthreads(); y[t % n] = s[min(t + 1, 127)]; s[t] = 0;",
        "race in shared memory: write after a read",
    ),
    "two writers": ("__shared__ volatile int s; s = t;", "race in shared memory: write after a write"),
    "a warp barrier between warps": (
        "__shared__ float s[128]; s[t] = t; __syncwarp(); y[t % n] = s[t % 32];",
        "race in shared memory",
    ),
    "uninitialised shared memory, hidden by fmaxf": (
        "__shared__ float s[128]; if (t < n) s[t] = -9; __syncthreads(); if (t < n) y[t] = fmaxf(x[t], s[127 - t]);",
        "uninitialised shared memory",
    ),
    "overrun into the next shared array": (
        "__shared__ float a[128], b[128]; a[t] = b[t] = x[0]; __syncthreads(); y[t % n] = (a + n % 71)[t] + b[t ^ 1];",
        "out-of-bounds read of shared memory",
    ),
    "no dynamic shared memory": ("extern __shared__ float s[]; s[t] = 1;", "out-of-bounds write of shared memory"),
    "overrun of a local array": (
        "float a[16]; for (int j = 0; j < 16; j++) a[j] = x[j]; y[t % n] = a[t % (n - 83)];",
        "out-of-bounds 4-byte read",
    ),
    "write into the padding": ("if (t <= n) y[t] = 1;", "out-of-bounds 4-byte write .* byte 400 of the 400-byte"),
    "harmless read past the end": ("if (t <= n) y[t % n] = fmaxf(x[t], 0);", "out-of-bounds 4-byte read"),
    "read before the start": ("if (t < n) y[t] = x[t - 1];", "out-of-bounds 4-byte read .* byte -4 of"),
    "vector across the end": ("if (t < 13) y[t] = ((const double2 *)x)[2 * t + 1].x;", "out-of-bounds"),
    "index past 2^31": ("int i = (u32)n * 21474837u; y[i] = 1;", "out-of-bounds"),
    "write to an input": ("if (t < n) ((float *)x)[t] = 1;", "write of a region not declared for it"),
    "read of an output": ("if (t < n) y[t] += 1;", "read of a region not declared for it"),
    "misaligned vector": ("if (t == 0) *(float4 *)y = *(const float4 *)(x + n % 3);", "misaligned 16-byte read"),
    "barrier after an early return": ("if (t >= n) return; __syncthreads(); y[t] = 1;", "deadlock: 100 threads wait"),
    "barriers in both branches": (
        "if (t < n) { y[t] = x[t]; __syncthreads(); y[t] = x[0]; } else __syncthreads();",
        "divergent barrier",
    ),
    "shuffle with exited lanes": ("if (t >= n) return; y[t] = __shfl_xor_sync(~0u, x[t], 1);", "4 in a warp operation"),
    "shuffle from outside the mask": ("if (t < 16) y[t] = __shfl_xor_sync(0xffff, x[t], 16);", "outside the mask"),
    "trap": ("if (t == n) __trap();", "trap, in thread 100 of block 0"),
}


def run_body(body: str) -> None:
    y, x = floats(100), floats(100)
    text = f"KERNEL probe(float *y, const float *x, int n) {{ int t = threadIdx.x;\n{body}\n}}"
    run(record(text, Written(y), x, np.int32(100)))


@pytest.mark.parametrize("name", PLANTED)
def test_planted_fault(name):
    body, message = PLANTED[name]
    with pytest.raises(EmulatorFault, match=f"^probe: .*{message}"):
        run_body(body)


def test_the_product_cannot_mistake_a_fault_for_a_reason_to_fall_back():
    assert not issubclass(EmulatorFault, RuntimeError | OnnxGpuError)


def test_overrun_into_the_next_slot_of_a_slab():
    slab, x = floats(128, 7), floats(128)
    first_slot = slab.view([64])
    with pytest.raises(EmulatorFault, match=r"out-of-bounds 4-byte write .* byte 256 of the 256-byte region"):
        run(add_one(first_slot, x, 65))
    np.testing.assert_array_equal(slab.numpy()[64:], 7)


def test_what_one_launch_allows_is_forgotten_by_the_next():
    y, x = floats(100), floats(100)
    run(add_one(y, x))
    with pytest.raises(EmulatorFault, match="out-of-bounds"):
        run(add_one(y.view([50]), x, 100))


def test_regions_may_be_empty_overlap_or_repeat():
    x = floats(100, 1)
    in_place = add_one(x, x)
    run(in_place._replace(regions=(Region(0, 0, True, True), Region(x.ptr, 8, True, False), *2 * in_place.regions)))
    np.testing.assert_array_equal(x.numpy(), 2)


def test_a_kernel_without_a_record_is_held_to_live_memory():
    y, x, stream = floats(100), floats(100), Stream()
    add_one(y, x).issue(stream)
    stream.synchronize()
    np.testing.assert_array_equal(y.numpy(), 1)
    add_one(y, x, 101).issue(stream)
    with pytest.raises(EmulatorFault, match="out-of-bounds"):
        stream.synchronize()


def test_missing_wait_for_an_asynchronous_copy():
    c, a = DeviceTensor.empty((32, 32), np.float32), DeviceTensor.from_numpy(np.ones((32, 96), np.float16))
    with pytest.raises(EmulatorFault, match="uninitialised shared memory"):
        run(record(TENSOR_CORE_MATMUL.replace("wait_group 1", "wait_group 2"), Written(c), a, a, np.int32(96)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            'int v; asm("vabsdiff4.s32.s32.s32 %0, %1, %1, %1;" : "=r"(v) : "r"(t)); y[0] = v;',
            "does not know vabsdiff4",
        ),
        ('int v; asm("add.sat.s32 %0, %1, %1;" : "=r"(v) : "r"(t)); y[0] = v;', "does not know add.sat.s32"),
        ("y[0] = clock();", "unknown operand %clock"),
        ('printf("%d", t);', "cannot call vprintf"),
    ],
)
def test_unknown_ptx_is_refused(body, message):
    with pytest.raises(UnsupportedPtx, match=f"^probe: .*{message}"):
        run_body(body)


POINTER = np.uint64(0)


@pytest.mark.parametrize(
    ("grid", "block", "arguments", "message"),
    [
        ((0,), (32,), (POINTER, POINTER, np.int32(0)), "invalid grid"),
        ((1, 65536), (32,), (POINTER, POINTER, np.int32(0)), "invalid grid"),
        ((1,), (1025,), (POINTER, POINTER, np.int32(0)), "invalid block"),
        ((1,), (65,), (POINTER, POINTER, np.int32(0)), "its bound is 64 threads"),
        (1, (32,), (POINTER, POINTER, np.int32(0)), "is a tuple"),
        ((1,), (32,), (POINTER, POINTER), "takes 3 arguments"),
        ((1,), (32,), (POINTER, POINTER, np.int64(0)), "argument 2 is a int64 of 8 bytes"),
        ((1,), (32,), (POINTER, POINTER, np.float32(0)), "argument 2 is a float32"),
        ((1,), (32,), (POINTER, POINTER, 0), "not a numpy scalar"),
    ],
)
def test_bad_launch(grid, block, arguments, message):
    kernel = load(ADD_ONE.replace("KERNEL", "KERNEL __launch_bounds__(64)"))
    with pytest.raises(EmulatorFault, match=f"^probe: .*{message}"):
        kernel(grid, block, arguments, shared_mem=0, stream=Stream())
