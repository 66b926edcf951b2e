"""A TLS server on which every call but the health check passes one guard."""

import asyncio
import contextlib
import errno
import inspect
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tensorherd.errors import ConfigError, HangingUp, TensorherdError
from tensorherd.release import check_protocol
from tensorherd.settings import DaemonSettings
from tensorherd.tasks import run_together
from tensorherd.units import Address
from tensorherd.wire.certificates import Credentials
from tensorherd.wire.channels import MAX_MESSAGE_BYTES, keepalive_options
from tensorherd.wire.status import KIND_KEY, to_message

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
REFLECTION = reflection.SERVICE_NAME
RECHECK_SECONDS = 2
_BIND_PROBLEMS = {
    errno.EADDRINUSE: "the port is in use; stop what holds it, or choose another",
    errno.EADDRNOTAVAIL: "this host has no such address",
}
_SHAPES: dict[str, Callable[..., Any]] = {
    "unary_unary": grpc.unary_unary_rpc_method_handler,
    "unary_stream": grpc.unary_stream_rpc_method_handler,
    "stream_unary": grpc.stream_unary_rpc_method_handler,
    "stream_stream": grpc.stream_stream_rpc_method_handler,
}


@dataclass(frozen=True)
class Call:
    """What a guard sees."""

    service: str
    method: str
    metadata: dict[str, Any]
    holder: str
    """The name in the caller's certificate, on a port with mutual TLS."""

    @classmethod
    def of(cls, context: Context, path: str = "//") -> "Call":
        service, _, method = path.lstrip("/").partition("/")
        holder = b"".join(context.peer_identities() or ()).decode()  # Each of our certificates has one name.
        return cls(service, method, dict(tuple(context.invocation_metadata() or ())), holder)

    @property
    def user_agent(self) -> str:
        return str(self.metadata.get("user-agent", ""))


Guard = Callable[[Call], Callable[[], object]]
"""Returns a check that raises unless the call may go on. It runs first, and again while a stream lasts."""


class _Guarded(grpc.aio.ServerInterceptor):
    def __init__(self, guard: Guard, daemon: str) -> None:
        self._guard, self._daemon = guard, daemon
        self.greeting: tuple[tuple[str, str], ...] = ()

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        path, handler = handler_call_details.method, await continuation(handler_call_details)
        if path.startswith(f"/{health.SERVICE_NAME}/") and handler:
            return handler
        # Whoever may list the methods may learn that one is missing. grpcurl first asks for a newer reflection.
        guarded_as = path if handler else f"/{REFLECTION}/"
        handler = handler or grpc.stream_stream_rpc_method_handler(_unimplemented)
        shape = next(shape for shape in _SHAPES if getattr(handler, shape))
        behaviour = getattr(handler, shape)

        async def guarded(request: Any, context: Context) -> Any:
            async with _reporting(path, context):
                check = self._guard(call := Call.of(context, guarded_as))
                check()
                check_protocol(call.user_agent, self._daemon)
                if self.greeting:
                    await context.send_initial_metadata(self.greeting)
                if inspect.isawaitable(outcome := behaviour(request, context)):
                    return await outcome
                await run_together(_relay(outcome, context, check), _keep_checking(check))
            return None

        return _SHAPES[shape](guarded, handler.request_deserializer, handler.response_serializer)


async def _relay(outcome: Any, context: Context, check: Callable[[], object]) -> None:
    # gRPC would leave a cancelled generator to the collector, and its `finally` with it.
    async with contextlib.aclosing(outcome) as replies:
        async for reply in replies:
            check()
            await context.write(reply)


async def _keep_checking(check: Callable[[], object]) -> None:
    while True:
        await asyncio.sleep(RECHECK_SECONDS)
        check()


async def _unimplemented(_: object, context: Context) -> None:
    await context.abort(grpc.StatusCode.UNIMPLEMENTED, "no such method")


@contextlib.asynccontextmanager
async def _reporting(path: str, context: Context) -> AsyncIterator[None]:
    try:
        yield
    except grpc.aio.AbortError:
        raise
    except grpc.aio.BaseError:
        log.debug("the caller of %s left", path)
    except Exception as error:
        if not isinstance(error, TensorherdError):
            log.exception("%s failed", path)
            error = TensorherdError(f"internal error ({type(error).__name__}); see the daemon's log")
        message = to_message(error)
        trailers = () if isinstance(error, HangingUp) else ((KIND_KEY, message.kind),)
        await context.abort(grpc.StatusCode[error.status], message.message, trailers)


class Server:
    """Add servicers to `grpc`, then `listen`, then `start`."""

    def __init__(
        self,
        settings: DaemonSettings,
        guard: Guard,
        credentials: Callable[[], Credentials],
        *,
        mutual: bool,
        most_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        options = [
            *keepalive_options(settings.keepalive),
            ("grpc.max_receive_message_length", most_bytes),
            ("grpc.so_reuseport", 0),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 100),
        ]
        self.guarded = _Guarded(guard, "the worker" if mutual else "the coordinator")
        """Its `greeting` is metadata for every caller that passes the guard."""
        self.grpc = grpc.aio.server(interceptors=[self.guarded], options=options)
        self._settings, self._credentials, self._mutual = settings, credentials, mutual
        self._served = credentials()
        self._health = health.aio.HealthServicer()

    def listen(self, host: str, ports: range) -> int:
        """Bind the first of `ports` that is free."""
        while True:
            # A bind uses up the first certificate, also when it fails.
            tls = grpc.dynamic_ssl_server_credentials(self._configuration(), self._renewed, self._mutual)
            port = check_free(host, ports)
            with contextlib.suppress(RuntimeError):  # Another process took it meanwhile.
                return self.grpc.add_secure_port(str(Address(host, port)), tls)
            if port in ports and not (ports := ports[ports.index(port) + 1 :]):
                raise ConfigError(f"cannot listen on {Address(host, port)}")

    async def start(self, *services: str) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        reflection.enable_server_reflection([*services, health.SERVICE_NAME, REFLECTION], self.grpc)
        for service in services:
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        await self.grpc.start()

    async def stop(self, *, at_once: bool = False) -> None:
        await self._health.enter_graceful_shutdown()
        await self.grpc.stop(0 if at_once else self._settings.stop_timeout)

    def _configuration(self) -> grpc.ServerCertificateConfiguration:
        """gRPC shows the certificate with the name that a caller asks for, or else the first."""
        pairs = [(self._served.key, each) for each in (self._served.card, self._served.certificate) if each]
        return grpc.ssl_server_certificate_configuration(pairs, self._served.authority if self._mutual else None)

    def _renewed(self) -> Any:
        """gRPC asks before each handshake; None keeps what it has."""
        current = self._credentials()
        if current == self._served:
            return None
        self._served = current
        return self._configuration()


def check_free(host: str, ports: Sequence[int]) -> int:
    """The first of `ports` that can be bound. gRPC does not say why a bind failed."""
    with bind_free(host, ports) as bound:
        return int(bound.getsockname()[1])


def bind_free(host: str, ports: Sequence[int]) -> socket.socket:
    for port in ports:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            cause = _BIND_PROBLEMS.get(error.errno or 0, error.strerror)
    raise ConfigError(f"cannot listen on {Address(host, ports[0])}{f'-{ports[-1]}' * (len(ports) > 1)}: {cause}")
