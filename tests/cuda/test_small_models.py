"""Whole models: their results in each float type, what they fuse into, and what new shapes cost."""

import itertools
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.cuda.small_models import cuda_part, encoder, encoder_feed, image_feed, launch_names, residual_network
from tests.emulator import install
from tests.support import BFLOAT16, CPU, CUDA, assert_same, open_session

pytestmark = pytest.mark.cuda

# The results are of size 1, and pass through some ten roundings to the type.
in_each_float_type = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.dtype(np.float32), 1e-5), (np.dtype(np.float16), 5e-3), (BFLOAT16, 4e-2)], ids=str
)


def check(session, model, feed, tolerance=1e-5):
    want = open_session(model, CPU, optimize=False).run(None, feed)
    assert_same(session.run(None, feed), want, rtol=tolerance, atol=tolerance)


@in_each_float_type
@pytest.mark.parametrize("optimize", [True, False])
def test_encoder(dtype, tolerance, optimize):
    session = open_session(encoder(dtype), CUDA, optimize=optimize)
    for batch, length in (2, 9), (1, 14), (3, 1):
        check(session, encoder(dtype), encoder_feed(batch, length), tolerance)


@in_each_float_type
@pytest.mark.parametrize("optimize", [True, False])
def test_residual_network(dtype, tolerance, optimize):
    session = open_session(residual_network(dtype), CUDA, optimize=optimize)
    for sizes in (2, 10, 12), (1, 7, 5):
        check(session, residual_network(dtype), image_feed(*sizes, dtype), tolerance)


def test_tf32_is_on_by_default_and_costs_little_accuracy():
    session = open_session(encoder(), CUDA, use_tf32=1)
    check(session, encoder(), encoder_feed(2, 9), tolerance=5e-3)


def test_each_norm_and_the_attention_of_an_encoder_is_one_kernel():
    session = open_session(encoder(), CUDA)
    session.run(None, encoder_feed(1, 9))
    assert Counter(launch_names(session)) == {
        "cublaslt_gemm": 3,
        "attention_kernel": 1,
        "row_kernel": 3,
        "map_kernel": 1,
    }


def test_a_convolution_takes_in_its_norm_residual_and_relu():
    session = open_session(residual_network(), CUDA)
    session.run(None, image_feed(2))
    calls = [launch["nodes"] for launch in cuda_part(session)["launches"] if "_kernel" not in launch["name"]]
    assert [len(nodes) for nodes in calls] == [2, 2, 3, 1]
    assert len(launch_names(session)) == 8  # and a layout change, two pools, and the copy out


def test_new_lengths_lower_and_compile_nothing():
    session = open_session(encoder(), CUDA)
    session.run(None, encoder_feed(2, 9))
    before = cuda_part(session)
    for length in 1, 2, 3, 8, 16, 31, 64:
        check(session, encoder(), encoder_feed(3, length))
    after = cuda_part(session)
    assert (after["lowerings"], after["kernels"]) == (before["lowerings"], before["kernels"])


def test_new_image_sizes_lower_nothing():
    session = open_session(residual_network(), CUDA)
    for sizes in (2, 10, 12), (1, 9, 9), (3, 16, 5):
        check(session, residual_network(), image_feed(*sizes))
    assert cuda_part(session)["lowerings"] == 1


@pytest.mark.parametrize("length", [16, 120])
def test_the_slab_is_little_more_than_what_is_alive_and_no_live_buffers_overlap(length):
    session = open_session(encoder(), CUDA)
    session.run(None, encoder_feed(2, 40))
    (part,) = session.explain(encoder_feed(2, length))["parts"]
    assert 0 < part["memory"]["slab_bytes"] <= 1.15 * part["memory"]["peak_live_bytes"]
    times, places = {}, {}
    for time, launch in enumerate(part["launches"]):
        for region in launch["reads"] + launch["writes"]:
            if region["kind"] == "activation":
                times.setdefault(region["name"], []).append(time)
                places[region["name"]] = region["offset"], region["offset"] + region["bytes"]
    for time in range(len(part["launches"])):
        alive = sorted(places[name] for name in places if times[name][0] <= time <= times[name][-1])
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(alive))


@pytest.mark.slow
def test_models_run_on_an_emulated_sm_75_card(emulator):
    """In a process of its own. A T4 has no library support for bfloat16."""
    script = f"import {__name__} as tests_here; tests_here.run_on_sm_75()"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def run_on_sm_75():
    install(architecture=75)
    for dtype, tolerance in (np.dtype(np.float16), 5e-3), (BFLOAT16, 4e-2):
        for model, feed in (encoder(dtype), encoder_feed(2, 9)), (residual_network(dtype), image_feed(2, dtype=dtype)):
            session = open_session(model, CUDA)
            check(session, model, feed, tolerance)
            assert ("simt_gemm_kernel" in launch_names(session)) == (dtype == BFLOAT16)
            assert not cuda_part(session)["fallbacks"]
