"""The client for asyncio. Its methods are those of `Client`, awaited, but for those of a training loop, which blocks.

Answers stream on the event loop itself. Everything else is rare or long, and runs `Client`'s own code on a thread.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

import grpc

from tensorherd.client import requests
from tensorherd.client.blocking import Client, Model
from tensorherd.client.connection import Attempts, Line, Note, methods
from tensorherd.client.requests import Messages, ModelName, Prompt, SamplingOptions
from tensorherd.client.results import Output
from tensorherd.client.training.jobs import POLL_SECONDS, Jobs
from tensorherd.client.weights import Weights
from tensorherd.errors import Disconnected, Unavailable
from tensorherd.specs import ClientSettings
from tensorherd.states import ENDED_JOBS
from tensorherd.tasks import in_thread
from tensorherd.tokens import Token
from tensorherd.v1.cluster_pb2 import Event, EventsRequest
from tensorherd.v1.job_pb2 import JobStatus
from tensorherd.wire.channels import CLIENT_KEEPALIVE
from tensorherd.wire.status import calling

P = ParamSpec("P")
T = TypeVar("T")


def _awaited(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], Awaitable[T]]:
    """Progress is reported on the event loop, and is where a call that was cancelled stops."""
    reports = [name for name in ("progress", "upload_progress") if name in inspect.signature(method).parameters]

    @functools.wraps(method)
    async def call(self: Any, /, *args: Any, **options: Any) -> T:
        loop, cancelled = asyncio.get_running_loop(), threading.Event()

        def report(shown: Callable[..., object] | None, *values: object) -> None:
            if cancelled.is_set():
                raise Unavailable("the call was cancelled")
            if shown:
                loop.call_soon_threadsafe(shown, *values)

        options |= {name: functools.partial(report, options.get(name)) for name in reports}
        try:
            return await in_thread(functools.partial(method, await self._blocking(), *args, **options))
        finally:
            cancelled.set()

    return call


class AsyncClient:
    """It connects on its first call, and then belongs to that event loop until it is closed."""

    def __init__(
        self,
        token: str | os.PathLike[str] | None = None,
        *,
        timeout: float | str = 10,
        resume_timeout: float | str = 60,
        disk: int | str | None = None,
    ) -> None:
        self._settings = ClientSettings.parse({"timeout": timeout, "resume_timeout": resume_timeout, "disk": disk})
        self._token = Token.find(token)
        self._client: Client | None = None
        self._dialled: tuple[Line, grpc.aio.Channel] | None = None
        self._connecting = asyncio.Lock()

    @property
    def weights(self) -> "AsyncWeights":
        return AsyncWeights(self)

    @property
    def jobs(self) -> "AsyncJobs":
        return AsyncJobs(self)

    status = _awaited(Client.status)
    doctor = _awaited(Client.doctor)
    failures = _awaited(Client.failures)
    remove_parameters = _awaited(Client.remove_parameters)
    undeploy = _awaited(Client.undeploy)
    identify = _awaited(Client.identify)
    create_token = _awaited(Client.create_token)
    authority = _awaited(Client.authority)
    tokens = _awaited(Client.tokens)
    revoke_token = _awaited(Client.revoke_token)
    remove_node = _awaited(Client.remove_node)
    drain_node = _awaited(Client.drain_node)
    resume_node = _awaited(Client.resume_node)
    backup = _awaited(Client.backup)
    allow_collection = _awaited(Client.allow_collection)
    update = _awaited(Client.update)
    plan = _awaited(Client.plan)
    apply = _awaited(Client.apply)
    _deploy = _awaited(Client.deploy)

    async def deploy(self, model: ModelName, **spec: Any) -> "AsyncModel":
        return AsyncModel(self, (await self._deploy(model, **spec)).name)

    def model(self, name: str) -> "AsyncModel":
        """Usable at once. Awaiting it checks that the deployment exists."""
        return AsyncModel(self, name)

    def events(self, *, follow: bool = False) -> AsyncGenerator[Event, None]:
        return self._resumed("Events", EventsRequest(follow=follow), requests.note_event)

    async def close(self) -> None:
        client, dialled, self._client, self._dialled = self._client, self._dialled, None, None
        if client:
            client.close()
        if dialled:
            await dialled[1].close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _blocking(self) -> Client:
        async with self._connecting:
            if self._client is None:
                self._client = await in_thread(lambda: Client(self._token.encode(), **self._settings.model_dump()))
            return self._client

    async def _resumed(self, method: str, request: Any, note: Note) -> AsyncGenerator[Any, None]:
        """The twin of `Connection.resumed`."""
        connection = (await self._blocking()).connection
        attempts = Attempts(connection, self._settings.resume_timeout)
        while True:
            line = connection.line
            if self._dialled is None or self._dialled[0] is not line:
                self._dialled = (line, grpc.aio.secure_channel(*line.contact.dial(CLIENT_KEEPALIVE)))
            replies = methods(self._dialled[1])[method](request, metadata=line.contact.metadata)
            try:
                with calling(line.peer):
                    connection.learn(await replies.initial_metadata())
                    async for reply in replies:
                        attempts.succeed()
                        more = note(request, reply)
                        yield reply
                        if not more:
                            break
                return
            except Disconnected as error:
                await in_thread(attempts.reconnect, line, error)
            except asyncio.CancelledError:
                # This is also how gRPC ends the calls on a channel that is closed.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                raise Unavailable("this client has been closed") from None
            finally:
                replies.cancel()


@dataclass(frozen=True)
class AsyncWeights:
    client: AsyncClient

    publish = _awaited(Weights.publish)
    load = _awaited(Weights.load)
    pull = _awaited(Weights.pull)
    prefetch = _awaited(Weights.prefetch)
    list = _awaited(Weights.list)
    info = _awaited(Weights.info)
    remove = _awaited(Weights.remove)
    stats = _awaited(Weights.stats)

    async def _blocking(self) -> Weights:
        return (await self.client._blocking()).weights


@dataclass(frozen=True)
class AsyncJobs:
    client: AsyncClient

    submit = _awaited(Jobs.submit)
    list = _awaited(Jobs.list)
    status = _awaited(Jobs.status)
    cancel = _awaited(Jobs.cancel)

    async def wait(self, name: str) -> JobStatus:
        """Bound it with `asyncio.timeout`."""
        while (status := await self.status(name)).state not in ENDED_JOBS:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        return status

    async def _blocking(self) -> Jobs:
        return (await self.client._blocking()).jobs


@dataclass(frozen=True)
class AsyncModel:
    client: AsyncClient
    name: str

    async def generate(self, prompt: Prompt = None, **options: Unpack[SamplingOptions]) -> Output:
        return Output.of([piece async for piece in self._pieces(prompt, options)])

    async def chat(self, messages: Messages, **options: Unpack[SamplingOptions]) -> Output:
        return Output.of([piece async for piece in self._pieces(requests.as_messages(messages), options)])

    async def stream(
        self, prompt: Prompt | Messages = None, **options: Unpack[SamplingOptions]
    ) -> AsyncGenerator[Output, None]:
        async with contextlib.aclosing(self._pieces(prompt, options)) as pieces:
            async for piece in pieces:
                yield Output.of([piece])

    forward = _awaited(Model.forward)
    embed = _awaited(Model.embed)

    async def _blocking(self) -> Model:
        return Model(await self.client._blocking(), self.name)

    async def update(self, **changes: Any) -> None:
        await self.client.update(self.name, **changes)

    async def undeploy(self) -> None:
        await self.client.undeploy(self.name)

    def __await__(self) -> Generator[Any, None, Self]:
        status = yield from self.client.status().__await__()
        status.deployment(self.name)
        return self

    def _pieces(self, prompt: Prompt | Messages, options: SamplingOptions) -> AsyncGenerator[Any, None]:
        return self.client._resumed(
            "Generate", requests.generate_request(self.name, prompt, options), requests.note_piece
        )
