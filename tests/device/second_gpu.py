"""`python -m tests.device.second_gpu USE...` uses the second of two emulated GPUs, and fails if that touches the first.

A context lasts as long as its process, so this needs one of its own. Each step has a new thread, which has no context.
"""

import asyncio
import contextlib
import gc
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import onnx_gpu
from onnx_gpu import DeviceTensor, OrtValue, Stream
from tests.device import lifetimes
from tests.emulator import install
from tests.support import CUDA, open_session

gpu = install(device_count=2)
X = np.ones((3, lifetimes.WIDTH), np.float32)


def step(call, *arguments, **options):
    def checked():
        result = call(*arguments, **options)
        assert gpu.contexts <= {1}, f"{call} made a context on GPU 0"
        assert gpu.thread.bound_device is None, f"{call} left GPU 1 current"
        return result

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(checked).result()


def drop(*things):
    """Each of them is a list that holds the last reference."""
    for each in things:
        step(each.clear)
    step(gc.collect)


def inventory():
    assert len(step(onnx_gpu.devices)) == 2
    assert CUDA in step(onnx_gpu.get_available_providers)
    step(onnx_gpu.get_arena(0).stats)
    assert not gpu.contexts


def foreign_arrays():
    """First among the uses of a GPU, so that only the other library has a context."""
    from cupy.cuda import runtime

    runtime.setDevice(1)
    interface = {"version": 2, "typestr": "<f4", "data": (runtime.malloc(X.nbytes), False)}
    for shape in (0, 8), X.shape:
        array = SimpleNamespace(__cuda_array_interface__=interface | {"shape": shape})
        assert step(DeviceTensor.from_cuda_array_interface, array).device_id == 1


def streams():
    stream = [step(Stream, 1)]
    events = [step(stream[0].record, timing=is_timed) for is_timed in (True, True, False)]
    step(getattr, events[2], "done")
    step(events[0].elapsed_ms, events[1])
    step(stream[0].wait, events[2])
    step(events[2].synchronize)
    step(stream[0].synchronize)
    drop(events, stream)
    assert gpu.holdings().streams == 0


def tensors():
    stream = step(Stream, 1)
    held = [step(DeviceTensor.from_numpy, X, stream=stream), step(onnx_gpu.pinned_empty, X.shape, X.dtype)]
    held.append(step(held[0].copy, stream=stream))
    held.append(step(DeviceTensor.from_dlpack, step(held[2].__dlpack__)))
    step(getattr, held[2], "__cuda_array_interface__")
    assert step(held[3].numpy, out=held[1]).tolist() == X.tolist()
    drop(held)
    step(onnx_gpu.get_arena(1).stats)
    step(onnx_gpu.get_arena(1).shrink)
    assert gpu.holdings().pinned_bytes == 0


def sessions():
    held, feed = [step(open_session, lifetimes.both_libraries(), CUDA, device_id=1)], lifetimes.both_libraries_feed()
    for options in {}, {}, {"device_outputs": True}, {"device_outputs": True, "stream": step(Stream, 1)}:
        held.append(step(held[0].run, None, feed, **options))
    step(held[-1][0].numpy)
    assert gpu.holdings().graphs
    drop(held)
    assert not gpu.holdings().graphs


def bindings_and_profiles():
    with tempfile.TemporaryDirectory() as folder:
        options = onnx_gpu.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = step(onnx_gpu.InferenceSession, lifetimes.layer(), options, [(CUDA, {"device_id": 1})])
        binding, x = step(session.io_binding), step(OrtValue.ortvalue_from_numpy, X, "cuda", 1)
        step(binding.bind_input, "x", "cuda", 1, X.dtype, X.shape, x.data_ptr())
        step(binding.bind_output, "y", "cuda", 1)
        step(x.update_inplace, X)
        step(binding.synchronize_inputs)
        step(session.run_with_iobinding, binding)
        step(binding.copy_outputs_to_cpu)
        step(session.end_profiling)
        step(session.close)


def doctor():
    from onnx_gpu.cli import main
    from onnx_gpu.cli.doctor import command

    first, *_ = command.families()
    command.families = lambda: [first]
    launches = gpu.launches
    with contextlib.redirect_stdout(sys.stderr):
        assert not step(main.app, ["doctor", "--device", "1"], standalone_mode=False)
    assert gpu.launches > launches


def pinned_memory_before_the_first_run():
    session = step(open_session, lifetimes.layer(), CUDA, device_id=1)
    x = step(onnx_gpu.pinned_empty, X.shape, X.dtype)
    x[...] = X
    step(session.run, None, {"x": x})


def server():
    from tests.serve.support import data_of, scale, serving, store

    async def serve(folder):
        async with serving(store(Path(folder), "m", scale()), provider="cuda", gpus=(1,)) as client:
            assert data_of(await client.infer(np.float32([[1]]))) == [2]
            assert await client.metric("arena_reserved_bytes", gpu="1") > 0
            assert (await client.get("/v2/health/live")).is_success

    with tempfile.TemporaryDirectory() as folder:
        step(asyncio.run, serve(folder))


if __name__ == "__main__":
    for use in sys.argv[1:]:
        globals()[use]()
    step(gc.collect)
    print(sorted(gpu.contexts))
