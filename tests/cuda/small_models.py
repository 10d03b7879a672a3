"""Small models with the structure of real ones, spelt as exporters spell them."""

import numpy as np

from tests.support import parse_model, random_array

WIDTH, HEADS, VOCABULARY = 32, 4, 50
_TYPE_NAMES = {"float32": "float", "float16": "float16", "bfloat16": "bfloat16"}


def _weights(dtype, scale=0.2, **shapes):
    return {
        name: (random_array(shape, seed=seed) * scale).astype(dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def _layer_norm(x, y):
    return f"""
        {y}_mean = ReduceMean <axes = [-1]> ({x})
        {y}_centered = Sub ({x}, {y}_mean)
        {y}_squares = Pow ({y}_centered, two)
        {y}_variance = ReduceMean <axes = [-1]> ({y}_squares)
        {y}_padded = Add ({y}_variance, epsilon)
        {y}_deviation = Sqrt ({y}_padded)
        {y}_unit = Div ({y}_centered, {y}_deviation)
        {y}_scaled = Mul ({y}_unit, gain)
        {y} = Add ({y}_scaled, shift)"""


def _heads(name, perm):
    return f"""
        {name}_product = MatMul (h, w{name})
        {name}_biased = Add (shift, {name}_product)
        {name}_split = Reshape ({name}_biased, split_shape)
        {name} = Transpose <perm = {perm}> ({name}_split)"""


def encoder(dtype=np.float32):
    """One transformer layer, with its shape arithmetic and its norms and GELU spelt out."""
    element = _TYPE_NAMES[np.dtype(dtype).name]
    square = (WIDTH, WIDTH)
    numbers = {"one": 1, "two": 2, "half": 0.5, "root2": 2**0.5, "epsilon": 1e-3, "root_size": 8**0.5, "low": -1e4}
    return parse_model(
        f"""
        encoder (int64[batch, length] ids, int64[batch, length] mask) => ({element}[batch, length, {WIDTH}] y) {{
            sizes = Shape (ids)
            length = Gather (sizes, second)
            positions = Slice (places, zero, length)
            words = Gather (table, ids)
            embedded = Add (words, positions)
            {_layer_norm("embedded", "h")}
            split_shape = Concat <axis = 0> (sizes, head_sizes)
            {_heads("q", [0, 2, 1, 3])} {_heads("k", [0, 2, 3, 1])} {_heads("v", [0, 2, 1, 3])}
            mask4 = Unsqueeze (mask, middle)
            kept = CastLike (mask4, one)
            dropped = Sub (one, kept)
            penalty = Mul (dropped, low)
            raw = MatMul (q, k)
            scaled = Div (raw, root_size)
            scores = Add (scaled, penalty)
            weights = Softmax <axis = -1> (scores)
            mixed = MatMul (weights, v)
            back = Transpose <perm = [0, 2, 1, 3]> (mixed)
            joined_shape = Shape (h)
            joined = Reshape (back, joined_shape)
            attended = Add (joined, h)
            {_layer_norm("attended", "g")}
            up = MatMul (g, wup)
            reduced = Div (up, root2)
            error = Erf (reduced)
            gate = Add (error, one)
            gated = Mul (up, gate)
            active = Mul (gated, half)
            down = MatMul (active, wdown)
            total = Add (down, g)
            {_layer_norm("total", "y")}
        }}""",
        opset=17,
        **_weights(dtype, table=(VOCABULARY, WIDTH), places=(512, WIDTH), gain=(WIDTH,), shift=(WIDTH,)),
        **_weights(dtype, wq=square, wk=square, wv=square, wup=(WIDTH, 64), wdown=(64, WIDTH)),
        **{name: np.array(value, dtype) for name, value in numbers.items()},
        zero=[0],
        second=[1],
        middle=[1, 2],
        head_sizes=[HEADS, WIDTH // HEADS],
    )


def encoder_feed(batch, length, seed=0):
    mask = np.ones((batch, length), np.int64)
    mask[1:, length // 2 + 1 :] = 0
    return {"ids": np.random.default_rng(seed).integers(0, VOCABULARY, (batch, length)), "mask": mask}


def residual_network(dtype=np.float32):
    element = _TYPE_NAMES[np.dtype(dtype).name]
    return parse_model(
        f"""
        network ({element}[batch, 3, height, width] image) => ({element}[batch, 5] scores) {{
            stem = Conv <pads = [1, 1, 1, 1]> (image, w0)
            normal = BatchNormalization (stem, gain, shift, mean, variance)
            active = Relu (normal)
            pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (active)
            first = Conv <pads = [1, 1, 1, 1]> (pooled, w1, shift)
            inner = Relu (first)
            second = Conv (inner, w2)
            joined = Add (pooled, second)
            block = Relu (joined)
            means = GlobalAveragePool (block)
            features = Flatten (means)
            scores = Gemm <transB = 1> (features, w3, bias)
        }}""",
        opset=22,
        **_weights(dtype, w0=(8, 3, 3, 3), w1=(8, 8, 3, 3), w2=(8, 8, 1, 1), w3=(5, 8), bias=(5,)),
        **_weights(dtype, scale=1, gain=(8,), shift=(8,), mean=(8,)),
        variance=np.linspace(0.5, 2, 8).astype(dtype),
    )


def image_feed(batch, height=10, width=12, dtype=np.float32, seed=0):
    return {"image": random_array((batch, 3, height, width), dtype, seed)}


def cuda_part(session):
    (part,) = session.explain()["parts"]
    return part


def launch_names(session):
    return [launch["name"] for launch in cuda_part(session)["launches"]]


def _rotated(name):
    return f"""
        {name}_low, {name}_high = Split <axis = 3, num_outputs = 2> ({name}_heads)
        {name}_minus = Neg ({name}_high)
        {name}_turned = Concat <axis = 3> ({name}_minus, {name}_low)
        {name}_along = Mul ({name}_heads, cos)
        {name}_across = Mul ({name}_turned, sin)
        {name} = Add ({name}_along, {name}_across)"""


def _projected(name):
    return f"""
        {name}_flat = MatMul (h, w{name})
        {name}_split = Reshape ({name}_flat, split_shape)
        {name}_heads = Transpose <perm = [0, 2, 1, 3]> ({name}_split)"""


def _repeated(name, present):
    return f"""
        {name}_once = Unsqueeze ({present}, third)
        {name}_twice = Expand ({name}_once, twice)
        {name}_all = Reshape ({name}_twice, all_heads)"""


def decoder():
    """One layer in Llama's style, whose cache grows by concatenation. Two heads share each key head."""
    size, cache = WIDTH // HEADS, f"float[batch, {HEADS // 2}, past, {WIDTH // HEADS}]"
    return parse_model(
        f"""
        decoder (int64[batch, length] ids, int64[batch, total] mask, {cache} past_k, {cache} past_v)
            => (logits, present_k, present_v) {{
            x = Gather (table, ids)
            h = RMSNormalization (x, gain)
            start = Shape <start = 2, end = 3> (past_k)
            end = Shape <start = 1> (mask)
            angles = Slice (all_angles, start, end)
            cos = Cos (angles)
            sin = Sin (angles)
            {_projected("q")} {_projected("k")} {_projected("v")} {_rotated("q")} {_rotated("k")}
            present_k = Concat <axis = 2> (past_k, k)
            present_v = Concat <axis = 2> (past_v, v_heads)
            {_repeated("k", "present_k")} {_repeated("v", "present_v")}
            kt = Transpose <perm = [0, 1, 3, 2]> (k_all)
            raw = MatMul (q, kt)
            mask4 = Unsqueeze (mask, middle)
            kept = Cast <to = 9> (mask4)
            scores = Where (kept, raw, lowest)
            weights = Softmax (scores)
            mixed = MatMul (weights, v_all)
            back = Transpose <perm = [0, 2, 1, 3]> (mixed)
            joined = Reshape (back, joined_shape)
            logits = MatMul (joined, wout)
        }}""",
        opset=23,
        **_weights(np.float32, table=(VOCABULARY, WIDTH), gain=(WIDTH,), wout=(WIDTH, VOCABULARY)),
        **_weights(np.float32, 0.5, wq=(WIDTH, WIDTH), wk=(WIDTH, WIDTH // 2), wv=(WIDTH, WIDTH // 2)),
        all_angles=random_array((1024, size)),
        lowest=np.finfo(np.float32).min,
        split_shape=[0, 0, -1, size],
        twice=[1, 1, 2, 1, 1],
        all_heads=[0, HEADS, -1, size],
        joined_shape=[0, 0, WIDTH],
        third=[2],
        middle=[1, 2],
    )
