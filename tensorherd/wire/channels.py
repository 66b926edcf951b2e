"""Dialling coordinators and workers."""

import socket
import ssl
import threading
import time
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import grpc

from tensorherd.errors import Disconnected, TensorherdError, Unauthenticated
from tensorherd.release import USER_AGENT
from tensorherd.tokens import Token
from tensorherd.units import Address
from tensorherd.wire.certificates import COORDINATOR, Credentials, holder_name, pinned_authority, untimely

MAX_MESSAGE_BYTES, MAX_REPLY_BYTES = 4 * 2**20, 2**31 - 1
"""From a caller, which may be a stranger; and from a server, whose certificate has been checked."""
CLIENT_KEEPALIVE = 5
RETRY_SECONDS = 0.2
Options = list[tuple[str, Any]]


def keepalive_options(seconds: float) -> Options:
    """Without `ping_timeout_ms`, a frozen peer takes a minute to notice."""
    shares = {"grpc.keepalive_time_ms": 0.25, "grpc.keepalive_timeout_ms": 1, "grpc.http2.ping_timeout_ms": 1}
    return [
        *((name, min(int(max(seconds * share, 0.2) * 1000), 2**31 - 1)) for name, share in shares.items()),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _dial_options(name: str, keepalive: float) -> Options:
    return [
        *keepalive_options(keepalive),
        ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
        ("grpc.ssl_target_name_override", name),
        ("grpc.primary_user_agent", USER_AGENT),
        ("grpc.enable_http_proxy", 0),
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 1000),
        # Otherwise a new channel inherits the connection, and the back-off, of an old one.
        ("grpc.use_local_subchannel_pool", 1),
    ]


def dial_worker(
    address: str, node_id: str, credentials: Credentials, keepalive: float
) -> tuple[str, grpc.ChannelCredentials, Options]:
    """The arguments of `secure_channel`, for mutual TLS to exactly that worker."""
    tls = grpc.ssl_channel_credentials(credentials.authority, credentials.key, credentials.certificate)
    return f"dns:///{address}", tls, _dial_options(holder_name("worker", node_id), keepalive)


def worker_channel(address: str, node_id: str, credentials: Credentials, keepalive: float) -> grpc.aio.Channel:
    return grpc.aio.secure_channel(*dial_worker(address, node_id, credentials, keepalive))


@dataclass(frozen=True)
class Contact:
    """A coordinator that showed the CA which a token pins."""

    token: Token
    address: Address
    authority: bytes
    local_host: str
    """The address from which this host reaches it."""

    def dial(self, keepalive: float) -> tuple[str, grpc.ChannelCredentials, Options]:
        """The arguments of `secure_channel`, blocking or not."""
        tls = grpc.ssl_channel_credentials(self.authority)
        return f"dns:///{self.address}", tls, _dial_options(COORDINATOR, keepalive)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token.encode()}"),)


def contact(token: Token, timeout: float, *, patient: bool = False) -> Contact:
    """Try all of a token's addresses at once; if `patient`, again and again. Only a leader listens.

    No secret is sent until gRPC has verified the server against the CA.
    """
    deadline, outcomes, found = time.monotonic() + timeout, SimpleQueue[Contact | TensorherdError](), threading.Event()

    def greet(address: Address) -> None:
        while True:
            try:
                return outcomes.put(_greet(token, address, max(deadline - time.monotonic(), RETRY_SECONDS)))
            except TensorherdError as problem:
                if not (patient and problem.retryable) or found.wait(RETRY_SECONDS) or time.monotonic() >= deadline:
                    return outcomes.put(problem)

    for address in token.addresses:
        threading.Thread(target=greet, args=(address,), daemon=True).start()
    problems = []
    try:
        for _ in token.addresses:
            if isinstance(outcome := outcomes.get(), Contact):
                return outcome
            problems.append(outcome)
    finally:
        found.set()
    raise type(min(problems, key=lambda problem: problem.retryable))("; ".join(map(str, problems)))


def _greet(token: Token, address: Address, timeout: float) -> Contact:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection((address.host, address.port), timeout) as plain,
            context.wrap_socket(plain) as connection,
        ):
            leaf, local_host = connection.getpeercert(binary_form=True), connection.getsockname()[0]
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Disconnected(f"no coordinator answers at {address} ({cause})") from None
    authority = pinned_authority(leaf or b"", token.pin)
    if authority is None:
        raise Unauthenticated(f"the token is for another cluster than the one at {address}")
    if cause := untimely(leaf or b"", authority):
        raise Disconnected(f"the coordinator at {address} cannot be trusted: {cause}")
    return Contact(token, address, authority, local_host)
