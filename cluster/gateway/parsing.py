"""Counts a request's fields before it is parsed. A field can take two bytes to send and hundreds to hold."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from shardline.cluster.gateway.budget import Hold
from shardline.models.errors import InputError

M = TypeVar("M", bound=Message)

FIELD_BYTES = 256
"""What a field counts for in `held_bytes`, besides its content."""
INLINE_BYTES = 2**14
"""The fields of a longer message are counted on a thread."""
LEADING_FIELDS = 256
# Protocol Buffers' wire types, and its largest field number.
VARINT, DELIMITED = 0, 2
FIXED_BYTES = {1: 8, 5: 4}
LARGEST_NUMBER = 2**29 - 1
STRINGS = FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES


async def parse_message(kind: type[M], data: bytes, hold: Hold, most_fields: int) -> M:
    """Parse a Protocol Buffers message, once `hold` has room for it."""
    hold.add(len(data))
    try:
        if len(data) > INLINE_BYTES:
            fields = await asyncio.to_thread(count_message_fields, kind.DESCRIPTOR, data, most_fields)
        else:
            fields = count_message_fields(kind.DESCRIPTOR, data, most_fields)
        hold_fields(hold, fields)
        return kind.FromString(data)
    except DecodeError:
        raise InputError(f"The message is not a valid {kind.DESCRIPTOR.name}.") from None


def hold_fields(hold: Hold, fields: int) -> None:
    hold.add(fields * FIELD_BYTES)


def count_message_fields(descriptor: Any, data: bytes, most: int) -> int:
    """The fields of a serialized message, at every depth. Raises InputError as soon as there are too many."""
    count, unread = 0, [(descriptor, 0, len(data))]
    while unread:
        descriptor, first, last = unread.pop()
        for field, start, end in _fields(descriptor, data, first, last):
            count += 1
            if field and field.message_type:
                unread.append((field.message_type, start, end))
            elif field and field.type not in STRINGS:
                count += end - start  # Packed numbers, of a byte or more each.
            _check(count, most)
    return count


def leading_strings(descriptor: Any, data: bytes, most_bytes: int) -> dict[str, str]:
    """The strings among a serialized message's first fields, by name, each cut to a length."""
    strings = {}
    with suppress(DecodeError):
        for field, start, end in islice(_fields(descriptor, data, 0, len(data)), LEADING_FIELDS):
            if field and field.type == FieldDescriptor.TYPE_STRING:
                strings[field.name] = data[start : min(end, start + most_bytes)].decode(errors="replace")
    return strings


def count_json_values(body: bytes, most: int) -> int:
    """The values of a JSON text, at every depth, or a few more. Raises InputError if there are too many."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"") if b'\\"' in body else body
    # Each value is at most two strings, its name and itself.
    _check(unescaped.count(b'"') // 4, most)
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    count = 1 + sum(map(outside_strings.count, (b",", b"[", b"{")))
    _check(count, most)
    return count


def _fields(descriptor: Any, data: bytes, position: int, end: int) -> Iterator[tuple[Any, int, int]]:
    """Each field of one message: its descriptor if it is known and has a length, and where its content lies."""
    known = descriptor.fields_by_number
    while position < end:
        tag, start = _varint(data, position)
        number, wire_type = divmod(tag, 8)
        field = None
        if wire_type == VARINT:
            _, position = _varint(data, start)
        elif wire_type in FIXED_BYTES:
            position = start + FIXED_BYTES[wire_type]
        elif wire_type == DELIMITED and number <= LARGEST_NUMBER:
            length, start = _varint(data, start)
            field, position = known.get(number), start + length
        else:
            raise DecodeError
        if position > end:
            raise DecodeError
        yield field, start, position


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """The number at a position, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    raise DecodeError


def _check(count: int, most: int) -> None:
    if count > most:
        raise InputError(f"The request has more than the limit of {most:,} fields.")
