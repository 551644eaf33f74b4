"""A local address that leads to a port in a branch's sandbox."""

import contextlib
import logging
import os
import selectors
import socket
import threading
from collections.abc import Iterator

from trajcache.connection import CancelScope, Connection, current_scope
from trajcache.errors import InvalidInput, Refused, TrajCacheError
from trajcache.v1 import processes_pb2 as pb

_HOST = "127.0.0.1"
_READ_BYTES = 1 << 18
_LAST_PORT = 65535
_log = logging.getLogger("trajcache")


class Forward:
    """Listens on this machine's loopback until it is closed. `with` gives its `address`.

    Each connection travels as one call to the daemon. One that cannot be made is closed at once, and its cause is
    logged and kept in `last_error`.
    """

    def __init__(self, connection: Connection, branch: str, port: int, local_port: int = 0) -> None:
        for number, least in ((port, 1), (local_port, 0)):
            if not least <= number <= _LAST_PORT:
                raise InvalidInput(f"{number} is not a port")
        self._connection, self._first = connection, pb.ForwardRequest(branch=branch, port=port)
        self.last_error: TrajCacheError | None = None
        try:
            self._listener = socket.create_server((_HOST, local_port), backlog=socket.SOMAXCONN)
        except OSError as error:
            raise Refused(f"cannot listen on {_HOST}:{local_port}: {os.strerror(error.errno or 0)}") from None
        self._listener.setblocking(False)
        self.address: tuple[str, int] = self._listener.getsockname()
        self._open: dict[socket.socket, CancelScope] = {}
        self._closing, closed = socket.socketpair()
        self._acceptor = threading.Thread(target=self._accept, args=(closed,), daemon=True)
        self._acceptor.start()

    def __enter__(self) -> tuple[str, int]:
        return self.address

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the open connections too."""
        self._closing.close()
        self._acceptor.join()
        for local, scope in self._open.copy().items():
            scope.cancel()
            _shut_down(local)

    def _accept(self, closed: socket.socket) -> None:
        with closed, self._listener, selectors.DefaultSelector() as selector:
            for source in (closed, self._listener):
                selector.register(source, selectors.EVENT_READ)
            while all(key.fileobj is not closed for key, _ in selector.select()):
                with contextlib.suppress(OSError):
                    local, _ = self._listener.accept()
                    self._open[local] = CancelScope()
                    threading.Thread(target=self._carry, args=(local,), daemon=True).start()

    def _carry(self, local: socket.socket) -> None:
        current_scope.set(self._open[local])
        responses = self._connection.upload(
            "ProcessService/Forward", self._requests(local), pb.ForwardResponse
        )
        try:
            with contextlib.suppress(OSError), contextlib.closing(responses):
                local.setblocking(True)
                local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for response in responses:
                    local.sendall(response.data)
                    if response.end:
                        local.shutdown(socket.SHUT_WR)
        except TrajCacheError as error:
            if self._acceptor.is_alive():
                self.last_error = error
                _log.info("%s", error)
        finally:
            _shut_down(local)
            local.close()
            del self._open[local]

    def _requests(self, local: socket.socket) -> Iterator[pb.ForwardRequest]:
        yield self._first
        with local.dup() as reading:  # gRPC's thread may outlast the one that closes `local`
            while data := reading.recv(_READ_BYTES):
                yield pb.ForwardRequest(data=data)


def _shut_down(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
