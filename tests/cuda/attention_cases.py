"""Problems for the fused attention kernels, and their answers in float64."""

import ml_dtypes
import numpy as np

from tests.support import BFLOAT16, CUDA, node_model, open_session, random_array

# The element type, and whether TF32 is allowed.
VARIANTS = {
    "float16": (np.float16, 0),
    "bfloat16": (BFLOAT16, 0),
    "tf32": (np.float32, 1),
    "strict": (np.float32, 0),
}


def operands(variant, batch, heads, kv_heads, queries, keys, head_size, value_size=None):
    shapes = (heads, queries, head_size), (kv_heads, keys, head_size), (kv_heads, keys, value_size or head_size)
    return [random_array((batch, *shape), VARIANTS[variant][0], seed) for seed, shape in enumerate(shapes)]


def expected(q, k, v, mask=None, lengths=None, *, is_causal=0, left_window_size=-1, right_window_size=-1, softcap=0.0):
    """Attention as ONNX defines it. Also the same average of the values' magnitudes, which scales rounding errors."""
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], axis=1) for x in (q, k, v))
    key, position = np.arange(k.shape[2]), np.arange(q.shape[2])[:, None]
    visible = np.True_
    if lengths is not None:
        ends = np.reshape(lengths, (-1, 1, 1, 1))
        visible, position, v = key < ends, position + ends - q.shape[2], np.where(key[:, None] < ends, v, 0)
    if left_window_size >= 0:
        visible = visible & (key >= position - left_window_size)
    if is_causal or right_window_size >= 0:
        visible = visible & (key <= position + max(right_window_size, 0))
    logits = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])
    logits = softcap * np.tanh(logits / softcap) if softcap else logits
    if mask is not None:
        logits = logits + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64))
    logits = np.where(visible, logits, -np.inf)
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max(3, keepdims=True))
    weights = np.where((logits == -np.inf).all(3, keepdims=True), 0, weights / weights.sum(3, keepdims=True))
    return weights @ v, weights @ np.abs(v)


def assert_accurate(variant, got, wanted, magnitudes):
    """16-bit types round the weights and the result, by half a unit each. TF32 also rounds the queries and keys."""
    dtype = VARIANTS[variant][0]
    bound = {"strict": 4e-6, "tf32": 2.0**-9}.get(variant, float(ml_dtypes.finfo(dtype).eps))
    assert (got.dtype, got.shape) == (dtype, wanted.shape)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
    errors = np.abs(got.astype(np.float64) - wanted) / np.maximum(magnitudes, 1e-30)
    assert np.nanmax(errors) <= bound


def attention_model(q, k, v, mask=None, lengths=None, **attributes):
    """The batch and the lengths of the sequences are dynamic, as in an exported model."""
    inputs = [q, k, v, mask] + ([] if lengths is None else [None, None, np.int64(lengths)])
    model, feed = node_model("Attention", inputs, opset=25, **attributes)
    names = {"in0": ("batch", None, "queries"), "in6": ("batch",)} | dict.fromkeys(
        ("in1", "in2"), ("batch", None, "keys")
    )
    for value in model.graph.input:
        for axis, name in zip(value.type.tensor_type.shape.dim, names.get(value.name, ()), strict=False):
            if name:
                axis.dim_param = name
    return model, feed


def run_attention(variant, *inputs, **attributes):
    """The result, and the session."""
    model, feed = attention_model(*inputs, **attributes)
    session = open_session(model, CUDA, use_tf32=VARIANTS[variant][1])
    return session.run(None, feed)[0], session


def check(variant, *inputs, **attributes):
    got, session = run_attention(variant, *inputs, **attributes)
    assert_accurate(variant, got, *expected(*inputs, **attributes))
    assert attention_source(session)
    return session


def attention_source(session):
    """The text of the one kernel that reads the keys."""
    kernels = session._executor.stages[0].compiled._statistics.kernels
    (source,) = (each for each in kernels if each.name in ("attention_kernel", "split_attention_kernel"))
    return source.text


def launch_names(session):
    return [launch["name"] for launch in session.explain()["parts"][0]["launches"]]
