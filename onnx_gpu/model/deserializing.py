"""Hands protos to onnx-ir, once they are in a form that it reads well."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import onnx
import onnx_ir as ir

from onnx_gpu.errors import InvalidGraph

# onnx-ir logs a bad model's names as they are, escape codes and all. Our own error follows, and quotes them.
_is_ours: ContextVar[bool] = ContextVar("is_ours", default=False)
logging.getLogger(ir.serde.__name__).addFilter(lambda record: not _is_ours.get())


def bodies_of(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """Everything that holds nodes. Each may be edited before the next is asked for."""
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [*model.functions, model.graph]
    pending += [each.g for function in model.functions for each in function.attribute_proto if each.HasField("g")]
    while pending:
        body = pending.pop()
        yield body
        pending += [attribute.g for node in body.node for attribute in node.attribute if attribute.HasField("g")]


@contextmanager
def deserializing(what: str) -> Iterator[None]:
    token = _is_ours.set(True)
    try:
        yield
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, MemoryError):
            raise cause from None
        raise InvalidGraph(f"{what} is malformed: {str(cause)[:500]!r}") from error
    finally:
        _is_ours.reset(token)
