"""What a real model may cost on the CUDA provider, in counts that do not depend on the machine."""

import numpy as np
import pytest

from tests.emulator import install
from tests.models.catalog import model_path, read_feeds
from tests.support import CUDA, open_session

pytestmark = [pytest.mark.full, pytest.mark.cuda]

# Those whose shapes do not depend on their data, so that one plan covers a whole run.
PLANNED_WHOLE = [
    *["minilm", "minilm_fp16", "bert_dynamo", "bert_ts", "distilgpt2_dynamo", "magika"],
    *["vit_dynamo", "resnet50_dynamo", "ocr6_det", "ocr6_rec", "ocr_cls"],
]


@pytest.fixture(autouse=True)
def skip_emulated_arithmetic(gpu):
    if gpu:
        install(count_only=True)
    yield
    if gpu:
        install(count_only=False)


def only_part(session, feed):
    (part,) = session.explain(feed)["parts"]
    return part


@pytest.mark.parametrize("name", PLANNED_WHOLE)
def test_the_slab_is_little_more_than_the_live_bytes(name):
    session = open_session(model_path(name), CUDA)
    for feed in read_feeds(name):
        memory = only_part(session, feed)["memory"]
        assert 0 < memory["peak_live_bytes"] <= memory["slab_bytes"] <= 1.15 * memory["peak_live_bytes"]


@pytest.mark.parametrize(("name", "most_launches"), [("minilm", 100), ("resnet50_dynamo", 60)])
def test_from_the_third_run_a_run_is_one_submission_of_few_launches(emulator, name, most_launches):
    session = open_session(model_path(name), CUDA)
    for feed in read_feeds(name):
        for _ in range(2):
            session.run(None, feed)
        for _ in range(2):
            launches, submissions = emulator.launches, emulator.submissions
            session.run(None, feed)
            assert emulator.submissions - submissions == 1
            assert 0 < emulator.launches - launches <= most_launches


def test_new_lengths_rarely_lower_or_compile():
    session = open_session(model_path("minilm"), CUDA)
    feed = read_feeds("minilm")[0]
    batch, length = feed["input_ids"].shape
    before = only_part(session, feed)
    for other in [each for each in range(2, 33) if each != length]:
        after = only_part(session, {name: np.resize(array, (batch, other)) for name, array in feed.items()})
    assert after["bindings"] - before["bindings"] == 30
    assert after["lowerings"] - before["lowerings"] <= 3
    assert after["kernels"] - before["kernels"] <= 6
