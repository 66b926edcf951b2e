"""The client for ordinary code. One may be shared between threads."""

import functools
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, Unpack

from google.protobuf.empty_pb2 import Empty

from tensorherd.client import deploying, requests
from tensorherd.client.connection import Connection
from tensorherd.client.requests import Messages, ModelName, Prompt, SamplingOptions
from tensorherd.client.results import Output, Status
from tensorherd.specs import ClientSettings
from tensorherd.tokens import Token
from tensorherd.v1.cluster_pb2 import TokenInfo

if TYPE_CHECKING:
    from tensorherd.client.weights import Weights


class Client:
    """`token` is the text or a file with it; by default `TENSORHERD_TOKEN`, then the one from `tensorherd login`.

    `timeout` bounds connecting and each short call. Deploying and generating take as long as they need. `disk` bounds
    this user's cache of weights: by default a tenth of the free space, and 0 for none.
    """

    def __init__(
        self, token: str | os.PathLike[str] | None = None, *, timeout: float | str = 10, disk: int | str | None = None
    ) -> None:
        self._settings = ClientSettings.parse({"timeout": timeout, "disk": disk})
        self.connection = Connection(Token.find(token), self._settings.timeout)
        self._call = self.connection.call

    @functools.cached_property
    def weights(self) -> "Weights":
        from tensorherd.client.weights import Weights

        return Weights(self.connection, self._settings.disk)

    def status(self) -> Status:
        return Status(self._call("Status", Empty()))

    def deploy(
        self,
        /,
        model: ModelName,
        *,
        progress: deploying.Shown = None,
        upload_progress: Callable[[int, int], object] | None = None,
        **spec: Any,
    ) -> "Model":
        """Return when the model is ready. The other keywords are the keys of a deployment spec."""
        return Model(
            self, deploying.deploy(self.connection, lambda: self.weights, model, spec, (progress, upload_progress))
        )

    def model(self, name: str) -> "Model":
        """One that is already deployed."""
        self.status().deployment(name)
        return Model(self, name)

    def undeploy(self, name: str) -> None:
        self._call("Undeploy", requests.named(name))

    def identify(self) -> TokenInfo:
        """The name, scope and expiry of this client's token."""
        info: TokenInfo = self._call("Identify", Empty())
        return info

    def create_token(self, name: str, scope: str, ttl: float | str | None = None) -> str:
        return str(self._call("CreateToken", requests.token_request(name, scope, ttl)).token)

    def tokens(self) -> list[TokenInfo]:
        return list(self._call("ListTokens", Empty()).tokens)

    def revoke_token(self, name: str) -> None:
        self._call("RevokeToken", requests.named(name))

    def remove_node(self, name: str) -> None:
        self._call("RemoveNode", requests.named(name))

    def close(self) -> None:
        self.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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
        return self.client.connection.stream("Generate", requests.generate_request(self.name, prompt, options))
