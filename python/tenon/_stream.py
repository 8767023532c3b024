"""Carries updates from the engine's thread to a reader, which may block or await."""

import asyncio
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from tenon._request import Update


class Inbox:
    """The engine's end of a stream."""

    def __init__(self) -> None:
        # None tells the reader that the stream was cancelled.
        self.items: deque[Update | BaseException | None] = deque()
        self.filled = threading.Event()
        self.waiter: asyncio.Future[None] | None = None


def post(news: Iterable[tuple[Inbox, Update | BaseException | None]]) -> None:
    """Wakes each event loop once, however many of its streams have news."""
    inboxes = set()
    for inbox, item in news:
        inbox.items.append(item)
        inboxes.add(inbox)
    waiters: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
    for inbox in inboxes:
        inbox.filled.set()
        if waiter := inbox.waiter:
            waiters.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, futures in waiters.items():
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: "list[asyncio.Future[None]]") -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Stream:
    """The updates of some requests, until every choice has ended. Dropping it cancels them."""

    def __init__(self, inbox: Inbox, num_choices: int, abort: Callable[[], None], engine: object) -> None:
        self._inbox = inbox
        self._num_unfinished = num_choices
        self._abort = weakref.finalize(self, abort)
        self._engine = engine  # Lives while its requests do.

    def cancel(self) -> None:
        """From any thread. The reader's iteration ends, and the blocks are free once the step under way is over."""
        self._abort()
        post([(self._inbox, None)])

    @property
    def has_news(self) -> bool:
        """Whether the next item is there already."""
        return bool(self._inbox.items)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Update:
        while self._must_wait():
            self._inbox.filled.wait()
            self._inbox.filled.clear()
        return self._take(StopIteration)

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Update:
        while self._must_wait():
            self._inbox.waiter = asyncio.get_running_loop().create_future()
            try:
                if self._must_wait():  # News that came before the waiter was there wakes no one.
                    await self._inbox.waiter
            finally:
                self._inbox.waiter = None
        return self._take(StopAsyncIteration)

    def _must_wait(self) -> bool:
        return self._num_unfinished > 0 and not self._inbox.items

    def _take(self, end: type[Exception]) -> Update:
        item = self._inbox.items.popleft() if self._num_unfinished else None
        if isinstance(item, Update):
            self._num_unfinished -= item.finish_reason is not None
            return item
        self._num_unfinished = 0
        self._abort()
        raise end if item is None else item
