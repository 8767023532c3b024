"""Starts the ranks of tensor parallelism on this machine, and stands in for the engine loop of the first.

MPI can start only once in a process, and ends it when a rank dies. So the user's process is no rank. It runs `mpirun`,
and each rank (`_rank.py`) connects back to a socket in a private folder. Ranks exit when that connection closes, for
whatever reason, and a connection that closes by itself tells this side that a rank has died.
"""

import os
import queue
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from types import SimpleNamespace
from typing import Any

from tenon import _native
from tenon._providers import PluginPath

_POLL_SECONDS = 0.1
_SECONDS_TO_EXIT = 10
_STDERR = 2
_LONGEST_SOCKET_FOLDER = 80  # A socket's path has at most 107 bytes.
# A rank imports what this process would, and not what happens to lie in the current folder.
_RANK_PROGRAM = "import sys; sys.path[:] = filter(None, sys.path); import tenon._rank as r; r.Rank(sys.argv[1]).main()"

# Open MPI's settings for one machine, unless the environment has others.
_MPI_SETTINGS = {
    "btl": "self,vader",
    "btl_vader_single_copy_mechanism": "none",  # Containers often forbid reading another process's memory.
    "mpi_yield_when_idle": "1",  # There may be more ranks than cores.
    "oob_tcp_if_include": "lo",
    "orte_allowed_exit_without_sync": "1",
    "plm_rsh_agent": "false",  # So that ssh need not be installed.
    "pml": "ob1",
    "rmaps_base_oversubscribe": "1",  # A scheduler such as Slurm may count the whole job as one slot.
}


def fields_of(native: object) -> dict[str, Any]:
    """The data of an object from the extension, which cannot be pickled itself."""
    values = {name: getattr(native, name) for name in dir(native) if not name.startswith(("_", "on_"))}
    return {name: value for name, value in values.items() if not callable(value)}


