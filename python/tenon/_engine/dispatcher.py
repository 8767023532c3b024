"""Hands requests to the native loop, and its tokens to their streams.

Three threads do the work. One stays in C++ and steps. The second collects the tokens, and gives each stream that has
some one short turn (`feed.py`) to make them into updates. Streams that need longer take more turns on the third, in
rotation, so they delay no light one.
"""

import math
import os
import queue
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial

from tenon import _native
from tenon._engine.backlog import Backlog
from tenon._engine.choice import Choice, choices_of
from tenon._engine.feed import Feed
from tenon._engine.line import Change, Line
from tenon._engine.request import Request
from tenon._engine.stream import Inbox, Stream, wake
from tenon._ranks.launcher import Delivery, RemoteLoop

# The most by which streamed tokens lag. The end of a request is reported at once.
PATIENCE_SECONDS = 0.005
CLOSED = "the engine has been closed"


class Dispatcher:
    def __init__(self, loop: _native.EngineLoop | RemoteLoop) -> None:
        self.failure: str | None = None
        self._loop = loop
        self._lock = threading.Lock()
        self._choices: dict[int, tuple[Choice, Feed]] = {}
        self._behind: queue.SimpleQueue[Feed | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=loop.run, name="tenon-engine", daemon=True),
            threading.Thread(target=self._dispatch, name="tenon-outputs", daemon=True),
            threading.Thread(target=self._catch_up, name="tenon-backlog", daemon=True),
        ]
        self._process: int | None = None
        self._is_closed = False
        self._line = Line()

    @contextmanager
    def reserved_place(self) -> Iterator[int]:
        """For `submit`. The request then comes before the changes that are asked for while it is prepared."""
        with self._lock:
            place = self._line.reserve()
        try:
            yield place
        finally:
            self._line.give_up(place)

    def submit(self, requests: Sequence[Request], limit: float, owner: object, reserved: int | None = None) -> Stream:
        if self._process not in (None, os.getpid()):
            raise RuntimeError("an LLM that has been used does not survive a fork; create it in the child process")
        # A client's sequences start in order, so those of one adapter must stand together to share steps.
        choices = sorted(choices_of(requests), key=lambda choice: getattr(choice.request.adapter, "id", 0))
        native_requests = [
            (choice.request.prompt_token_ids, choice.request.settings(choice.index)) for choice in choices
        ]
        with self._lock:
            if self._is_closed:
                raise RuntimeError(CLOSED)
            place = self._line.place_of(reserved)
            changes = self._line.changes_before(place)
            if refusals := [change.refusal for change in changes if change.refusal]:
                raise ValueError(refusals[0])
            self._start_threads()
            ids = self._loop.add(native_requests, bool(changes))
            if changes:
                self._line.hold(ids, place)
            backlog = Backlog(limit, partial(self._loop.pause, ids), partial(self._loop.resume, ids))
            feed = Feed(Inbox(backlog), requests)
            self._choices.update((id_, (choice, feed)) for id_, choice in zip(ids, choices, strict=True))
        return Stream(feed.inbox, len(ids), partial(self._cancel, ids), owner)

    def announce(self, refusal: str | None = None) -> Change:
        """From now until `withdraw`, new requests wait, or get the `refusal`."""
        with self._lock:
            return self._line.add_change(refusal)

    def withdraw(self, change: Change) -> None:
        with self._lock:
            if freed := self._line.remove_change(change):
                self._loop.resume(freed)

    def await_turn(self, change: Change) -> None:
        """Until the earlier changes and requests have ended."""
        while True:
            has_turn = self._has_turn(change)
            # Only afterwards, since whoever cancels a change often ends the requests that it waits for too.
            if change.is_cancelled:
                raise CancelledError
            if has_turn:
                return
            if self._is_closed:
                raise RuntimeError(CLOSED)
            time.sleep(PATIENCE_SECONDS)

    def _has_turn(self, change: Change) -> bool:
        with self._lock:
            is_first = self._line.is_first(change)
            feeds = {feed for id_, (_, feed) in self._choices.copy().items() if not self._line.is_held(id_)}
        for feed in feeds:  # Its reader may be the very thread that waits.
            feed.inbox.backlog.lift_limit()
        return is_first and not feeds and (stats := self._loop.stats()).num_waiting + stats.num_running == 0

    def close(self) -> None:
        if self._process not in (None, os.getpid()):
            return
        self._is_closed = True
        self._loop.stop()
        threads, self._threads = self._threads, []
        if threading.current_thread() not in threads:  # The garbage collector may call this on any thread.
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()

    def _start_threads(self) -> None:
        """Not before the first request, so that an unused engine survives a fork."""
        self._process = os.getpid()
        for thread in self._threads:
            if thread.ident is None:
                thread.start()

    def _cancel(self, ids: Sequence[int]) -> None:
        # No lock, since the garbage collector may call this on a thread that holds it.
        if self._process == os.getpid():
            self._abort(ids)

    def _abort(self, ids: Sequence[int]) -> None:
        if running := [id_ for id_ in ids if self._choices.pop(id_, None)]:
            self._loop.abort(running)

    def _dispatch(self) -> None:
        while delivery := self._loop.collect(PATIENCE_SECONDS):
            self._deliver(delivery)
        self._fail(RuntimeError(CLOSED))
        self._behind.put(None)

    def _catch_up(self) -> None:
        while feed := self._behind.get():
            self._give_turns([feed])
        while not self._behind.empty() and (feed := self._behind.get()):
            feed.inbox.put(RuntimeError(CLOSED))
            wake([feed.inbox])

    def _deliver(self, delivery: _native.Delivery | Delivery) -> None:
        with self._lock:  # Waits for a `submit` whose requests have already produced something.
            known = [(progress, self._choices.get(progress.request_id)) for progress in delivery.progress]
        news: dict[Feed, list[tuple[Choice, _native.Progress]]] = {}
        unknown = []
        for progress, entry in known:
            if entry is None:  # Cancelled, or lost to an interrupt in `submit`.
                unknown.append(progress.request_id)
                continue
            choice, feed = entry
            news.setdefault(feed, []).append((choice, progress))
            if progress.finish_reason:
                self._choices.pop(progress.request_id, None)
        if unknown:
            self._loop.abort(unknown)
        if news:
            self.failure = None
        self._give_turns([feed for feed, own in news.items() if feed.receive(own)])
        try:
            delivery.raise_failure()
        except BaseException as error:  # A provider written in Python may raise anything.
            self.failure = str(error) or type(error).__name__
            self._fail(error, delivery.first_spared)

    def _give_turns(self, feeds: Collection[Feed]) -> None:
        stopped: list[int] = []
        for feed in feeds:
            if feed.take_turn(stopped):
                self._behind.put(feed)
        self._abort(stopped)
        wake(feed.inbox for feed in feeds)

    def _fail(self, error: BaseException, first_spared: float = math.inf) -> None:
        with self._lock:
            entries = [self._choices.pop(id_, None) for id_ in list(self._choices) if id_ < first_spared]
        self._give_turns([feed for feed in {entry[1] for entry in entries if entry} if feed.fail(error)])
