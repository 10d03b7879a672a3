"""Sessions on one GPU hold equal weights once."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnx_gpu import OutOfMemory, get_arena
from tests.cuda.small_models import cuda_part
from tests.support import CUDA, assert_same, open_session, parse_model, random_array

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("idle_device")]

TABLE, OTHER = (random_array((1024, 256), seed=seed) for seed in (1, 2))


def ran(provider_options=None, **tables):
    """A session that has run, of a model that picks a row of each table."""
    nodes = " ".join(f"{name}_row = Gather ({name}, at)" for name in tables)
    model = parse_model(f"g (int64 at) => ({', '.join(f'{name}_row' for name in tables)}) {{ {nodes} }}", **tables)
    session = open_session(model, CUDA, **provider_options or {})
    check(session, *tables.values())
    return session


def check(session, *tables):
    assert_same(session.run(None, {"at": np.array(-2)}), [table[-2] for table in tables], rtol=0, atol=0)


def tables_held(before):
    get_arena().shrink()
    return round((get_arena().stats().in_use_bytes - before) / TABLE.nbytes)  # the rest is working memory


@pytest.fixture
def before():
    gc.collect()
    get_arena().shrink()
    return get_arena().stats().in_use_bytes


def test_equal_weights_are_held_once_under_any_name_until_the_last_session_ends(before):
    first, second = ran(a=TABLE), ran(b=TABLE.copy())
    assert tables_held(before) == 1 and cuda_part(second)["memory"]["weight_bytes"] == TABLE.nbytes
    first.close()
    third = ran(c=TABLE)
    second.close()
    check(third, TABLE)
    assert tables_held(before) == 1
    third.close()
    assert tables_held(before) == 0


def test_only_what_differs_is_uploaded_again(before):
    nearly = OTHER.copy()
    nearly[-2, 7] += 1
    sessions = ran(base=TABLE, adapter=OTHER), ran(base=TABLE, adapter=nearly)
    assert tables_held(before) == 3
    check(sessions[0], TABLE, OTHER)


def test_sessions_that_start_together_share(before):
    with ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(lambda _: ran(a=TABLE), range(4)))
    assert len(sessions) == 4 and tables_held(before) == 1


def test_a_small_model_does_not_keep_a_large_ones_memory(before):
    large, small = ran(a=TABLE, b=np.tile(OTHER, (8, 1))), ran(a=TABLE)
    large.close()
    assert tables_held(before) == 1
    check(small, TABLE)


def test_shared_weights_count_against_each_sessions_limit():
    lender = ran(a=TABLE)
    with pytest.raises(OutOfMemory, match="gpu_mem_limit allows"):
        ran({"gpu_mem_limit": TABLE.nbytes // 2}, a=TABLE)
    check(lender, TABLE)
