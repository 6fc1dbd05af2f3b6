"""Keys and TLS."""

import shutil
import subprocess

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from shardline import Client, ShardlineError
from shardline.cluster.config import ServerSettings
from shardline.cluster.gateway.access import Access
from shardline.cluster.gateway.errors import Refusal
from tests.support.serving import Serving

KEYS = {"SHARDLINE_API_KEYS": "first-key, second-key", "SHARDLINE_ADMIN_KEY": "admin-key"}
SECRET_PROMPT = "A prompt that is long enough to fill a block or two, and that no log may hold."


@pytest.mark.parametrize("settings", [{"host": "0.0.0.0", "no_auth": True}, {"api_keys": ("key",)}])
def test_admin_is_closed_beyond_loopback_or_once_there_are_keys(settings):
    for authorization in ("", "Bearer ", "Bearer key"):
        with pytest.raises(Refusal, match="Admin is off"):
            Access(ServerSettings(**settings)).require_admin(authorization)


@pytest.mark.cluster
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_keys_and_mutual_tls(tiny, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"openssl req -x509 -newkey rsa:2048 -nodes -out {cert} -keyout {key} {names}".split(), check=True)
    flags = "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", cert
    with Serving(tmp_path, tiny("llava"), *flags, env=KEYS) as server:

        def client(api_key=None):
            return Client(server.address, api_key=api_key, tls_ca=cert, tls_cert=cert, tls_key=key)

        def refusal(call, *arguments):
            with pytest.raises(ShardlineError) as caught:
                call(*arguments)
            return caught.value.code

        def cached(api_key):
            return client(api_key).generate(SECRET_PROMPT, max_tokens=1).usage.cached_tokens > 0

        assert [cached("first-key"), cached("second-key"), cached("first-key")] == [False, False, True]
        assert len(client("admin-key").status()) == 1
        for wrong in (None, "wrong", "admin-key"):
            assert refusal(client(wrong).generate, "Hi") == refusal(client(wrong).models) == StatusCode.UNAUTHENTICATED
        assert refusal(client("first-key").status) == StatusCode.UNAUTHENTICATED
        assert refusal(Client(server.address, api_key="first-key").models) == StatusCode.UNAVAILABLE
        assert refusal(Client(server.address, api_key="first-key", tls_ca=cert).models) == StatusCode.UNAVAILABLE
        credentials = grpc.ssl_channel_credentials(cert.read_bytes(), key.read_bytes(), cert.read_bytes())
        health = health_pb2_grpc.HealthStub(grpc.secure_channel(server.address, credentials))
        assert health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
    assert "-key" not in server.log.read_text()
    assert SECRET_PROMPT not in server.log.read_text()
