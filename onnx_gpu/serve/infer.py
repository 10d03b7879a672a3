"""The infer route. It speaks ASGI directly, since a framework's layers would double the cost of a small request."""

import asyncio
from dataclasses import dataclass
from time import monotonic

from starlette.types import Receive, Scope, Send

from onnx_gpu.serve.bodies import BodyReader, byte_count
from onnx_gpu.serve.gpus import Gpus
from onnx_gpu.serve.job_queue import Job
from onnx_gpu.serve.metrics import ModelStatistics
from onnx_gpu.serve.model import ServedModel
from onnx_gpu.serve.refusal import Refusal, check_token
from onnx_gpu.serve.repository import Repository
from onnx_gpu.serve.settings import logger
from onnx_gpu.serve.watchdog import Watchdog

_JSON_LENGTH = b"inference-header-content-length"
_MAX_BYTES_ON_THE_LOOP = 1 << 16  # larger tensors are converted in a thread
_JSON_TYPE = b"content-type", b"application/json"
_BINARY_TYPE = b"content-type", b"application/octet-stream"


@dataclass(eq=False, repr=False)
class InferRoute:
    repository: Repository
    gpus: Gpus
    bodies: BodyReader
    watchdog: Watchdog
    token: str | None
    unmatched: ModelStatistics

    async def answer(self, name: str, version: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        exchange, statistics, refusal = self.watchdog.watch(loop), self.unmatched, None
        try:
            headers = dict(scope["headers"])
            if self.token:
                check_token(self.token, headers.get(b"authorization", b""))
            model = self.repository.find(name, version)
            statistics = model.statistics
            if self.gpus.failure:
                raise Refusal(503, self.gpus.failure)
            model.queue.check_room()  # before the body, so that a refusal costs little
            json_length = byte_count(headers, _JSON_LENGTH) if _JSON_LENGTH in headers else None
            body = await self.bodies.read(exchange, receive, headers)
            exchange.receive = receive
            while True:
                if len(body) > _MAX_BYTES_ON_THE_LOOP:
                    header, feed, request_id = await loop.run_in_executor(None, model.codec.decode, body, json_length)
                else:
                    header, feed, request_id = model.codec.decode(body, json_length)
                if model.queue.put(job := Job(header, feed, loop.create_future())):
                    break
                model = self.repository.find(name, version)  # it was reloaded in the meantime
                statistics = model.statistics
            del body
            body, json_length = await _encoded_results(model, job, request_id)
        except Refusal as error:
            refusal = Refusal(error.status, error.message)  # without the traceback, which holds the body
        except asyncio.CancelledError as cancellation:
            refusal = exchange.refusal_for(cancellation)
        except MemoryError:
            refusal = Refusal(503, "out of memory")
        except Exception as error:
            logger.exception("A request failed")
            refusal = Refusal(500, f"the request failed with {type(error).__name__}; the server's log has more")
        finally:
            self.watchdog.forget(exchange)
            self.bodies.release(exchange)

        if refusal:
            statistics.answers[refusal.status] += 1
            await refusal.response()(scope, receive, send)
            return
        statistics.answers[200] += 1
        statistics.request_seconds.observe(monotonic() - exchange.started_at)
        fields = [(b"content-length", b"%d" % len(body))]
        fields += [_JSON_TYPE] if json_length is None else [_BINARY_TYPE, (_JSON_LENGTH, b"%d" % json_length)]
        await send({"type": "http.response.start", "status": 200, "headers": fields})
        await send({"type": "http.response.body", "body": body})


async def _encoded_results(model: ServedModel, job: Job, request_id: str | None) -> tuple[bytes, int | None]:
    try:
        results = await job.answer
    except asyncio.CancelledError:
        model.queue.abandon(job)
        raise
    if isinstance(results, Refusal):
        raise Refusal(results.status, results.message)  # a copy, or its traceback and the job would form a cycle
    for array in results:
        if array is not None and array.nbytes > _MAX_BYTES_ON_THE_LOOP:
            return await asyncio.to_thread(model.codec.encode, job.header, results, request_id)
    return model.codec.encode(job.header, results, request_id)
