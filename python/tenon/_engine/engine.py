"""Serves requests from any thread while the native engine keeps stepping. The library's classes are clients of this.

    prompt = loaded.frontend.chat_prompt(messages, tools=tools)      # or text, or {"prompt_token_ids": [...]}
    request = loaded.frontend.prepare(prompt, SamplingParams(n=2))   # tokenizes and checks; ValueError if it is bad
    with loaded.engine.submit([request]) as stream:                  # leaving the block cancels what has not ended
        async for update in stream:                                  # or a plain `for`
            update.index, update.text, update.token_ids, update.logprobs, update.finish_reason

- Preparing takes time in proportion to the prompt, so an event loop should hand it to a thread. A long text is
  tokenized without the GIL. `submit`, `Stream.cancel` and `Engine.stats` never wait for a step.
- An `Update` (see `request.py`) is what one choice of one request has added, which may be several tokens. A choice's
  last has its `finish_reason`. The texts are valid UTF-8, hold back what may be the start of a stop string, and join to
  the whole. `Logprob.token_bytes` has a token's true bytes. `Update.add_to(request.empty_result())` gathers them.
- A stream has one reader, and queues its updates, so a slow reader holds up no one. If it falls far behind, its own
  sequences are paused until it has caught up (`backlog.py`).
- A choice that fails alone ends with `Update.error`, and the others go on.
- If a step fails, every unfinished stream raises that error. `Engine.failure` is its text until a step succeeds.
- `Engine.stats()` has the counters of `EngineStats` in `tenon/engine.h`. `Engine.close()` fails what is unfinished.
"""

import itertools
import math
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from tenon import _native
from tenon._engine.backlog import backlog_limit
from tenon._engine.dispatcher import Dispatcher
from tenon._engine.line import Change
from tenon._engine.request import Adapter, Request
from tenon._engine.stream import Stream
from tenon._grammar.compiler import Compiler
from tenon._grammar.vocabulary import spellings
from tenon._providers.plugins import PluginPath
from tenon._ranks.launcher import RemoteLoop
from tenon._text.tokenizer import Tokenizer

_engine_ids = itertools.count(1)


class Engine:
    def __init__(self, options: _native.EngineOptions, plugins: Sequence[PluginPath] = ()) -> None:
        """`plugins` are for ranks that this starts."""
        self._has_ranks = options.tensor_parallel_size > 1
        starts_ranks = self._has_ranks and _native.launched_rank() is None
        self._loop = RemoteLoop(options, plugins) if starts_ranks else _native.EngineLoop(options)
        self.id = next(_engine_ids)
        self.device: str = self._loop.device
        self.dtype: str = self._loop.dtype
        self.max_model_len: int = self._loop.max_model_len
        self.deterministic: bool = self._loop.deterministic
        self.has_tied_head: bool = self._loop.has_tied_head
        self._max_num_seqs = options.max_num_seqs
        self._compiler: Compiler | None = None
        self._making_compiler = threading.Lock()
        # The threads know only the dispatcher, so dropping this object ends them and frees the model.
        self._dispatcher = Dispatcher(self._loop)
        self.close = weakref.finalize(self, self._dispatcher.close)

    def check(self, prompt_token_ids: Sequence[int], settings: _native.SamplingParams) -> None:
        self._loop.check(prompt_token_ids, settings)

    def compile_grammar(self, lark: str, tokenizer: Tokenizer) -> _native.Grammar:
        """For a grammar that has passed its trial. The first call also reads the vocabulary, which takes a second."""
        with self._making_compiler:
            if self._compiler is None:
                vocabulary = spellings(tokenizer, self._loop.vocab_size(), self._loop.eos_token_ids())
                if isinstance(self._loop, RemoteLoop):
                    self._loop.ask_aside("learn_vocabulary", vocabulary)
                self._compiler = Compiler(vocabulary)
        grammar = self._compiler.compile(lark)
        if isinstance(self._loop, RemoteLoop):
            self._loop.ask_aside("compile", lark)
        return grammar

    def reserved_place(self) -> AbstractContextManager[int]:
        return self._dispatcher.reserved_place()

    def submit(self, requests: Sequence[Request], *, may_pause: bool = True, place: int | None = None) -> Stream:
        """Queues the requests together. An update's `request_index` is a place in this list.

        A reader that keeps every update saves no memory by pauses, and should turn them off: then its batches do not
        depend on how fast it reads.
        """
        if any(request.engine_id != self.id for request in requests):
            raise ValueError("a request must be submitted to the engine that prepared it")
        limit = backlog_limit(requests, self._max_num_seqs) if may_pause else math.inf
        return self._dispatcher.submit(requests, limit, self, place)

    def load_adapter(self, folder: Path) -> Adapter:
        adapter = Adapter(self._loop.load_adapter(folder.absolute()))
        weakref.finalize(adapter, _remove_adapter, weakref.ref(self), adapter.id, os.getpid()).atexit = False
        return adapter

    def announce(self, *, is_sleep: bool) -> Change:
        """Puts an update or a sleep in line, until `withdraw`. Later requests wait for an update, or are refused."""
        return self._dispatcher.announce("the engine is falling asleep; call wake_up first" if is_sleep else None)

    def withdraw(self, change: Change) -> None:
        self._dispatcher.withdraw(change)

    def update_weights(self, pairs: list[tuple[str, object]], change: Change) -> None:
        if isinstance(self._loop, RemoteLoop):
            pairs = [(name, _native.host_copy(name, tensor)) for name, tensor in pairs]
        self._dispatcher.await_turn(change)
        self._loop.update_weights(pairs)

    def sleep(self, level: int, change: Change) -> None:
        self._dispatcher.await_turn(change)
        self._loop.sleep(level)

    def wake_up(self, *, weights: bool, cache: bool) -> None:
        self._loop.wake_up(weights, cache)

    def is_sleeping(self) -> bool:
        return self._loop.is_sleeping()

    def reset_prefix_cache(self) -> None:
        self._loop.reset_prefix_cache()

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


def _remove_adapter(owner: "weakref.ref[Engine]", adapter_id: int, process: int) -> None:
    if (engine := owner()) and process == os.getpid():
        engine._loop.remove_adapter(adapter_id)
