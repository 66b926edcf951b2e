"""The coordinator's own calls to workers' agents."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import TYPE_CHECKING

import grpc
from google.protobuf.empty_pb2 import Empty

from tensorherd.coordinator.authority import Authority
from tensorherd.coordinator.state import Node
from tensorherd.errors import NeedsUpload, NotFound, TensorherdError
from tensorherd.settings import CoordinatorSettings
from tensorherd.units import Address
from tensorherd.v1.job_pb2 import LogLines, LogRequest
from tensorherd.v1.model_pb2 import ModelProfile, PinnedModel
from tensorherd.v1.node_pb2 import LocateRequest
from tensorherd.v1.node_pb2_grpc import AgentStub
from tensorherd.v1.store_pb2 import FillProgress, FillRequest, StoreStats, Version
from tensorherd.v1.store_pb2_grpc import StoreStub
from tensorherd.weights.names import SHARE
from tensorherd.wire.certificates import COORDINATOR, Credentials
from tensorherd.wire.channels import worker_channel
from tensorherd.wire.status import calling, unreachable

if TYPE_CHECKING:
    from tensorherd.v1.node_pb2_grpc import AgentAsyncStub

LOCATING = 16


class Workers:
    def __init__(self, authority: Authority, settings: CoordinatorSettings) -> None:
        self._authority, self._settings = authority, settings
        self._renew_at = 0.0

    def credentials(self) -> Credentials:
        """The coordinator's own, renewed as they are asked for."""
        if time.time() >= self._renew_at:
            self._credentials = self._authority.credentials(COORDINATOR, self._settings.certificate_ttl)
            self._renew_at = self._credentials.renew_at
        return self._credentials

    async def locate(self, model: str, nodes: Sequence[Node], preferred: Collection[str]) -> tuple[PinnedModel, Node]:
        """Pin a model, and return a node that can read it. One worker that reaches the Hub is enough."""
        errors: list[TensorherdError] = []
        found: list[tuple[PinnedModel, Node]] = []
        shared, turns = model.startswith(SHARE), asyncio.Semaphore(LOCATING)

        async def ask(node: Node) -> None:
            try:
                async with turns, self.agent(node) as agent:
                    request, timeout = LocateRequest(model=model), self._settings.profile_timeout
                    found.append((await agent.Locate(request, timeout=timeout), node))
            except TensorherdError as error:
                errors.append(error)

        tasks = [asyncio.create_task(ask(node)) for node in nodes]
        try:
            for done in asyncio.as_completed(tasks):
                await done
                if found and not shared:
                    break
        finally:
            for task in tasks:
                task.cancel()
        if not found:
            # What a worker that could look has said counts for more than that another could not.
            raise min(
                errors,
                key=lambda e: (
                    e.retryable and type(e) is not NeedsUpload,
                    e.retryable,
                    type(e) is NotFound,
                    -len(str(e)),
                ),
            )
        votes = Counter(pinned.revision for pinned, _ in found)
        return max(found, key=lambda it: (it[1].record.name in preferred, votes[it[0].revision], -nodes.index(it[1])))

    async def describe(self, model: PinnedModel, node: Node) -> Version:
        async with self.agent(node) as agent:
            return await agent.Describe(model, timeout=self._settings.profile_timeout)

    async def fill(self, request: FillRequest, node: Node, show: Callable[[FillProgress], None]) -> None:
        try:
            async with self._channel(node) as channel:
                async for progress in StoreStub(channel).Fill(request):
                    show(progress)
        except TensorherdError as error:
            raise type(error)(f"{node.record.name}: {error}") from None

    async def logs(self, request: LogRequest, node: Node) -> AsyncIterator[LogLines]:
        async with self.agent(node) as agent:
            async for lines in agent.Logs(request):
                yield lines

    async def survey(self, model: PinnedModel, node: Node) -> bytes:
        async with self._channel(node) as channel:
            return (await StoreStub(channel).Survey(model)).chunks

    async def stats(self, nodes: Sequence[Node]) -> dict[str, StoreStats]:
        """Of those that answer."""

        async def ask(node: Node) -> StoreStats:
            async with self._channel(node) as channel:
                return await StoreStub(channel).Stats(Empty(), timeout=self._settings.connect_timeout)

        replies = await asyncio.gather(*map(ask, nodes), return_exceptions=True)
        return {n.record.name: each for n, each in zip(nodes, replies, strict=True) if isinstance(each, StoreStats)}

    async def profile(self, model: PinnedModel, node: Node) -> ModelProfile:
        async with self.agent(node) as agent:
            return await agent.Profile(model, timeout=self._settings.profile_timeout)

    @contextlib.asynccontextmanager
    async def agent(self, node: Node, address: str = "") -> AsyncIterator["AgentAsyncStub"]:
        async with self._channel(node, address) as channel:
            yield AgentStub(channel)

    @contextlib.asynccontextmanager
    async def _channel(self, node: Node, address: str = "") -> AsyncIterator[grpc.aio.Channel]:
        address = address or str(Address(node.heartbeat.host, node.heartbeat.port))
        async with worker_channel(address, node.record.id, self.credentials(), self._settings.keepalive) as channel:
            try:
                async with asyncio.timeout(self._settings.connect_timeout):
                    await channel.channel_ready()
            except TimeoutError:
                raise unreachable("the coordinator", node.record.name, address, "it does not answer") from None
            with calling(f"the worker {node.record.name} at {address}"):
                yield channel
