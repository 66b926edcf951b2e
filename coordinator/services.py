"""The `Cluster` and `Inference` services."""

import contextlib
import time
from collections.abc import AsyncIterator

from google.protobuf.empty_pb2 import Empty

from tensorherd.coordinator.access import GRANTS, Access
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.router import Router
from tensorherd.coordinator.state import Deployment, shard_id
from tensorherd.coordinator.views import cluster_status, deployment_status
from tensorherd.errors import AlreadyExists, NotFound, Unavailable, look_up
from tensorherd.specs import DeploymentSpec, TokenSpec
from tensorherd.states import DeploymentState
from tensorherd.tasks import wait_for_event
from tensorherd.v1.cluster_pb2 import (
    ClusterStatus,
    CreatedToken,
    CreateTokenRequest,
    DeploymentStatus,
    DeployRequest,
    Named,
    TokenInfo,
    TokenList,
)
from tensorherd.v1.inference_pb2 import GenerateRequest, Piece
from tensorherd.v1.state_pb2 import DeploymentRecord
from tensorherd.wire.compression import Compression
from tensorherd.wire.server import Call, Context
from tensorherd.wire.status import from_message

PROGRESS_SECONDS = 0.2


class InferenceService:
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(self, request: GenerateRequest, _: Context) -> AsyncIterator[Piece]:
        async with contextlib.aclosing(await self._router.generate(request)) as pieces:
            async for piece in pieces:
                yield piece


class ClusterService:
    def __init__(self, ledger: Ledger, access: Access) -> None:
        self._ledger, self._state, self._access = ledger, ledger.state, access

    async def Identify(self, _: Empty, context: Context) -> TokenInfo:
        return self._access.caller(Call.of(context))

    async def Status(self, _: Empty, context: Context) -> ClusterStatus:
        status = cluster_status(self._state, time.monotonic())
        if "operator" in GRANTS[self._access.caller(Call.of(context)).scope]:
            return status
        return ClusterStatus(
            deployments=[
                DeploymentStatus(name=each.name, state=each.state, model=each.model, max_context=each.max_context)
                for each in status.deployments
            ]
        )

    async def Deploy(self, request: DeployRequest, _: Context) -> AsyncIterator[DeploymentStatus]:
        spec = DeploymentSpec.from_struct(request.spec)
        Compression(spec.compression, spec.compression_level)
        for name in spec.nodes:
            self._state.node_named(name)
        await self._ledger.change(lambda: self._create(spec))
        deployment, shown = look_up("deployment", spec.name, self._state.deployments), DeploymentStatus()
        while shown.state != DeploymentState.READY:
            changed = self._ledger.next_change
            if deployment.record.HasField("failure"):
                await self._ledger.change(lambda: self._delete(deployment))
                raise from_message(deployment.record.failure)
            if self._state.deployments.get(spec.name) is not deployment:
                raise NotFound(f"{spec.name} was undeployed before it was ready")
            if deployment.lack:
                raise Unavailable(f"{spec.name} is deployed, but has lost a replica: {deployment.lack}")
            if (status := deployment_status(self._state, deployment, time.monotonic())) != shown:
                yield (shown := status)
            else:
                await wait_for_event(changed, PROGRESS_SECONDS)

    async def Undeploy(self, request: Named, _: Context) -> Empty:
        deployment = look_up("deployment", request.name, self._state.deployments)
        await self._ledger.change(lambda: self._delete(deployment))
        shards = {shard_id(each, stage) for each in deployment.record.replicas for stage in range(len(each.shards))}
        while any(shards & node.heartbeat.shards.keys() for node in self._state.live_nodes(time.monotonic())):
            await wait_for_event(self._ledger.next_change, PROGRESS_SECONDS)
        return Empty()

    async def CreateToken(self, request: CreateTokenRequest, _: Context) -> CreatedToken:
        ttl = request.ttl_seconds if request.HasField("ttl_seconds") else None
        token = await self._access.create(TokenSpec.parse({"name": request.name, "scope": request.scope, "ttl": ttl}))
        return CreatedToken(token=token.encode())

    async def ListTokens(self, _: Empty, __: Context) -> TokenList:
        return TokenList(tokens=sorted((each.info for each in self._state.tokens.values()), key=lambda info: info.name))

    async def RevokeToken(self, request: Named, _: Context) -> Empty:
        await self._access.revoke(request.name)
        return Empty()

    async def RemoveNode(self, request: Named, _: Context) -> Empty:
        await self._ledger.change(lambda: {f"node/{self._state.node_named(request.name).record.id}": None})
        return Empty()

    def _create(self, spec: DeploymentSpec) -> Changes:
        """Asking again for what is there changes nothing. A deployment that failed with no one watching is replaced."""
        existing = self._state.deployments.get(spec.name)
        if existing is None or existing.record.HasField("failure"):
            return {f"deployment/{spec.name}": DeploymentRecord(spec=spec.to_struct())}
        if existing.spec != spec:
            raise AlreadyExists(f"{spec.name} is deployed with other options; undeploy it, or choose another --name")
        return {}

    def _delete(self, deployment: Deployment) -> Changes:
        name = deployment.spec.name
        return {f"deployment/{name}": None} if self._state.deployments.get(name) is deployment else {}
