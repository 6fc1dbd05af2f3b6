"""The HTTP port's TLS and health, and the processes that read large bodies."""

import asyncio
import os
import shutil
import ssl
import subprocess
import time
from contextlib import closing

import aiohttp
import pytest

from shardline.cluster.config import RequestLimits, ServerSettings
from shardline.cluster.gateway.budget import Budget, Hold
from shardline.cluster.gateway.errors import Refusal
from shardline.cluster.protocols.http import HttpListener
from shardline.cluster.protocols.openai_requests import read_chat
from shardline.cluster.protocols.readers import INLINE_BYTES, Readers


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_health_follows_readiness_behind_mutual_tls(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = "-newkey ed25519 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"openssl req -x509 -nodes -out {cert} -keyout {key} {subject}".split(), check=True)
    known, stranger = (ssl.create_default_context(cafile=cert) for _ in range(2))
    known.load_cert_chain(cert, key)

    async def scenario():
        listener = HttpListener(ServerSettings(tls_cert=cert, tls_key=key, tls_client_ca=cert), 0, RequestLimits())
        await listener.start(iter([True, False]).__next__, None, [])
        async with aiohttp.ClientSession(listener.url) as session:
            assert [(await session.get("/health", ssl=known)).status for _ in range(2)] == [200, 503]
            with pytest.raises(aiohttp.ClientError):
                await session.get("/health", ssl=stranger)
        await listener.stop()

    asyncio.run(scenario())


class Fatal:
    """Ends the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_large_body_is_read_off_the_event_loop_even_after_a_reader_dies():
    body = b'{"messages": [%s]}' % b",".join([b'{"role": "user", "content": "Hello there"}'] * 30_000)
    assert len(body) > INLINE_BYTES

    async def scenario():
        began = time.process_time()
        expected, inline = read_chat(body), time.process_time() - began
        with closing(Readers()) as readers, Hold(Budget(2**30)) as hold:
            with pytest.raises(Refusal, match="died"):
                await readers.read(Fatal(), body, hold, 2**17)
            began = time.process_time()
            answer = await readers.read(read_chat, body, hold, 2**17)
            assert time.process_time() - began < inline / 3
            assert answer == expected

    asyncio.run(scenario())
