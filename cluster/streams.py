"""The event loop's end of `wire`. A large message passes a slice at a time, so that other streams keep flowing."""

import asyncio
from typing import Any

from shardline.workers.collectives.wire import (
    GREETING_SECONDS,
    LENGTH,
    Address,
    blank_parts,
    frames,
    tune,
    unpack,
)

SLICE_BYTES = 2**20


async def connect(address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    opening = asyncio.open_connection(address.host, address.port, limit=SLICE_BYTES)
    reader, writer = await asyncio.wait_for(opening, GREETING_SECONDS)
    tune(writer.get_extra_info("socket"))
    writer.write(address.secret)
    return reader, writer


async def send(writer: asyncio.StreamWriter, message: Any) -> None:
    """Write a message no faster than the other end reads it, so that no copy of it piles up here."""
    unbroken = 0
    for frame in frames(message):
        for start in range(0, len(frame), SLICE_BYTES):
            data = frame[start : start + SLICE_BYTES]
            writer.write(data)
            await writer.drain()
            unbroken += len(data)
            if unbroken >= SLICE_BYTES:
                unbroken = 0
                await asyncio.sleep(0)  # Draining does not yield while the other end keeps up.


async def receive(reader: asyncio.StreamReader) -> Any:
    try:
        (count,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        parts = blank_parts(await reader.readexactly(count * LENGTH.size))
        for part in parts:
            for start in range(0, len(part), SLICE_BYTES):
                part[start : start + SLICE_BYTES] = await reader.readexactly(min(SLICE_BYTES, len(part) - start))
    except asyncio.IncompleteReadError:
        raise ConnectionResetError("The other end closed the connection.") from None
    return unpack(parts)
