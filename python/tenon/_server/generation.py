"""The life of a generating request: admitted, prepared, run by the engine, and sent or cancelled."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Generic, TypeVar

from fastapi import Request, Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from tenon._server.body import Body
from tenon._server.errors import ApiError
from tenon._server.metrics import Metrics, Stopwatch
from tenon._server.model import ServedModel
from tenon._server.protocol import Generation
from tenon._server.reply import Json, Reply
from tenon._stream import Stream

_Fields = TypeVar("_Fields", bound=Generation)
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# A stream that has fallen behind lets the others run after this many updates.
_UPDATES_PER_WRITE = 64


class Queue:
    """Counts the sequences that the server has taken on and not yet sent."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._length = 0

    @contextmanager
    def hold(self, count: int) -> Iterator[None]:
        if self._length + count > self.capacity:
            message = f"the queue is full: the server takes {self.capacity} sequences at a time"
            raise ApiError(message, status=429, code="queue_full", headers={"Retry-After": "1"})
        self._length += count
        try:
            yield
        finally:
            self._length -= count


class GenerationEndpoint(Generic[_Fields]):
    """Plain ASGI, since it has to notice a closed connection even while it has nothing to send."""

    def __init__(
        self,
        kind: type[_Fields],
        start_reply: Callable[[ServedModel, _Fields, int], Reply],
        model: ServedModel,
        queue: Queue,
        metrics: Metrics,
    ) -> None:
        self._kind = kind
        self._start_reply = start_reply
        self._model = model
        self._queue = queue
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stopwatch = Stopwatch(self._metrics)
        with self._queue.hold(1):
            body = await Body.read(Request(scope, receive))
            reply = await body.handle(self._kind, self._prepare)
            with (
                self._queue.hold(reply.num_choices - 1),
                await body.work(partial(self._model.engine.submit, reply.requests)) as stream,
            ):
                exchange = _Exchange(reply, stream, stopwatch)
                watcher = asyncio.create_task(exchange.cancel_on_disconnect(receive))
                try:
                    if not reply.is_streamed:
                        await exchange.send_whole(scope, receive, send)
                    else:
                        with suppress(asyncio.CancelledError):  # A client that does not read cannot be told of the end.
                            await exchange.send_events(send)
                finally:
                    watcher.cancel()

    def _prepare(self, fields: _Fields) -> Reply:
        reply = self._start_reply(self._model, fields, self._queue.capacity)
        self._model.check_logprobs(reply.requests)
        return reply


class _Exchange:
    def __init__(self, reply: Reply, stream: Stream, stopwatch: Stopwatch) -> None:
        self._reply = reply
        self._stream = stream
        self._stopwatch = stopwatch
        self._is_abandoned = False

    async def cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._is_abandoned = True
        self._stream.cancel()

    async def send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        while await self._next_chunks() is not None:
            pass
        if not self._is_abandoned:
            whole = self._reply.whole()
            content = await asyncio.to_thread(_encode_by_choice, whole) if self._reply.has_logprobs else to_json(whole)
            await Response(content, media_type="application/json")(scope, receive, send)

    async def send_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            while (chunks := await self._next_chunks()) is not None:
                if chunks:
                    await send({"type": "http.response.body", "body": _events(chunks), "more_body": True})
            ending = _events(self._reply.last_chunks())
        except ApiError as error:
            ending = b"data: %b\n\n" % error.body
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})

    async def _next_chunks(self) -> list[Json] | None:
        """Waits for an update, and takes any others that have come, so a busy server writes less often."""
        chunks: list[Json] = []
        for count in range(_UPDATES_PER_WRITE):
            try:
                update = await anext(self._stream, None)
            except asyncio.CancelledError:  # By uvicorn, once the time to shut down is up.
                raise ApiError("the server shut down before the reply was complete", status=503) from None
            except BaseException as error:  # A provider written in Python may raise anything.
                logging.getLogger("tenon").error("a request failed in the engine: %r", error)
                raise ApiError(f"the engine failed: {error!r}", status=500, code="engine_failed") from None
            if update is None or self._is_abandoned:
                return chunks if count > 0 else None
            self._stopwatch.note(update)
            if update.prompt_logprobs:  # Spelling out a long prompt's scores takes a while.
                chunks += await asyncio.to_thread(self._reply.add, update)
            else:
                chunks += self._reply.add(update)
            if not self._stream.has_news:
                return chunks
        await asyncio.sleep(0)
        return chunks


def _encode_by_choice(whole: Json) -> bytes:
    """The encoder keeps the GIL, so other threads get their turns between its calls."""
    choices = b",".join([to_json(choice) for choice in whole.pop("choices")])
    return b'%b,"choices":[%b]}' % (to_json(whole).removesuffix(b"}"), choices)


def _events(chunks: list[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % to_json(chunk) for chunk in chunks])
