"""The client for ordinary code. One may be shared between threads."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Self, Unpack

import grpc
from google.protobuf.empty_pb2 import Empty

from tensorherd.client import requests
from tensorherd.client.requests import Messages, Prompt, SamplingOptions
from tensorherd.client.results import Output, Status
from tensorherd.errors import Unavailable
from tensorherd.specs import ClientSettings
from tensorherd.tokens import Token
from tensorherd.v1.cluster_pb2 import DeploymentStatus, TokenInfo
from tensorherd.v1.cluster_pb2_grpc import ClusterStub
from tensorherd.v1.inference_pb2_grpc import InferenceStub
from tensorherd.wire.channels import CLIENT_KEEPALIVE, contact
from tensorherd.wire.status import calling


class Client:
    """`token` is the text or a file with it; by default `TENSORHERD_TOKEN`, then the one from `tensorherd login`.

    `timeout` bounds connecting and each short call. Deploying and generating take as long as they need.
    """

    def __init__(self, token: str | os.PathLike[str] | None = None, *, timeout: float | str = 10) -> None:
        self._timeout = ClientSettings.parse({"timeout": timeout}).timeout
        self._contact = contact(Token.find(token), self._timeout)
        self._peer = f"the coordinator at {self._contact.address}"
        self._channel = grpc.secure_channel(*self._contact.dial(CLIENT_KEEPALIVE))
        self._cluster, self._inference = ClusterStub(self._channel), InferenceStub(self._channel)

    def status(self) -> Status:
        return Status(self._call(self._cluster.Status, Empty()))

    def deploy(
        self,
        model: str | os.PathLike[str],
        *,
        progress: Callable[[DeploymentStatus], object] | None = None,
        **spec: Any,
    ) -> "Model":
        """Return when the model is ready. The keywords are the keys of a deployment spec."""
        request = requests.deploy_request(model, spec)
        for status in self._stream(self._cluster.Deploy, request):
            if progress:
                progress(status)
        return Model(self, str(request.spec["name"]))

    def model(self, name: str) -> "Model":
        """One that is already deployed."""
        self.status().deployment(name)
        return Model(self, name)

    def undeploy(self, name: str) -> None:
        self._call(self._cluster.Undeploy, requests.named(name))

    def identify(self) -> TokenInfo:
        """The name, scope and expiry of this client's token."""
        info: TokenInfo = self._call(self._cluster.Identify, Empty())
        return info

    def create_token(self, name: str, scope: str, ttl: float | str | None = None) -> str:
        return str(self._call(self._cluster.CreateToken, requests.token_request(name, scope, ttl)).token)

    def tokens(self) -> list[TokenInfo]:
        return list(self._call(self._cluster.ListTokens, Empty()).tokens)

    def revoke_token(self, name: str) -> None:
        self._call(self._cluster.RevokeToken, requests.named(name))

    def remove_node(self, name: str) -> None:
        self._call(self._cluster.RemoveNode, requests.named(name))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Any, request: Any) -> Any:
        with self._calling():
            return method(request, metadata=self._contact.metadata, timeout=self._timeout)

    def _stream(self, method: Any, request: Any) -> Generator[Any, None, None]:
        with self._calling():
            replies = method(request, metadata=self._contact.metadata)
            try:
                yield from replies
            finally:
                replies.cancel()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            with calling(self._peer):
                yield
        except ValueError:
            raise Unavailable("this client has been closed") from None


@dataclass(frozen=True)
class Model:
    """A deployment."""

    client: Client
    name: str

    def generate(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> Output:
        """Continue text, or a list of token ids."""
        return Output.of(self._pieces(prompt, options))

    def chat(self, messages: Messages, **options: Unpack[SamplingOptions]) -> Output:
        return Output.of(self._pieces(requests.as_messages(messages), options))

    def stream(self, prompt: Prompt | Messages, **options: Unpack[SamplingOptions]) -> Generator[Output, None, None]:
        """The pieces of an answer as they come. Closing or dropping the iterator cancels the rest."""
        return (Output.of([piece]) for piece in self._pieces(prompt, options))

    def undeploy(self) -> None:
        self.client.undeploy(self.name)

    def _pieces(self, prompt: Prompt | Messages, options: SamplingOptions) -> Iterator[Any]:
        return self.client._stream(
            self.client._inference.Generate, requests.generate_request(self.name, prompt, options)
        )
