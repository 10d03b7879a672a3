"""Runs a model on made-up inputs, so that its first request does not wait for kernels to compile."""

import logging

import numpy as np

from onnx_gpu.errors import Fail, InvalidArgument
from onnx_gpu.serve.signature import Signature
from onnx_gpu.serve.time_limit import TimeLimit
from onnx_gpu.serve.worker import why_not_batched
from onnx_gpu.session.inference_session import InferenceSession
from onnx_gpu.tools.random_inputs import make_random_inputs

logger = logging.getLogger("onnx_gpu.serve")


def warm_up(title: str, session: InferenceSession, signature: Signature, limit_seconds: float) -> None:
    """Made-up inputs do not suit every model, so a run that rejects them, or never ends, is only a warning."""
    options, names = TimeLimit(limit_seconds), list(signature.outputs)
    problem = None
    try:
        feed = make_random_inputs(session.get_inputs(), [])
        # The second run captures a graph. A single row often gets a plan of its own, so a batch needs one more.
        for rows in (1, 1, 2) if signature.max_batch_size > 1 else (1, 1):
            batch = {name: np.concatenate([array[:1]] * rows) for name, array in feed.items()} if rows > 1 else feed
            results = session.run(names, batch, options)
            if signature.max_batch_size:
                problem = problem or why_not_batched(names, results, rows)
    except (InvalidArgument, Fail) as error:
        cause = f"it took over {limit_seconds:g} s" if options.terminate else error.reason
        logger.warning("%s was not warmed up, so its first requests may be slow: %s", title, cause)
    if problem:
        raise InvalidArgument(f"max_batch_size does not suit this model, since {problem}")
