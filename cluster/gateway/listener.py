"""The gRPC server itself: its port, limits, health and reflection."""

import asyncio
import socket

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardline.cluster.config import RequestLimits, ServerSettings
from shardline.cluster.gateway.access import Access, server_credentials
from shardline.cluster.gateway.budget import Budget
from shardline.cluster.gateway.interceptor import ADMIN, Interceptor
from shardline.models.errors import SetupError
from shardline.protos import inference_pb2

INFERENCE = inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name
LIVENESS = "liveness"
"""A health service that is SERVING for as long as the process answers."""
WINDOW_BYTES = 4 * 2**20


class Listener:
    def __init__(self, settings: ServerSettings, limits: RequestLimits) -> None:
        self.access = Access(settings)
        self.budget = Budget(limits.held_bytes)
        self._interceptor = Interceptor(self.access, self.budget, limits)
        self.server = grpc.aio.server(
            interceptors=[self._interceptor],
            options=[
                ("grpc.max_receive_message_length", limits.request_bytes),
                ("grpc.max_send_message_length", -1),
                ("grpc.so_reuseport", 0),  # Otherwise a second server on the port would silently take half the calls.
                # Left to tune itself, the window grows until whole messages arrive before their calls are seen.
                ("grpc.http2.bdp_probe", 0),
                ("grpc.http2.lookahead_bytes", WINDOW_BYTES),
                ("grpc.http2.max_frame_size", WINDOW_BYTES),
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.min_ping_interval_without_data_ms", 1000),
                ("grpc.http2.max_ping_strikes", 0),
                ("grpc.server.max_pending_requests", 2**16),  # By default a burst of over 1,000 calls is shed.
                ("grpc.server.max_pending_requests_hard_limit", 2**17),
                # By default a call that has waited for 30 s is dropped as CANCELLED, with no word to the server.
                ("grpc.server_max_unrequested_time_in_server", 24 * 3600),
            ],
        )
        self.address = f"{bracketed(settings.host)}:{self._bind(settings)}"
        self._health = health.aio.HealthServicer()
        self._health_services = {"", INFERENCE}
        self._announcing: asyncio.Task[None] | None = None
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.server)
        reflection.enable_server_reflection(
            [INFERENCE, ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME], self.server
        )

    async def start(self, answering: set[str]) -> None:
        await self._announce(answering)
        self._interceptor.uploads.note_idle_memory()
        await self.server.start()

    def announce(self, answering: set[str]) -> None:
        """`answering` is the models that would answer a request. Each is also a health service."""
        self._announcing = asyncio.create_task(self._announce(answering))

    async def _announce(self, answering: set[str]) -> None:
        self._health_services |= answering
        serving = answering | {LIVENESS} | ({"", INFERENCE} if answering else set())
        status = health_pb2.HealthCheckResponse
        for service in self._health_services | {LIVENESS}:
            await self._health.set(service, status.SERVING if service in serving else status.NOT_SERVING)

    def _bind(self, settings: ServerSettings) -> int:
        address = f"{bracketed(settings.host)}:{settings.port}"
        try:
            credentials = server_credentials(settings)
            # Tried first with a plain socket, because gRPC does not say why it cannot bind.
            listening_socket(settings.host, settings.port).close()
            return (
                self.server.add_secure_port(address, credentials)
                if credentials
                else self.server.add_insecure_port(address)
            )
        except OSError as error:
            raise SetupError(f"Cannot listen on {address}: {error}.") from None
        except RuntimeError as error:
            if isinstance(error, SetupError):
                raise
            raise SetupError(f"Cannot listen on {address}; check the TLS certificate and key.") from None


def listening_socket(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise SetupError(f"Cannot listen on {bracketed(host)}:{port}: {str(error).partition(' (while')[0]}.") from None


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
