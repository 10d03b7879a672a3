"""Models, and ways to look at what is held, for the tests of faults, memory and threads and for the soak."""

import contextlib
import gc
from types import SimpleNamespace

import numpy as np

from onnx_gpu.device import driver
from onnx_gpu.device.device import get_device
from onnx_gpu.device.stream import Work
from tests.support import parse_model, random_array

WIDTH = 8


def layer():
    """A kernel, a product by cuBLASLt and another kernel."""
    return parse_model(
        f"""layer (float[n, {WIDTH}] x) => (y) {{
            a = Tanh (x)  b = MatMul (a, w)  y = Softmax (b)
        }}""",
        w=random_array((WIDTH, WIDTH)),
    )


def layer_feed(rows, seed=0):
    return {"x": random_array((rows, WIDTH), seed=seed)}


def both_libraries():
    """It checks indices too, so a queued run has a fault to be read."""
    return parse_model(
        f"""both (float[n, 4, 3, {WIDTH}] image, int64[k] rows) => (y) {{
            c = Conv <pads = [1, 1, 1, 1]> (image, filters)  g = Gather (c, rows)  y = MatMul (g, w)
        }}""",
        filters=random_array((4, 4, 3, 3)) * np.float32(0.2),
        w=random_array((WIDTH, WIDTH)),
    )


def both_libraries_feed(seed=0):
    return {"image": random_array((2, 4, 3, WIDTH), seed=seed), "rows": np.int64([1, 0])}


def loop():
    """The host drives it: a counter, a body that is a program of its own, and stacked outputs."""
    return parse_model(
        f"""looping (float[n, {WIDTH}] x) => (y, steps) {{
            y, steps = Loop (count, "", x) <body = body (int64 i, bool go, float[n, {WIDTH}] h) => (more, next, step) {{
                more = Less (i, count)  next = Tanh (h)  step = Neg (next)
            }}>
        }}""",
        count=np.int64(2),
    )


def failing_work(stream, fault):
    with get_device(stream.device_id).current():
        return Work(stream, record=SimpleNamespace(words=[1], fault=fault))


def held(emulator, device_id=0):
    """What the driver has handed out, less the pool of spare events, and what is in use in both arenas."""
    device = get_device(device_id)
    in_use = device.arena.stats().in_use_bytes, device.pinned_arena.stats().in_use_bytes
    while device.spare_events:
        driver.destroy_event(device.spare_events.pop())
    return emulator.holdings(), in_use


def settled(emulator):
    gc.collect()
    get_device().arena.relieve()  # also from sessions that earlier tests have left open
    return held(emulator)


@contextlib.contextmanager
def without_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
