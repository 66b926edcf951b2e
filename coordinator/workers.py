"""The coordinator's own calls to workers' agents."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from tensorherd.coordinator.state import Node
from tensorherd.errors import NotFound, Unavailable
from tensorherd.settings import CoordinatorSettings
from tensorherd.units import Address
from tensorherd.v1.model_pb2 import ModelProfile, PinnedModel
from tensorherd.v1.node_pb2 import LocateRequest
from tensorherd.v1.node_pb2_grpc import AgentStub
from tensorherd.weights.folder import SHARE
from tensorherd.wire.certificates import COORDINATOR, Authority, Credentials
from tensorherd.wire.channels import worker_channel
from tensorherd.wire.status import calling

if TYPE_CHECKING:
    from tensorherd.v1.node_pb2_grpc import AgentAsyncStub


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

    async def locate(
        self, model: str, nodes: Sequence[Node], pinned: PinnedModel | None
    ) -> tuple[PinnedModel, list[Node]]:
        """Pin a model unless it is pinned, and return the nodes that can read it, one that surely can first."""
        if model.startswith(SHARE):
            return await self._locate_shared(model, nodes, pinned)
        if pinned:
            return pinned, list(nodes)
        for node in nodes:
            try:
                return await self._locate(model, node), [node, *(other for other in nodes if other is not node)]
            except Unavailable as error:
                problem = error
        raise problem

    async def profile(self, model: PinnedModel, node: Node) -> ModelProfile:
        async with self._agent(node) as agent:
            return await agent.Profile(model, timeout=self._settings.profile_timeout)

    async def _locate_shared(
        self, model: str, nodes: Sequence[Node], pinned: PinnedModel | None
    ) -> tuple[PinnedModel, list[Node]]:
        """Workers may hold different folders under one name. Those that agree with most others are used."""
        outcomes = await asyncio.gather(*(self._locate(model, node) for node in nodes), return_exceptions=True)
        found = [each for each in outcomes if isinstance(each, PinnedModel) and pinned in (None, each)]
        if found:
            pinned = max(found, key=found.count)
            return pinned, [node for node, outcome in zip(nodes, outcomes, strict=True) if outcome == pinned]
        errors = [each for each in outcomes if isinstance(each, BaseException)]
        changed = NotFound(f"{model} has changed since it was deployed")
        raise min(errors, key=lambda error: (isinstance(error, NotFound), -len(str(error))), default=changed)

    async def _locate(self, model: str, node: Node) -> PinnedModel:
        async with self._agent(node) as agent:
            return await agent.Locate(LocateRequest(model=model), timeout=self._settings.profile_timeout)

    @contextlib.asynccontextmanager
    async def _agent(self, node: Node) -> AsyncIterator["AgentAsyncStub"]:
        address = str(Address(node.heartbeat.host, node.heartbeat.port))
        async with worker_channel(address, node.record.id, self.credentials(), self._settings.keepalive) as channel:
            try:
                async with asyncio.timeout(self._settings.connect_timeout):
                    await channel.channel_ready()
            except TimeoutError:
                raise Unavailable(
                    f"the coordinator cannot reach {node.record.name} at {address}. "
                    f"Open that port between them, or give {node.record.name} another --advertise."
                ) from None
            with calling(f"the worker {node.record.name} at {address}"):
                yield AgentStub(channel)
