"""Pickled messages over TCP, between processes that share a secret. Nothing is unpickled from anyone else."""

import contextlib
import hmac
import pickle
import secrets
import socket
import struct
import sys
from typing import Any, NamedTuple

LENGTH = struct.Struct("!Q")
SECRET_BYTES = 32
GREETING_SECONDS = 10


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


def pack(message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


def tune(connection: socket.socket) -> None:
    """Send at once, and notice within about 15 s when a silent peer's host has gone."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    if sys.platform == "linux":
        for option, value in {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 5}.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        tune(connection)
        self.socket = connection
        self._reader = connection.makefile("rb")

    @classmethod
    def connect(cls, address: Address) -> "Channel":
        connection = socket.create_connection((address.host, address.port), GREETING_SECONDS)
        connection.sendall(address.secret)
        return cls(connection)

    def send(self, message: Any) -> None:
        self.socket.sendall(pack(message))

    def receive(self) -> Any:
        (length,) = LENGTH.unpack(self._read(LENGTH.size))
        return pickle.loads(self._read(length))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.release()

    def release(self) -> None:
        """Let go of the connection without ending it, as a parent does after a fork."""
        self._reader.close()
        self.socket.close()

    def _read(self, count: int) -> bytes:
        data = self._reader.read(count)
        if len(data) < count:
            raise ConnectionResetError("The other end closed the connection.")
        return data


class Listener:
    def __init__(self, host: str) -> None:
        self.socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address = Address(host, self.socket.getsockname()[1], secrets.token_bytes(SECRET_BYTES))

    def accept(self) -> Channel:
        """The next peer that knows the secret."""
        while True:
            connection, _ = self.socket.accept()
            with contextlib.suppress(OSError):
                connection.settimeout(GREETING_SECONDS)
                if hmac.compare_digest(connection.recv(SECRET_BYTES, socket.MSG_WAITALL), self.address.secret):
                    return Channel(connection)
            connection.close()
