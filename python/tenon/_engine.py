"""Serves requests from any thread while the native engine keeps stepping. `LLM.generate` is one client of this.

    prompt = llm._frontend.chat_prompt(messages, tools=tools)      # or text, or {"prompt_token_ids": [...]}
    request = llm._frontend.prepare(prompt, SamplingParams(n=2))   # tokenizes and checks; ValueError if it is bad
    with llm._engine.submit([request]) as stream:                  # leaving the block cancels what has not ended
        async for update in stream:                                # or a plain `for`
            update.index, update.text, update.token_ids, update.logprobs, update.finish_reason

- Preparing takes time in proportion to the prompt, so an event loop should hand it to a thread. A long text is
  tokenized without the GIL. `submit`, `Stream.cancel` and `Engine.stats` never wait for a step.
- An `Update` (see `_request.py`) is what one choice of one request has added, which may be several tokens. A choice's
  last has its `finish_reason`. The texts are valid UTF-8, hold back what may be the start of a stop string, and join to
  the whole. `Logprob.token_bytes` has a token's true bytes. `Update.add_to(request.empty_result())` gathers them.
- A stream has one reader, and queues its updates, so a slow reader holds up no one.
- If a step fails, every unfinished stream raises that error. `Engine.failure` is its text until a step succeeds.
- `Engine.stats()` has the counters of `EngineStats` in `tenon/engine.h`. `Engine.close()` fails what is unfinished.

Two threads do the work. One stays in C++ and steps. The other turns tokens into updates, and ends a choice at a stop
string.
"""

import os
import threading
import weakref
from collections.abc import Sequence
from functools import partial

from tenon import _native
from tenon._providers import PluginPath
from tenon._ranks import Delivery, RemoteLoop
from tenon._request import Choice, Request, Update
from tenon._stream import Inbox, Stream, post

# The most by which streamed tokens lag. The end of a request is reported at once.
PATIENCE_SECONDS = 0.005


class Engine:
    def __init__(self, options: _native.EngineOptions, plugins: Sequence[PluginPath] = ()) -> None:
        """`plugins` are for ranks that this starts."""
        self._has_ranks = options.tensor_parallel_size > 1
        starts_ranks = self._has_ranks and _native.launched_rank() is None
        self._loop = RemoteLoop(options, plugins) if starts_ranks else _native.EngineLoop(options)
        self.device: str = self._loop.device
        self.dtype: str = self._loop.dtype
        self.max_model_len: int = self._loop.max_model_len
        # The threads know only the dispatcher, so dropping this object ends them and frees the model.
        self._dispatcher = _Dispatcher(self._loop)
        self.close = weakref.finalize(self, self._dispatcher.close)

    def check(self, prompt_token_ids: Sequence[int], settings: _native.SamplingParams) -> None:
        self._loop.check(prompt_token_ids, settings)

    def submit(self, requests: Sequence[Request]) -> Stream:
        """Queues the requests together. An update's `request_index` is a place in this list."""
        return self._dispatcher.submit(requests, self)

    def stats(self) -> _native.EngineStats:
        return self._loop.stats()

    @property
    def failure(self) -> str | None:
        lost = self._loop.failure if isinstance(self._loop, RemoteLoop) else None
        return str(lost) if lost else self._dispatcher.failure

    @property
    def is_broken(self) -> bool:
        """Several ranks cannot go on after a failure."""
        return self._has_ranks and self.failure is not None


class _Dispatcher:
    def __init__(self, loop: _native.EngineLoop | RemoteLoop) -> None:
        self.failure: str | None = None
        self._loop = loop
        self._lock = threading.Lock()
        self._choices: dict[int, tuple[Choice, Inbox]] = {}
        self._threads = [
            threading.Thread(target=loop.run, name="tenon-engine", daemon=True),
            threading.Thread(target=self._dispatch, name="tenon-outputs", daemon=True),
        ]
        self._process: int | None = None
        self._is_closed = False

    def submit(self, requests: Sequence[Request], owner: Engine) -> Stream:
        if self._process not in (None, os.getpid()):
            raise RuntimeError("an LLM that has been used does not survive a fork; create it in the child process")
        choices = [
            Choice(request, place, index) for place, request in enumerate(requests) for index in range(request.params.n)
        ]
        native_requests = [
            (choice.request.prompt_token_ids, choice.request.settings(choice.index)) for choice in choices
        ]
        inbox = Inbox()
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the engine has been closed")
            self._start_threads()
            ids = self._loop.add(native_requests)
            self._choices.update((id_, (choice, inbox)) for id_, choice in zip(ids, choices, strict=True))
        return Stream(inbox, len(ids), partial(self._cancel, ids), owner)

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
            self._loop.abort([id_ for id_ in ids if self._choices.pop(id_, None)])

    def _dispatch(self) -> None:
        while delivery := self._loop.collect(PATIENCE_SECONDS):
            self._deliver(delivery)
        self._fail(RuntimeError("the engine has been closed"))

    def _deliver(self, delivery: _native.Delivery | Delivery) -> None:
        with self._lock:  # Waits for a `submit` whose requests have already produced something.
            known = [(progress, self._choices.get(progress.request_id)) for progress in delivery.progress]
        news: list[tuple[Inbox, Update | BaseException]] = []
        ended = []
        for progress, entry in known:
            if entry is None:  # Cancelled, or lost to an interrupt in `submit`.
                ended.append(progress.request_id)
                continue
            self.failure = None
            choice, inbox = entry
            try:
                item: Update | BaseException = choice.advance(progress)
            except BaseException as error:  # A panic in the tokenizer is no Exception.
                item = error
            if isinstance(item, BaseException) or item.finish_reason:
                self._choices.pop(progress.request_id, None)
                ended.append(progress.request_id)
            news.append((inbox, item))
        if ended:
            self._loop.abort(ended)
        post(news)
        try:
            delivery.raise_failure()
        except BaseException as error:  # A provider written in Python may raise anything.
            self.failure = str(error) or type(error).__name__
            self._fail(error, delivery.first_spared)

    def _fail(self, error: BaseException, first_spared: float = float("inf")) -> None:
        with self._lock:
            entries = [self._choices.pop(id_, None) for id_ in list(self._choices) if id_ < first_spared]
        post([(entry[1], error) for entry in entries if entry])
