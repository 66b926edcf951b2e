"""A client's channel to the coordinator that leads, whichever that is now."""

import contextlib
import os
import random
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import grpc

from tensorherd.errors import Disconnected, InvalidRequest, Unavailable
from tensorherd.retries import Backoff
from tensorherd.specs import ClientSettings
from tensorherd.tokens import Token
from tensorherd.units import Address
from tensorherd.v1.catalog_pb2_grpc import CatalogStub
from tensorherd.v1.cluster_pb2_grpc import ClusterStub
from tensorherd.v1.group_pb2_grpc import GroupsStub
from tensorherd.v1.inference_pb2 import Slice
from tensorherd.v1.inference_pb2_grpc import InferenceStub
from tensorherd.v1.job_pb2_grpc import JobsStub
from tensorherd.v1.parameters_pb2_grpc import ServersStub
from tensorherd.wire.channels import CLIENT_KEEPALIVE, MAX_MESSAGE_BYTES, Contact, contact
from tensorherd.wire.status import COORDINATORS_KEY, calling

Note = Callable[[Any, Any], bool]
"""Changes a request into one for what follows a reply, and says whether anything does."""


def methods(channel: Any) -> dict[str, Any]:
    inference = InferenceStub(channel)

    def generate(request: Any, **options: Any) -> Any:
        if request.ByteSize() <= MAX_MESSAGE_BYTES:
            return inference.Generate(request, **options)
        data = request.SerializeToString()
        return inference.GenerateLarge(
            (Slice(data=data[at : at + 2**20]) for at in range(0, len(data), 2**20)), **options
        )

    stubs = (kind(channel) for kind in (ClusterStub, CatalogStub, GroupsStub, JobsStub, ServersStub))
    return {name: method for stub in stubs for name, method in vars(stub).items()} | {"Generate": generate}


def relocated(token: Token, addresses: str) -> Token:
    """For a coordinator that has moved to `HOST[:PORT],...`. It must still show the CA that the token pins."""
    try:
        return token.also_at([Address.parse(each) for each in addresses.split(",") if each.strip()])
    except ValueError as error:
        raise InvalidRequest(f"the coordinator's address: {error}") from None


class Line:
    """To one coordinator."""

    def __init__(self, reached: Contact) -> None:
        self.contact, self.peer = reached, f"the coordinator at {reached.address}"
        self.channel = grpc.secure_channel(*reached.dial(CLIENT_KEEPALIVE))
        self.methods = methods(self.channel)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        try:
            with calling(self.peer):
                yield
        except ValueError:
            raise Disconnected(f"the connection to {self.peer} was closed") from None


class Connection:
    def __init__(self, token: Token, settings: ClientSettings) -> None:
        self._token = token = relocated(token, os.environ.get("TENSORHERD_COORDINATOR", ""))
        self.timeout, self._resume_timeout = settings.timeout, settings.resume_timeout
        self._replacing, self._closed, self._told = threading.Lock(), False, ""
        # With several addresses, a leader may be about to be chosen.
        self.line = Line(contact(token, self.timeout, patient=len(token.addresses) > 1))

    def call(self, method: str, request: Any, *, long: bool = False, repeatable: bool = True) -> Any:
        attempts = Attempts(self, self._resume_timeout if long else self.timeout)
        while True:
            try:
                with (line := self.line).calling():
                    options = {"metadata": line.contact.metadata, "timeout": None if long else self.timeout}
                    reply, call = line.methods[method].with_call(request, **options)
                self.learn(call.initial_metadata())
                return reply
            except Disconnected as error:
                if not repeatable:
                    raise
                attempts.reconnect(line, error)

    def open(self, method: str, request: Any) -> tuple[Any, Any]:
        """The first reply of a streaming call, and the call, which must be cancelled."""
        attempts = Attempts(self, self.timeout)
        while True:
            try:
                with (line := self.line).calling():
                    replies = line.methods[method](request, metadata=line.contact.metadata)
                    try:
                        first = next(replies, None)
                    except BaseException:
                        replies.cancel()
                        raise
                self.learn(replies.initial_metadata())
                return first, replies
            except Disconnected as error:
                attempts.reconnect(line, error)

    def stream(self, method: str, request: Any) -> Generator[Any, None, None]:
        """A call whose replies start again if it is made again."""
        return self.resumed(method, request, lambda *_: True)

    def resumed(self, method: str, request: Any, note: Note) -> Generator[Any, None, None]:
        attempts = Attempts(self, self._resume_timeout)
        while True:
            replies = None
            try:
                with (line := self.line).calling():
                    replies = line.methods[method](request, metadata=line.contact.metadata)
                    self.learn(replies.initial_metadata())
                    for reply in replies:
                        attempts.succeed()
                        more = note(request, reply)
                        yield reply
                        if not more:
                            break
                return
            except Disconnected as error:
                attempts.reconnect(line, error)
            finally:
                if replies:
                    replies.cancel()

    def learn(self, metadata: Any) -> None:
        """The leader names the other coordinators, which a token that is older than they are does not."""
        if (told := dict(tuple(metadata or ())).get(COORDINATORS_KEY)) not in (None, self._told):
            self._token, self._told = self._token.also_at(map(Address.parse, told.split(","))), told

    def replace(self, broken: Line, seconds: float) -> None:
        """Of several threads that find a line broken, one replaces it."""
        with self._replacing:
            if self._closed:
                raise Unavailable("this client has been closed")
            if self.line is broken:
                self.line = Line(contact(self._token, seconds, patient=True))
                broken.channel.close()
                if self._closed:
                    self.close()

    def close(self) -> None:
        self._closed = True
        self.line.channel.close()


class Attempts:
    """One call's tries at the coordinator since it last had a reply."""

    def __init__(self, connection: Connection, patience: float) -> None:
        self._connection, self._patience = connection, patience
        self._retries, self._deadline = 0, 0.0

    def succeed(self) -> None:
        self._retries = 0

    def reconnect(self, broken: Line, error: Disconnected) -> None:
        """Return when the call may be made again, or raise."""
        self._deadline = self._deadline if self._retries else time.monotonic() + self._patience
        while (left := self._deadline - time.monotonic()) > 0:
            time.sleep(Backoff().delay(self._retries, random.random()) if self._retries else 0)
            self._retries += 1
            try:
                return self._connection.replace(broken, min(left, self._connection.timeout))
            except Disconnected as latest:
                error = latest
        raise error
