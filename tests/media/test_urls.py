import asyncio
import gzip
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from shardline.cluster.media.limits import MediaLimits
from shardline.cluster.media.urls import fetch
from shardline.models.errors import InputError
from tests.support.media_files import data_url

PACKED = gzip.compress(bytes(100_000))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers)))
        route, _, query = self.path.partition("?")
        status, headers, body = {
            "/file": (200, {"Content-Length": 5}, b"media"),
            "/go": (302, {"Location": unquote(query), "Set-Cookie": "a=b"}, b""),
            "/loop": (307, {"Location": "/loop"}, b""),
            "/announced": (200, {"Content-Length": 10**9}, b""),
            "/unannounced": (200, {}, bytes(5000)),
            "/cut": (200, {"Content-Length": 50}, b"media"),
            "/packed": (200, {"Content-Encoding": "gzip"}, PACKED),
            "/slow": (200, {}, b""),
        }.get(route, (404, {}, b"secret"))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)
            for _ in range(100 if route == "/slow" else 0):
                self.wfile.write(b".")
                time.sleep(0.05)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        self.connections, self.requests = 0, []

    def verify_request(self, *_):
        self.connections += 1
        return True


def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


listed = pytest.fixture(serving, name="listed")
unlisted = pytest.fixture(serving, name="unlisted")


def fetched(url, *hosts, **limits):
    return asyncio.run(fetch(url, MediaLimits(url_hosts=hosts, **limits), 1000, lambda size: None))


def assert_refused(cause, url, *hosts, **limits):
    with pytest.raises(InputError, match=cause) as refusal:
        fetched(url, *hosts, **limits)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64,+/8+AQ==",
        "DATA:;charset=utf-8;BASE64,+/8+\r\nAQ",
        "data:;base64,-_8-AQ",
        "data:;base64,%2B%2F8%2BAQ%3D%3D",
        "data:,%FB%FF>%01",
    ],
)
def test_data_urls(url):
    assert fetched(url) == b"\xfb\xff>\x01"


def test_a_data_url_is_bounded_exactly():
    assert fetched(data_url(bytes(1000))) == bytes(1000)
    assert_refused("limit of 1,000 bytes", data_url(bytes(1001)))
    assert_refused("limit of 1,000 bytes", data_url(bytes(100_000)))


@pytest.mark.parametrize(("url", "cause"), [("data:secret", "no comma"), ("data:;base64,secret!?", "not valid base64")])
def test_malformed_data_urls(url, cause):
    assert_refused(cause, url)


def test_fetching_is_off_by_default(unlisted):
    assert_refused("does not fetch", f"{unlisted.url}/file?secret")
    assert unlisted.connections == 0


def test_a_listed_host_is_fetched_with_its_signature_intact(listed):
    path = "/file?signature=a%2Fb%7E%3D&name=a+b"
    assert fetched(listed.url + path, listed.host) == b"media"
    assert listed.requests[0][0] == path


def test_other_hosts_get_no_connection(listed, unlisted):
    for url in (
        f"{unlisted.url}/file?secret",
        f"http://{listed.host}@{unlisted.host}/file",
        f"{unlisted.url}/file#@{listed.host}",
        f"{listed.url}/go?{unlisted.url}/file?secret",
        f"{listed.url}/go?//{unlisted.host}/file",
    ):
        assert_refused("may not fetch from", url, listed.host)
    assert (listed.connections, unlisted.connections) == (2, 0)


def test_a_host_without_a_port_means_the_usual_port_only(unlisted):
    assert_refused("may not fetch from", f"{unlisted.url}/file", "127.0.0.1")
    assert unlisted.connections == 0


def test_no_file_is_read(listed, tmp_path):
    path = tmp_path / "secret.png"
    path.write_bytes(b"media")
    for url in (path.as_uri(), str(path), f"{listed.url}/go?{path.as_uri()}", f"ftp://{listed.host}/file", ""):
        assert_refused("scheme", url, listed.host)
    assert listed.connections == 1


def test_a_redirect_carries_no_password_or_cookie_to_the_next_host(listed, unlisted):
    url = f"http://me:secret@{listed.host}/go?/go?{unlisted.url}/file"
    assert fetched(url, listed.host, unlisted.host) == b"media"
    assert "Authorization" in listed.requests[0][1]
    assert {"Authorization", "Cookie"}.isdisjoint(unlisted.requests[0][1])


def test_the_environment_gives_no_proxy_or_password(listed, unlisted, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret")
    for name, value in {"http_proxy": unlisted.url, "no_proxy": "", "NETRC": str(tmp_path / "netrc")}.items():
        monkeypatch.setenv(name, value)
    assert fetched(f"{listed.url}/file", listed.host) == b"media"
    assert "Authorization" not in listed.requests[0][1]
    assert unlisted.connections == 0


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/missing", "status 404"),
        ("/loop", "limit of 5 times"),
        ("/announced", "limit of 1,000 bytes"),
        ("/unannounced", "limit of 1,000 bytes"),
        ("/cut", "broke off"),
        ("secret/file", "malformed"),
    ],
)
def test_failures_name_their_cause(listed, path, cause):
    assert_refused(cause, f"{listed.url}{path}?secret", listed.host)


def test_a_trickle_is_cut_off(listed):
    assert_refused(r"limit of 0\.3 seconds", f"{listed.url}/slow", listed.host, url_seconds=0.3)


def test_a_compressed_answer_is_not_unpacked(listed):
    assert fetched(f"{listed.url}/packed", listed.host) == PACKED
