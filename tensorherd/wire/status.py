"""Errors on the wire: a gRPC status, and the name of the error's class beside it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import grpc

from tensorherd.errors import Disconnected, HangingUp, Incompatible, InvalidRequest, TensorherdError, Unavailable, named
from tensorherd.v1.model_pb2 import Error

KIND_KEY = "tensorherd-error"
COORDINATORS_KEY = "tensorherd-coordinators"
"""Where there may be several, each reply starts with their addresses."""
MAX_MESSAGE_CHARACTERS = 2000
"""gRPC drops a reply whose trailers pass 8 KiB."""


def to_message(error: TensorherdError) -> Error:
    text = str(error).encode(errors="backslashreplace")[:MAX_MESSAGE_CHARACTERS].decode(errors="ignore")
    return Error(
        kind=(Unavailable if isinstance(error, Disconnected | HangingUp) else type(error)).__name__, message=text
    )


def from_message(error: Error) -> TensorherdError:
    return named(error.kind, error.message)


def unreachable(caller: str, peer: str, address: str, cause: object) -> Unavailable:
    return Unavailable(
        f"{caller} cannot reach {peer} at {address}: {cause}. "
        f"If {peer} is up, open that port between them, or give it another --advertise."
    )


@contextlib.contextmanager
def calling(peer: str) -> Iterator[None]:
    """Raise what goes wrong in calls to `peer` as the TensorherdError that it stands for."""
    try:
        yield
    except grpc.RpcError as error:
        raise _translate(error, peer) from None


def _translate(error: Any, peer: str) -> TensorherdError:
    details = error.details() or error.code().name
    if kind := dict(tuple(error.trailing_metadata() or ())).get(KIND_KEY):
        return named(kind, details)
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return InvalidRequest(f"the message is too large for {peer}: {details}")
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return Incompatible(f"{peer} runs an older tensorherd, which lacks this call; upgrade it")
    if error.code() == grpc.StatusCode.UNKNOWN:
        return TensorherdError(f"{peer} failed the call: {details}")
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return Unavailable(f"{peer} did not answer in time")
    return Disconnected(f"{peer} does not answer ({details.rpartition('last error: ')[2]})")
