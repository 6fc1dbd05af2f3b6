"""The event loop's end of `wire`."""

import asyncio
import pickle
from typing import Any

from shardline.workers.collectives.wire import GREETING_SECONDS, LENGTH, Address, tune


async def connect(address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    opening = asyncio.open_connection(address.host, address.port, limit=2**22)
    reader, writer = await asyncio.wait_for(opening, GREETING_SECONDS)
    tune(writer.get_extra_info("socket"))
    writer.write(address.secret)
    return reader, writer


async def receive(reader: asyncio.StreamReader) -> Any:
    try:
        (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        return pickle.loads(await reader.readexactly(length))
    except asyncio.IncompleteReadError:
        raise ConnectionResetError("The other end closed the connection.") from None
