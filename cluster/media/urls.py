"""The bytes behind a media URL. Messages never quote the URL, which may hold a password or a signature."""

import asyncio
import base64
import binascii
import string
from collections.abc import Callable, Iterator
from urllib.parse import quote, unquote_to_bytes

import aiohttp
from yarl import URL

from shardline.cluster.media.limits import MediaLimits
from shardline.models.errors import InputError

REDIRECTS = (301, 302, 303, 307, 308)
FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
URL_CHARACTERS = 2**16
"""The most in an http(s) URL. No web server takes one so long."""
SLICE_CHARACTERS = 2**16


async def fetch(url: str, limits: MediaLimits, most_bytes: int, on_chunk: Callable[[int], None]) -> bytes:
    """`on_chunk` hears the size of each part of a download, and may end it by raising."""
    if url[:5].lower() == "data:":
        return await asyncio.to_thread(embedded, url, most_bytes)
    if len(url) > URL_CHARACTERS:
        raise InputError(f"The URL is longer than the limit of {URL_CHARACTERS:,} characters.")
    try:
        async with asyncio.timeout(limits.url_seconds):
            return await download(parsed(url), limits, most_bytes, on_chunk)
    except InputError:
        raise
    except TimeoutError:
        raise InputError(f"The URL took longer to fetch than the limit of {limits.url_seconds:g} seconds.") from None
    except aiohttp.ClientSSLError:
        raise InputError("The URL's host did not offer a trusted TLS connection.") from None
    except ValueError:
        raise InputError("The URL, or one that it redirects to, is malformed.") from None
    except (aiohttp.ClientError, OSError):
        raise InputError("The URL's host could not be reached, or broke off its answer.") from None


def embedded(url: str, most_bytes: int) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise InputError("The data: URL has no comma before its content.")
    # At its longest a byte is 4/3 of a base64 digit, each escaped as three characters.
    check_size(len(payload) // 4 - 3, most_bytes)
    data = b"".join(_unquoted(payload))
    if header.lower().endswith(";base64"):
        digits = data.translate(FROM_URL_SAFE, string.whitespace.encode())
        try:
            data = base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
        except binascii.Error:
            raise InputError("The data: URL's content is not valid base64.") from None
    check_size(len(data), most_bytes)
    return data


def _unquoted(text: str) -> Iterator[bytes]:
    """The bytes of percent-encoded text, a slice at a time, since each escape takes many times its length to undo."""
    start = 0
    while start < len(text):
        end = start + SLICE_CHARACTERS
        if (escape := text.rfind("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(text[start:end])
        start = end


async def download(url: URL, limits: MediaLimits, most_bytes: int, on_chunk: Callable[[int], None]) -> bytes:
    async with aiohttp.ClientSession(
        trust_env=False,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        # Media is compressed already, and a small gzip body can unpack to any size.
        auto_decompress=False,
        headers={"Accept-Encoding": "identity", "User-Agent": "shardline"},
    ) as session:
        for hop in range(limits.url_redirects + 1):
            check_allowed(url, limits, "The URL's redirect" if hop else "The URL")
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in REDIRECTS or "Location" not in response.headers:
                    return await body_of(response, most_bytes, on_chunk)
                url = url.join(parsed(response.headers["Location"]))
    raise InputError(f"The URL redirects more than the limit of {limits.url_redirects} times.")


def parsed(url: str) -> URL:
    """Escapes stay as they were written, since a signature covers them."""
    return URL(quote(url, safe=string.punctuation), encoded=True)


def check_allowed(url: URL, limits: MediaLimits, subject: str) -> None:
    if url.scheme not in ("http", "https"):
        raise InputError(f"{subject} has a scheme that this server does not read.")
    if not limits.url_hosts:
        raise InputError("This server does not fetch http(s) URLs, so send the bytes or a data: URL.")
    host = (url.host_subcomponent or "").lower()
    names = {f"{host}:{url.port}", host} if url.is_default_port() else {f"{host}:{url.port}"}
    if names.isdisjoint(listed.lower() for listed in limits.url_hosts):
        raise InputError(f"{subject} names a host or port that this server may not fetch from.")


async def body_of(response: aiohttp.ClientResponse, most_bytes: int, on_chunk: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise InputError(f"The URL's host answered with HTTP status {response.status}.")
    check_size(response.content_length or 0, most_bytes)
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        check_size(len(body), most_bytes)
        on_chunk(len(chunk))
    return bytes(body)


def check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise InputError(f"The URL's content is larger than the limit of {most_bytes:,} bytes.")
