"""Who may call what, and whether the connection is encrypted."""

import hashlib
import ipaddress
import socket
import ssl
from pathlib import Path

import grpc

from shardline.cluster.config import ServerSettings
from shardline.cluster.gateway.errors import Refusal
from shardline.models.errors import SetupError


class Access:
    """Callers give a key as `authorization: Bearer KEY`. Keys are compared by digest, so timing tells nothing."""

    def __init__(self, settings: ServerSettings) -> None:
        is_exposed = not _is_loopback(settings.host)
        if is_exposed and not settings.api_keys and not settings.no_auth:
            raise SetupError(f"Listening on {settings.host} needs SHARDLINE_API_KEYS, or --no-auth to let anyone in.")
        if settings.admin_key in settings.api_keys:
            raise SetupError("The admin key must differ from every API key.")
        self._tenants = {_digest(key) for key in settings.api_keys}
        self._admin = _digest(settings.admin_key) if settings.admin_key else None
        self._admin_is_open = not (is_exposed or settings.api_keys or settings.admin_key)

    def tenant(self, authorization: str) -> bytes:
        """Names the caller. Caches are not shared between tenants."""
        if not self._tenants:
            return b""
        if (digest := _presented(authorization)) not in self._tenants:
            raise Refusal(grpc.StatusCode.UNAUTHENTICATED, "Send a valid API key as 'authorization: Bearer KEY'.")
        return digest

    def require_admin(self, authorization: str) -> None:
        if self._admin_is_open or _presented(authorization) == self._admin:
            return
        if not self._admin:
            raise Refusal(grpc.StatusCode.PERMISSION_DENIED, "Admin is off until the server has SHARDLINE_ADMIN_KEY.")
        raise Refusal(grpc.StatusCode.UNAUTHENTICATED, "Send the admin key as 'authorization: Bearer KEY'.")


def server_credentials(settings: ServerSettings) -> grpc.ServerCredentials | None:
    if not (files := _certificate_and_key(settings)):
        return None
    authority = settings.tls_client_ca.read_bytes() if settings.tls_client_ca else None
    pair = files[1].read_bytes(), files[0].read_bytes()
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=authority is not None)


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    """The same terms as `server_credentials`, for HTTP."""
    if not (files := _certificate_and_key(settings)):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(*files)
        if settings.tls_client_ca:
            context.load_verify_locations(settings.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise SetupError(f"The TLS files cannot be used for HTTP: {error}.") from None
    return context


def _certificate_and_key(settings: ServerSettings) -> tuple[Path, Path] | None:
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise SetupError("TLS needs both --tls-cert and --tls-key.")
    return settings.tls_cert, settings.tls_key


def _is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except socket.gaierror:
        raise SetupError(f"The host {host!r} is not an address of this machine.") from None


def _presented(authorization: str) -> bytes:
    scheme, _, key = authorization.partition(" ")
    return _digest(key.strip() if scheme.lower() == "bearer" else "")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
