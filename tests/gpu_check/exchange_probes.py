"""Tensors exchanged with the real CuPy, PyTorch and JAX. The tests of the device layer use a stand-in for them.

Their compiled code calls the driver itself, so beside the emulator they can only feed arrays that are on the host.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.processes import NotRun
from onnx_gpu import DeviceTensor, Stream
from tests.emulator import installed
from tests.gpu_check.findings import check_each, import_needed
from tests.support import BFLOAT16, CUDA, node_model, open_session, parse_model

_VALUES = np.arange(24, dtype=np.float32).reshape(4, 6) % 7
_DTYPES = [*map(np.dtype, (np.float32, np.float16, np.int32, np.bool_)), BFLOAT16]


@dataclass(frozen=True)
class Library:
    upload: Callable  # a numpy array
    download: Callable
    from_dlpack: Callable
    address_of: Callable
    is_on_gpu: bool = True
    is_writable: bool = True
    from_interface: Callable | None = None
    own_stream: Callable | None = None  # a context that makes a new stream current, and gives its pointer
    transpose: Callable = lambda array: array.T
    increment: Callable = lambda array: array + 1


def cupy_arrays_are_exchanged():
    if installed():
        raise NotRun("CuPy has no arrays without a real GPU")
    import cupy

    @contextlib.contextmanager
    def own_stream():
        with cupy.cuda.Stream(non_blocking=True) as stream:
            yield stream.ptr

    return check_exchange(
        Library(
            cupy.asarray,
            cupy.asnumpy,
            cupy.from_dlpack,
            lambda array: array.data.ptr,
            from_interface=cupy.asarray,
            own_stream=own_stream,
        )
    )


def torch_tensors_are_exchanged():
    torch, device = import_needed("torch"), "cpu" if installed() else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        raise NotRun(f"PyTorch {torch.__version__} sees no GPU")

    @contextlib.contextmanager
    def own_stream():
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            yield stream.cuda_stream

    return check_exchange(
        Library(
            # Through float32, since PyTorch does not know numpy's bfloat16.
            lambda values: torch.from_numpy(values.astype(np.float32)).to(device, getattr(torch, values.dtype.name)),
            lambda tensor: tensor.cpu().float().numpy(),
            torch.from_dlpack,
            torch.Tensor.data_ptr,
            is_on_gpu=device == "cuda",
            from_interface=functools.partial(torch.as_tensor, device=device),
            own_stream=own_stream,
        )
    )


def jax_arrays_are_exchanged():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or it takes most of the GPU from the other probes
    if installed():
        os.environ["JAX_PLATFORMS"] = "cpu"
    jax = import_needed("jax")
    if not installed() and jax.default_backend() != "gpu":
        raise NotRun(f"JAX {jax.__version__} sees no GPU")
    return check_exchange(
        Library(
            jax.numpy.asarray,
            np.asarray,
            jax.numpy.from_dlpack,
            lambda array: array.unsafe_buffer_pointer(),
            is_on_gpu=not installed(),
            is_writable=False,
        )
    )


def check_exchange(library):
    checks = {f"{dtype} feed": functools.partial(_check_feed, dtype=dtype) for dtype in _DTYPES}
    checks |= {"transposed feed": _check_transposed_feed, "unfinished feed": _check_unfinished_feed}
    if not library.is_on_gpu:
        return check_each(checks, lambda check: check(library), "are right, with arrays on the host")

    checks |= {f"{dtype} result": functools.partial(_check_result, dtype=dtype) for dtype in _DTYPES}
    checks |= {"shared feed": _check_shared_feed}
    checks |= {"unfinished result": functools.partial(_check_unfinished_result, adopt=library.from_dlpack)}
    if library.from_interface:
        checks["array interface"] = functools.partial(_check_unfinished_result, adopt=library.from_interface)
    if library.is_writable:
        checks["target"] = _check_target
    if library.own_stream:
        checks |= {f"{name} on its own stream": _on_own_stream(check) for name, check in checks.items()}
        checks["run on its stream"] = _check_run_on_its_stream
    return check_each(checks, lambda check: check(library), "are right")


def _on_own_stream(check):
    def check_there(library):
        with library.own_stream():
            check(library)

    return check_there


def _check_feed(library, dtype):
    values = _VALUES.astype(dtype)
    (result,) = _identity(values).run(None, {"in0": library.upload(values)})
    assert result.dtype == dtype, f"it came back as {result.dtype}"
    _assert_equal(result, values)


def _check_transposed_feed(library):
    (result,) = _identity(_VALUES.T).run(None, {"in0": library.transpose(library.upload(_VALUES))})
    _assert_equal(result, _VALUES.T)


def _check_shared_feed(library):
    array = library.upload(_VALUES)
    assert DeviceTensor.from_dlpack(array).ptr == library.address_of(array), "it was copied"


def _check_result(library, dtype):
    values = _VALUES.astype(dtype)
    (result,) = _identity(values).run(None, {"in0": values}, device_outputs=True)
    array = library.from_dlpack(result)
    assert library.address_of(array) == result.ptr, "it was copied"
    del result
    DeviceTensor.from_numpy(np.zeros_like(values))  # would take its memory, were that not kept for the library
    _assert_equal(library.download(array), values)


def _check_target(library):
    values = _VALUES.ravel()
    target = library.upload(np.zeros_like(values))
    _incrementing().run(None, {"x": values}, out={"y": target})
    _assert_equal(library.download(target), values + 1)


def _check_unfinished_feed(library):
    session, (array, count) = _incrementing(), _start_counting(library)
    _assert_all_are(session.run(None, {"x": array})[0], count + 1)


def _check_unfinished_result(library, adopt):
    session, stream, (size, count) = _incrementing(), Stream(), _backlog()
    source, target = (DeviceTensor.from_numpy(np.zeros(size, np.float32)) for _ in range(2))
    library.download(adopt(source))  # a first use is so slow that the runs would have finished
    for _ in range(count):
        session.run(None, {"x": source}, out={"y": target}, device_outputs=True, stream=stream)
        source, target = target, source
    _assert_all_are(library.download(adopt(source)), count)


def _check_run_on_its_stream(library):
    with library.own_stream() as pointer:
        session, target = _incrementing(), library.upload(np.zeros(_backlog()[0], np.float32))
        array, count = _start_counting(library)
        session.run(None, {"x": array}, out={"y": target}, device_outputs=True, stream=Stream.from_pointer(pointer))
        _assert_all_are(library.download(target), count + 1)


def _backlog():
    """The size of a tensor, and a count of passes over it, that leave a GPU milliseconds behind the host."""
    return (64, 3) if installed() else (1 << 25, 200)


def _start_counting(library):
    size, count = _backlog()
    array = library.upload(np.zeros(size, np.float32))
    for _ in range(count):
        array = library.increment(array)
    return array, count


@functools.cache
def _incrementing():
    """It has already compiled and captured, so that its next run starts at once."""
    session = open_session(parse_model("g (float[N] x) => (y) { y = Add (x, one) }", one=np.float32(1)), CUDA)
    zeros = DeviceTensor.from_numpy(np.zeros(_backlog()[0], np.float32))
    for _ in range(3):
        session.run(None, {"x": zeros})
    return session


def _identity(example):
    return open_session(node_model("Identity", [example])[0], CUDA)


def _assert_equal(got, want):
    np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32), strict=True)


def _assert_all_are(values, count):
    assert values.min() == values.max() == count, f"read too early: from {values.min()} to {values.max()}, not {count}"
