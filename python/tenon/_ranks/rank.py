"""The program of a rank that `processes.py` has started."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

from tenon import _native
from tenon._engine.dispatcher import PATIENCE_SECONDS
from tenon._providers.plugins import load_plugins
from tenon._ranks.pickling import Grammars, register_native_classes
from tenon._ranks.processes import take_share_of_machine

_POLL_SECONDS = 0.5


def main() -> None:
    launcher, *descriptors = map(int, sys.argv[1:])
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    calls: Connection = Connection(descriptors[0])
    news: Connection = Connection(descriptors[1])
    register_native_classes()
    _start(Rank(calls, news).work)
    # The launcher's end of a connection stays open after its death if a child that it forked lives on.
    while not news.poll(_POLL_SECONDS) and os.getppid() == launcher:
        pass
    os.killpg(os.getpid(), signal.SIGKILL)  # Other threads may be waiting for ranks that are gone.


class Rank:
    def __init__(self, calls: Connection, news: Connection) -> None:
        self._calls = calls
        self._news = news
        self._sending = threading.Lock()

    def work(self) -> None:
        try:
            options, plugins, selected = self._calls.recv()
            take_share_of_machine()
            load_plugins(plugins)
            _require_providers(selected)
            options.on_warning = lambda text: self._tell("warning", text)
            if not _native.follow(options):
                self._lead(options)
        except BaseException as error:  # A provider written in Python may raise anything.
            self._tell("failure", _plain(error))

    def _lead(self, options: _native.EngineOptions) -> None:
        options.on_load_progress = lambda *counts: self._tell("loaded", counts)
        loop = _native.EngineLoop(options)
        _start(loop.run)
        _start(self._answer_calls, loop)
        self._tell("ready", (loop.device, loop.dtype, loop.max_model_len, loop.deterministic, loop.has_tied_head))
        while delivery := loop.collect(PATIENCE_SECONDS):
            self._tell("progress", delivery.progress)
            delivery.raise_failure()

    def _answer_calls(self, loop: _native.EngineLoop) -> None:
        with suppress(EOFError, OSError):
            while True:
                try:
                    method, arguments = self._calls.recv()
                    run = partial(_start, self._work_aside) if method == "aside" else getattr(loop, method)
                    self._calls.send(run(*arguments))
                except Exception as error:  # If the connection is what failed, it fails again here.
                    self._calls.send(_plain(error))

    def _work_aside(self, ticket: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            getattr(Grammars, method)(*arguments)
        except Exception as error:
            self._tell("aside", (ticket, _plain(error)))
        else:
            self._tell("aside", (ticket, None))

    def _tell(self, kind: str, content: object) -> None:
        with self._sending, suppress(OSError):
            self._news.send((kind, content))


def _start(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _require_providers(selected: list[tuple[str, str]]) -> None:
    for op, name in selected:
        if not _native.has_provider(op, name):
            raise ValueError(
                f"the provider {name!r} of {op} is registered only in your own process, but with tensor_parallel_size "
                "above 1 the model runs in others: put it in a file, and list that in plugins=[...]"
            )


def _plain(error: BaseException) -> Exception:
    """The launcher may not have the error's own class."""
    return (ValueError if isinstance(error, ValueError) else RuntimeError)(str(error) or type(error).__name__)
