"""Pickled messages over TCP, between processes that share a secret. Nothing is unpickled from anyone else.

A message is a count of parts, each part's length, and the parts. The first is the pickle. The others are its large
arrays, which are sent from where they lie and used where they arrive, so pickling costs nothing for their size.
"""

import contextlib
import hmac
import pickle
import secrets
import socket
import struct
import sys
from typing import Any, NamedTuple

import numpy as np

LENGTH = struct.Struct("!Q")
SECRET_BYTES = 32
GREETING_SECONDS = 10
INLINE_BYTES = 2**14
"""A smaller array is cheaper to copy into the pickle than to send as a part."""


class Address(NamedTuple):
    host: str
    port: int
    secret: bytes

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


def frames(message: Any) -> list[memoryview]:
    """What to send for a message, in order."""
    arrays: list[memoryview] = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if len(data) < INLINE_BYTES:
            return True
        arrays.append(data)
        return False

    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=is_inline)
    header = [1 + len(arrays), len(body), *map(len, arrays)]
    return [memoryview(b"".join([*map(LENGTH.pack, header), body])), *arrays]


def pack(message: Any) -> bytes:
    """A message's frames in one piece."""
    return b"".join(frames(message))


def blank_parts(lengths: bytes) -> list[memoryview]:
    """Room for a message's parts. Unlike a bytearray's, it is not filled with zeros first."""
    return [np.empty(length, np.uint8).data for (length,) in LENGTH.iter_unpack(lengths)]


def unpack(parts: list[memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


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
        for frame in frames(message):
            self.socket.sendall(frame)

    def receive(self) -> Any:
        (count,) = LENGTH.unpack(self._read(LENGTH.size))
        parts = blank_parts(self._read(count * LENGTH.size))
        for part in parts:
            self._read_into(part)
        return unpack(parts)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.release()

    def release(self) -> None:
        """Let go of the connection without ending it, as a parent does after a fork."""
        self._reader.close()
        self.socket.close()

    def _read(self, count: int) -> bytes:
        data = bytearray(count)
        self._read_into(memoryview(data))
        return bytes(data)

    def _read_into(self, buffer: memoryview) -> None:
        if self._reader.readinto(buffer) < len(buffer):
            raise ConnectionResetError("The other end closed the connection.")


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
