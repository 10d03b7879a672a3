"""com.microsoft's Tokenizer, beside onnxruntime."""

import numpy as np
import pytest

from tests.support import CPU, assert_same, node_model, open_session, run_onnxruntime

pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("texts", [["Élan, a b;; 42 go_on ", "", "x"], [["one two"], [";"]], ["", ""]], ids=repr)
@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 1},
        {"tokenexp": "([a-z])+", "mincharnum": 2},
        {"separators": [" ", "(;|,)"], "mincharnum": 1},
        {"separators": [" "], "mincharnum": 3},
        {"separators": [""], "mincharnum": 1},
    ],
    ids=repr,
)
def test_tokens(texts, mark, rule):
    inputs = [np.array(texts, object)]
    model, feed = node_model("Tokenizer", inputs, domain="com.microsoft", opset=1, mark=mark, pad_value="#", **rule)
    assert_same(open_session(model, CPU).run(None, feed), run_onnxruntime(model, feed))