def take_share_of_machine() -> None:
    """Gives this rank its GPU, and its part of the threads unless the user or mpirun has. It must precede plug-ins."""
    os.environ["CUDA_VISIBLE_DEVICES"] = _native.choose_gpu()  # PyTorch reads Python's copy of the environment.
    if "TENON_NUM_THREADS" not in os.environ and os.sched_getaffinity(0) == os.sched_getaffinity(os.getppid()):
        ranks = int(os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1"))
        os.environ["TENON_NUM_THREADS"] = str(max(1, _native.host_threads() // ranks))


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
        self.failure: Exception | None = None
        self._size = options.tensor_parallel_size
        self._owner = os.getpid()
        self._warn: Callable[[str], None] = options.on_warning
        self._warned: set[str] = set()
        self._ranks: dict[Connection, int] = {}
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: deque[queue.SimpleQueue[Any]] = deque()
        self._deliveries: queue.SimpleQueue[Delivery | None] = queue.SimpleQueue()
        settings = fields_of(options), [os.fspath(path) for path in plugins], _native.selected_plugins(options)
        parent = None if len(tempfile.gettempdirb()) <= _LONGEST_SOCKET_FOLDER else "/tmp"
        with (
            tempfile.TemporaryDirectory(prefix="tenon", dir=parent) as folder,
            socket.socket(socket.AF_UNIX) as listener,
        ):
            listener.bind(os.path.join(folder, "ranks"))
            listener.listen(self._size)
            self._mpirun = _launch(self._size, listener.getsockname())
            try:
                self._accept(listener, settings)
                while (news := self._receive())[0] != "ready":
                    options.on_load_progress(*news[1])
            except BaseException:
                self.stop()
                raise
        self.device, self.dtype, self.max_model_len = news[1]
        for work in (self._send_calls, self._sort_news):
            threading.Thread(target=work, name="tenon-ranks", daemon=True).start()

    def check(self, prompt: Sequence[int], params: _native.SamplingParams) -> None:
        self._call("check", prompt, fields_of(params))

    def add(self, requests: Sequence[tuple[Sequence[int], _native.SamplingParams]]) -> Any:
        return self._call("add", [(prompt, fields_of(params)) for prompt, params in requests])

    def abort(self, ids: Sequence[int]) -> None:
        self._calls.put(("abort", (ids,), queue.SimpleQueue()))  # No lock, since the garbage collector may call this.

    def stats(self) -> Any:
        return SimpleNamespace(**self._call("stats"))

    def run(self) -> None:
        """Rank 0 does the stepping."""

    def collect(self, _patience_seconds: float) -> Delivery | None:
        return self._deliveries.get()

    def stop(self) -> None:
        if os.getpid() == self._owner:
            self.failure = self.failure or RuntimeError("the engine has been closed")
            self._end_ranks()
            self._deliveries.put(None)

    def _accept(self, listener: socket.socket, settings: object) -> None:
        listener.settimeout(_POLL_SECONDS)
        while len(self._ranks) < self._size:
            try:
                connection = Connection(listener.accept()[0].detach())
            except TimeoutError:
                if (status := self._mpirun.poll()) is not None:
                    raise RuntimeError(f"mpirun could not start the ranks, and ended with status {status}") from None
                continue
            try:
                self._ranks[connection] = connection.recv()
                connection.send(settings)
            except (EOFError, OSError):
                raise RuntimeError("a rank of tensor parallelism died as it started") from None

    def _receive(self) -> tuple[str, Any]:
        while True:
            connection: Any = wait(list(self._ranks))[0]
            rank = self._ranks[connection]
            try:
                kind, content = connection.recv()
            except (EOFError, OSError):
                raise RuntimeError(f"rank {rank} of {self._size} died, so the engine has stopped") from None
            if kind == "failure":
                raise type(content)(f"rank {rank}: {content}")
            if kind != "warning":
                return kind, content
            if content not in self._warned:  # Most come from every rank.
                self._warned.add(content)
                self._warn(content)

    def _sort_news(self) -> None:
        try:
            while True:
                kind, content = self._receive()
                if kind == "reply":
                    self._replies.popleft().put(content)
                else:
                    self._deliveries.put(Delivery(content))
        except Exception as error:
            if self.failure is None:
                self.failure = error
                self._end_ranks()
                self._deliveries.put(Delivery([], error))

    def _send_calls(self) -> None:
        leader = min(self._ranks, key=self._ranks.__getitem__)
        while call := self._calls.get():
            self._replies.append(call[2])
            with suppress(OSError):  # The other thread finds out why.
                leader.send(call[:2])

    def _call(self, method: str, *arguments: object) -> Any:
        if os.getpid() != self._owner:
            raise RuntimeError("an LLM with several ranks does not survive a fork; create it in the child process")
        reply: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._calls.put((method, arguments, reply))
        while self.failure is None:
            with suppress(queue.Empty):
                if isinstance(result := reply.get(timeout=_POLL_SECONDS), Exception):
                    raise result
                return result
        raise RuntimeError(str(self.failure))

    def _end_ranks(self) -> None:
        self._calls.put(None)
        for connection in self._ranks:
            # Unlike closing, this wakes a thread that is reading, and works if a forked child has a copy.
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
        if len(self._ranks) < self._size:
            self._mpirun.terminate()
        for insist in (self._mpirun.terminate, self._mpirun.kill):
            try:
                self._mpirun.wait(_SECONDS_TO_EXIT)
            except subprocess.TimeoutExpired:
                insist()


def _launch(size: int, address: str) -> "subprocess.Popen[bytes]":
    mpirun = shutil.which("mpirun")
    if mpirun is None:
        raise ValueError(
            f"tensor_parallel_size={size} needs Open MPI (openmpi-bin on Debian), but mpirun is not on PATH"
        )
    settings = {f"OMPI_MCA_{name}": value for name, value in _MPI_SETTINGS.items()}
    placement = ["-n", str(size), "--host", f"localhost:{size}", "--bind-to", "none"]
    return subprocess.Popen(
        [mpirun, "--allow-run-as-root", *placement, sys.executable, "-c", _RANK_PROGRAM, address],
        env={**settings, "NCCL_SOCKET_IFNAME": "lo", **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=_STDERR,
        start_new_session=True,  # Ctrl-C cancels a call, and must not end the ranks.
    )
