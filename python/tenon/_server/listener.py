"""The socket, and uvicorn on it."""

import gc
import ipaddress
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

# Longer than clients keep an idle connection, so none sends a request on one that is being closed.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 4096
# uvloop accepts one connection from a socket in each turn, and with hundreds of streams a turn takes milliseconds.
# It is given copies of the socket, or a burst of clients would wait for seconds.
_ACCEPTS_PER_TURN = 32


class Listener:
    """Takes its port at once, so that a clash shows before the model loads, but refuses connections until `open`."""

    def __init__(self, host: str, port: int) -> None:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._socket = socket.socket(family, kind, protocol)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)
        except (OSError, UnicodeError) as error:
            raise ValueError(f"cannot listen on {host!r}, port {port}: {error}") from None
        host, port = self._socket.getsockname()[:2]
        self.is_loopback = ipaddress.ip_address(host).is_loopback
        self.url = f"http://[{host}]:{port}" if family == socket.AF_INET6 else f"http://{host}:{port}"

    def open(self) -> None:
        """From now on, connections wait for `serve` and are not refused."""
        self._socket.listen(_BACKLOG)

    def serve(self, app: ASGIApp, *, shutdown_seconds: int) -> None:
        """Until SIGTERM or Ctrl-C, and then until the requests under way have ended."""
        config = uvicorn.Config(
            app,
            backlog=_BACKLOG,
            lifespan="off",
            log_config=None,
            server_header=False,
            timeout_graceful_shutdown=shutdown_seconds,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ws="none",
        )
        # uvicorn raises the signal again once it has shut down, which would turn a clean end into a failure.
        signal.signal(signal.SIGTERM, lambda *_: None)
        gc.freeze()  # Or every full collection walks the loaded modules, while all streams wait.
        uvicorn.Server(config).run([self._socket, *(self._socket.dup() for _ in range(_ACCEPTS_PER_TURN - 1))])
