"""The program of a rank that `_ranks.py` has started."""

import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Client
from types import SimpleNamespace
from typing import Any

from tenon import _native
from tenon._arguments import assign
from tenon._engine import PATIENCE_SECONDS
from tenon._providers import load_plugins
from tenon._ranks import fields_of, take_share_of_machine


class Rank:
    def __init__(self, address: str) -> None:
        self._connection = Client(address)
        self._sending = threading.Lock()
        self._loop: _native.EngineLoop

    def main(self) -> None:
        self._connection.send(_native.launched_rank())
        threading.Thread(target=self._work, args=self._connection.recv(), daemon=True).start()
        with suppress(EOFError, OSError):
            while True:
                method, arguments = self._connection.recv()
                try:
                    self._tell("reply", self._answer(method, *arguments))
                except Exception as error:
                    self._tell("reply", _plain(error))
        # Other threads may be waiting for ranks that are gone.
        sys.stdout.flush()
        os._exit(0)

    def _work(self, settings: dict[str, Any], plugins: list[str], selected: list[tuple[str, str]]) -> None:
        try:
            take_share_of_machine()
            load_plugins(plugins)
            _require_providers(selected)
            options = assign(_native.EngineOptions(), **settings, on_warning=lambda text: self._tell("warning", text))
            if _native.follow(options):
                return
            options.on_load_progress = lambda *counts: self._tell("loaded", counts)
            self._loop = loop = _native.EngineLoop(options)
            threading.Thread(target=loop.run, daemon=True).start()
            self._tell("ready", (loop.device, loop.dtype, loop.max_model_len))
            while delivery := loop.collect(PATIENCE_SECONDS):
                self._tell("progress", list(map(_portable, delivery.progress)))
                delivery.raise_failure()
        except BaseException as error:  # A provider written in Python may raise anything.
            self._tell("failure", _plain(error))

    def _answer(self, method: str, *arguments: Any) -> object:
        if method == "stats":
            return fields_of(self._loop.stats())
        if method == "add":
            return self._loop.add([(prompt, _params(fields)) for prompt, fields in arguments[0]])
        if method == "check":
            self._loop.check(arguments[0], _params(arguments[1]))
        else:
            self._loop.abort(*arguments)
        return None

    def _tell(self, kind: str, content: object) -> None:
        with self._sending, suppress(OSError):
            self._connection.send((kind, content))


def _require_providers(selected: list[tuple[str, str]]) -> None:
    for op, name in selected:
        if not _native.has_provider(op, name):
            raise ValueError(
                f"the provider {name!r} of {op} is registered only in your own process, but with tensor_parallel_size "
                "above 1 the model runs in others: put it in a file, and list that in plugins=[...]"
            )


def _params(fields: dict[str, Any]) -> _native.SamplingParams:
    return assign(_native.SamplingParams(), **fields)


def _plain(error: BaseException) -> Exception:
    return (ValueError if isinstance(error, ValueError) else RuntimeError)(str(error) or type(error).__name__)


def _portable(progress: _native.Progress) -> SimpleNamespace:
    def copied(positions: list[list[_native.Logprob]]) -> list[list[SimpleNamespace]]:
        return [[SimpleNamespace(token_id=e.token_id, logprob=e.logprob, rank=e.rank) for e in at] for at in positions]

    return SimpleNamespace(
        request_id=progress.request_id,
        token_ids=progress.token_ids,
        logprobs=copied(progress.logprobs),
        prompt_logprobs=copied(progress.prompt_logprobs),
        finish_reason=progress.finish_reason,
        num_cached_tokens=progress.num_cached_tokens,
    )
