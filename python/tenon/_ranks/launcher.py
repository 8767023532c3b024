"""Runs the ranks of tensor parallelism on this machine, and stands in for the engine loop of the first.

The user's process is no rank, so it survives a rank's crash and can make several engines. A connection that closes
tells either side that the other has gone.
"""

import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from queue import Empty, SimpleQueue
from typing import Any

from tenon import _native
from tenon._providers.plugins import PluginPath
from tenon._ranks.pickling import register_native_classes
from tenon._ranks.processes import RankProcess

__all__ = ["Delivery", "RemoteLoop"]
_POLL_SECONDS = 0.1


@dataclass
class Delivery:
    progress: list[Any]
    failure: Exception | None = None
    first_spared: float = float("inf")

    def raise_failure(self) -> None:
        if self.failure:
            raise self.failure


class RemoteLoop:
    """Has the interface of `_native.EngineLoop`. After any rank's failure, every call raises that."""

    def __init__(self, options: _native.EngineOptions, plugins: Sequence[PluginPath]) -> None:
        register_native_classes()
        self.failure: Exception | None = None
        self._owner = os.getpid()
        self._warn: Callable[[str], None] = options.on_warning
        self._warned: set[str] = set()
        self._ranks: list[RankProcess] = []
        self._calls: SimpleQueue[tuple[str, tuple[object, ...], SimpleQueue[Any]] | None] = SimpleQueue()
        self._deliveries: SimpleQueue[Delivery | None] = SimpleQueue()
        self._tickets = itertools.count()
        self._aside: dict[int, SimpleQueue[Any]] = {}
        try:
            self._start_ranks(options, plugins)
            while (news := self._receive())[0] != "ready":
                options.on_load_progress(*news[1])
        except BaseException:
            self.stop()
            raise
        self.device, self.dtype, self.max_model_len, self.deterministic, self.has_tied_head = news[1]
        for work in (self._make_calls, self._take_progress):
            threading.Thread(target=work, name="tenon-ranks", daemon=True).start()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """Any other method of the loop runs in rank 0. One that the garbage collector may call is not waited for."""
        getattr(_native.EngineLoop, method)
        return partial(self._post if method in ("abort", "pause", "resume", "remove_adapter") else self._call, method)

    def run(self) -> None:
        """Rank 0 does the stepping."""

    def collect(self, _patience_seconds: float) -> Delivery | None:
        return self._deliveries.get()

    def ask_aside(self, method: str, *arguments: object) -> None:
        """Waits for a method of rank 0's `Grammars`. It has a thread of its own there, and delays no other call."""
        ticket = next(self._tickets)
        reply = self._aside[ticket] = SimpleQueue[Any]()
        self._call("aside", ticket, method, arguments)
        self._await(reply)

    def stop(self) -> None:
        if os.getpid() == self._owner:
            self.failure = self.failure or RuntimeError("the engine has been closed")
            self._end_ranks()
            self._deliveries.put(None)

    def _start_ranks(self, options: _native.EngineOptions, plugins: Sequence[PluginPath]) -> None:
        count = options.tensor_parallel_size
        settings = options, [os.fspath(path) for path in plugins], _native.selected_plugins(options)
        with tempfile.TemporaryFile(dir="/dev/shm") as shared_file:
            for index in range(count):
                self._ranks.append(RankProcess(index, count, shared_file.fileno()))
        for rank in self._ranks:
            with suppress(OSError):  # `_receive` reports a rank that has died already.
                rank.calls.send(settings)

    def _post(self, method: str, *arguments: object) -> SimpleQueue[Any]:
        """Takes no lock, since the garbage collector may call this on any thread."""
        reply: SimpleQueue[Any] = SimpleQueue()
        self._calls.put((method, arguments, reply))
        return reply

    def _call(self, method: str, *arguments: object) -> Any:
        if os.getpid() != self._owner:
            raise RuntimeError("an LLM with several ranks does not survive a fork; create it in the child process")
        return self._await(self._post(method, *arguments))

    def _await(self, reply: SimpleQueue[Any]) -> Any:
        while self.failure is None:
            with suppress(Empty):
                if isinstance(result := reply.get(timeout=_POLL_SECONDS), Exception):
                    raise result
                return result
        raise RuntimeError(str(self.failure))

    def _make_calls(self) -> None:
        """On a thread of its own, so that Ctrl-C never leaves half a call on the connection."""
        leader = self._ranks[0].calls
        while call := self._calls.get():
            method, arguments, reply = call
            try:
                leader.send((method, arguments))
                reply.put(leader.recv())
            except (EOFError, OSError):
                return  # `_take_progress` finds out why.
            except Exception as error:  # An argument cannot be pickled.
                reply.put(error)

    def _take_progress(self) -> None:
        try:
            while True:
                kind, content = self._receive()
                if kind == "aside":
                    ticket, failure = content
                    self._aside.pop(ticket).put(failure)
                else:
                    self._deliveries.put(Delivery(content))
        except Exception as error:
            if self.failure is None:
                self.failure = error
                self._end_ranks()
                self._deliveries.put(Delivery([], error))

    def _receive(self) -> tuple[str, Any]:
        ranks: dict[Any, RankProcess] = {rank.news: rank for rank in self._ranks}
        while True:
            rank = ranks[wait(ranks)[0]]
            try:
                kind, content = rank.news.recv()
            except (EOFError, OSError):
                rank.kill()
                cause = rank.wait()
                raise RuntimeError(f"{rank.name} of {len(ranks)} died ({cause}), so the engine has stopped") from None
            if kind == "failure":
                raise type(content)(f"{rank.name}: {content}")
            if kind != "warning":
                return kind, content
            if content not in self._warned:  # Most come from every rank.
                self._warned.add(content)
                self._warn(content)

    def _end_ranks(self) -> None:
        self._calls.put(None)
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            rank.wait()
