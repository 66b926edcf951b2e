"""A client's channel to the coordinator."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import grpc

from tensorherd.errors import Unavailable
from tensorherd.tokens import Token
from tensorherd.v1.catalog_pb2_grpc import CatalogStub
from tensorherd.v1.cluster_pb2_grpc import ClusterStub
from tensorherd.v1.inference_pb2_grpc import InferenceStub
from tensorherd.wire.channels import CLIENT_KEEPALIVE, contact
from tensorherd.wire.status import calling


class Connection:
    def __init__(self, token: Token, timeout: float) -> None:
        self.contact, self.timeout = contact(token, timeout), timeout
        self.peer = f"the coordinator at {self.contact.address}"
        self._channel = grpc.secure_channel(*self.contact.dial(CLIENT_KEEPALIVE))
        self._methods: dict[str, Any] = {}
        for stub in (ClusterStub, InferenceStub, CatalogStub):
            self._methods |= vars(stub(self._channel))

    def call(self, method: str, request: Any, *, long: bool = False) -> Any:
        with self.calling():
            return self._methods[method](
                request, metadata=self.contact.metadata, timeout=None if long else self.timeout
            )

    def open(self, method: str, request: Any) -> Any:
        """The replies of a streaming call, to be read within `calling` and cancelled."""
        with self.calling():
            return self._methods[method](request, metadata=self.contact.metadata)

    def stream(self, method: str, request: Any) -> Generator[Any, None, None]:
        replies = self.open(method, request)
        try:
            with self.calling():
                yield from replies
        finally:
            replies.cancel()

    def close(self) -> None:
        self._channel.close()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        try:
            with calling(self.peer):
                yield
        except ValueError:
            raise Unavailable("this client has been closed") from None
