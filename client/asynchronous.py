"""The client for asyncio. Its methods are those of `Client`, awaited."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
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
from tensorherd.wire.channels import CLIENT_KEEPALIVE, Contact, contact
from tensorherd.wire.status import calling


class _Connection:
    def __init__(self, reached: Contact) -> None:
        self.metadata, self.peer = reached.metadata, f"the coordinator at {reached.address}"
        self.channel = grpc.aio.secure_channel(*reached.dial(CLIENT_KEEPALIVE))
        self.methods = vars(ClusterStub(self.channel)) | vars(InferenceStub(self.channel))

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        try:
            with calling(self.peer):
                yield
        except asyncio.CancelledError:
            # This is how gRPC ends the calls on a channel that is closed.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise Unavailable("this client has been closed") from None


class AsyncClient:
    """It connects on its first call, and then belongs to that event loop until it is closed."""

    def __init__(self, token: str | os.PathLike[str] | None = None, *, timeout: float | str = 10) -> None:
        self._token, self._timeout = Token.find(token), ClientSettings.parse({"timeout": timeout}).timeout
        self._connection: _Connection | None = None
        self._connecting = asyncio.Lock()

    async def status(self) -> Status:
        return Status(await self._call("Status", Empty()))

    async def deploy(
        self,
        model: str | os.PathLike[str],
        *,
        progress: Callable[[DeploymentStatus], object] | None = None,
        **spec: Any,
    ) -> "AsyncModel":
        request = requests.deploy_request(model, spec)
        async with contextlib.aclosing(self._stream("Deploy", request)) as statuses:
            async for status in statuses:
                if progress:
                    progress(status)
        return AsyncModel(self, str(request.spec["name"]))

    def model(self, name: str) -> "AsyncModel":
        """Usable at once. Awaiting it checks that the deployment exists."""
        return AsyncModel(self, name)

    async def undeploy(self, name: str) -> None:
        await self._call("Undeploy", requests.named(name))

    async def identify(self) -> TokenInfo:
        info: TokenInfo = await self._call("Identify", Empty())
        return info

    async def create_token(self, name: str, scope: str, ttl: float | str | None = None) -> str:
        return str((await self._call("CreateToken", requests.token_request(name, scope, ttl))).token)

    async def tokens(self) -> list[TokenInfo]:
        return list((await self._call("ListTokens", Empty())).tokens)

    async def revoke_token(self, name: str) -> None:
        await self._call("RevokeToken", requests.named(name))

    async def remove_node(self, name: str) -> None:
        await self._call("RemoveNode", requests.named(name))

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _connected(self) -> _Connection:
        async with self._connecting:
            if self._connection is None:
                self._connection = _Connection(await asyncio.to_thread(contact, self._token, self._timeout))
            return self._connection

    async def _call(self, method: str, request: Any) -> Any:
        connection = await self._connected()
        with connection.calling():
            return await connection.methods[method](request, metadata=connection.metadata, timeout=self._timeout)

    async def _stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]:
        connection = await self._connected()
        replies = connection.methods[method](request, metadata=connection.metadata)
        try:
            with connection.calling():
                async for reply in replies:
                    yield reply
        finally:
            replies.cancel()


@dataclass(frozen=True)
class AsyncModel:
    client: AsyncClient
    name: str

    async def generate(self, prompt: Prompt, **options: Unpack[SamplingOptions]) -> Output:
        return Output.of([piece async for piece in self._pieces(prompt, options)])

    async def chat(self, messages: Messages, **options: Unpack[SamplingOptions]) -> Output:
        return Output.of([piece async for piece in self._pieces(requests.as_messages(messages), options)])

    async def stream(
        self, prompt: Prompt | Messages, **options: Unpack[SamplingOptions]
    ) -> AsyncGenerator[Output, None]:
        async with contextlib.aclosing(self._pieces(prompt, options)) as pieces:
            async for piece in pieces:
                yield Output.of([piece])

    async def undeploy(self) -> None:
        await self.client.undeploy(self.name)

    def __await__(self) -> Generator[Any, None, Self]:
        status = yield from self.client.status().__await__()
        status.deployment(self.name)
        return self

    def _pieces(self, prompt: Prompt | Messages, options: SamplingOptions) -> AsyncGenerator[Any, None]:
        return self.client._stream("Generate", requests.generate_request(self.name, prompt, options))
