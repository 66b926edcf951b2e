"""Plain mutual TLS, for threads that write and read for themselves. It proves the same certificates as gRPC does."""

import contextlib
import socket
import ssl

from tensorherd.units import Address

SILENT_SECONDS = 20


def dial(context: ssl.SSLContext, address: Address, name: str, seconds: float) -> ssl.SSLSocket:
    return _tuned(context.wrap_socket(socket.create_connection(address, seconds), server_hostname=name))


def accept(context: ssl.SSLContext, plain: socket.socket, seconds: float) -> tuple[ssl.SSLSocket, str]:
    """With the name in the caller's certificate."""
    plain.settimeout(seconds)
    secure = _tuned(context.wrap_socket(plain, server_side=True))
    return secure, "".join(str(name[1]) for name in (secure.getpeercert() or {}).get("subjectAltName", ()))


def read_exactly(connection: ssl.SSLSocket, size: int) -> bytearray:
    left = memoryview(data := bytearray(size))
    while left:
        if not (count := connection.recv_into(left)):
            raise ConnectionResetError("the connection was closed")
        left = left[count:]
    return data


def hang_up(connection: socket.socket) -> None:
    """Wakes any thread that is blocked on it, which then closes it."""
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


def _tuned(connection: ssl.SSLSocket) -> ssl.SSLSocket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # Or a firewall that has forgotten an idle connection would hang its next use.
    for name, value in (
        ("TCP_KEEPIDLE", SILENT_SECONDS),
        ("TCP_KEEPINTVL", 5),
        ("TCP_USER_TIMEOUT", 3000 * SILENT_SECONDS),
    ):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
