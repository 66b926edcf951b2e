"""Creates, updates and removes deployments, and follows each to its end."""

import contextlib
import copy
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from tensorherd.coordinator.balancing import find_policy
from tensorherd.coordinator.events import Events
from tensorherd.coordinator.faults import problem
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.models import Models
from tensorherd.coordinator.state import Deployment, shards_of
from tensorherd.coordinator.views import deployment_status
from tensorherd.errors import AlreadyExists, InUse, NotFound, Unavailable, look_up, named
from tensorherd.specs import DeploymentSpec
from tensorherd.states import DeploymentState
from tensorherd.tasks import wait_for_event
from tensorherd.v1.cluster_pb2 import DeploymentStatus
from tensorherd.v1.model_pb2 import ModelProfile
from tensorherd.v1.state_pb2 import DeploymentRecord, Revision
from tensorherd.wire.compression import Compression
from tensorherd.wire.status import from_message

PROGRESS_SECONDS = 0.2


class Deployments:
    def __init__(self, ledger: Ledger, events: Events, models: Models) -> None:
        self._ledger, self._state, self._events, self._models = ledger, ledger.state, events, models

    async def deploy(self, spec: DeploymentSpec) -> AsyncIterator[DeploymentStatus]:
        """Asking again for what is there changes nothing. A deployment that failed with no one watching is replaced."""

        def create() -> Changes:
            existing = self._state.deployments.get(spec.name)
            if existing is None or existing.record.HasField("failure"):
                self._check(spec, spec.nodes)
                record = DeploymentRecord(id=secrets.token_hex(8), wanted=Revision(spec=spec.to_struct()))
                return {f"deployment/{spec.name}": record}
            if existing.spec != spec:
                raise AlreadyExists(
                    f"{spec.name} is deployed with other options; `update` it, or choose another --name"
                )
            return {}

        await self._ledger.change(create)
        deployment = look_up("deployment", spec.name, self._state.deployments)
        async for status in self._follow(deployment, lambda status: status.state == DeploymentState.READY):
            yield status

    async def update(self, options: dict[str, Any]) -> AsyncIterator[DeploymentStatus]:
        deployment = look_up("deployment", str(options.get("name")), self._state.deployments)
        merged = deployment.spec.model_dump(exclude_none=True) | options
        spec = DeploymentSpec.parse({key: value for key, value in merged.items() if value is not None})
        self._check(spec, [name for name in spec.nodes if name not in deployment.spec.nodes])
        yield deployment_status(self._state, deployment, time.monotonic())
        pinned = contextlib.nullcontext(deployment.record.wanted.profile)
        async with self._models.profiled(spec) if "model" in options else pinned as profile:
            await self._ledger.change(lambda: self._revise(deployment, spec, profile))

        def is_done(_: DeploymentStatus) -> bool:
            record = deployment.record
            whole = sum(each.proven for each in record.replicas) >= spec.replicas or record.HasField("update_failure")
            return whole and not record.HasField("previous")

        async for status in self._follow(deployment, is_done):
            yield status
        if deployment.record.HasField("update_failure"):
            failure = deployment.record.update_failure
            raise named(failure.kind, f"the update of {spec.name} failed, and was rolled back: {failure.message}")

    async def undeploy(self, name: str) -> None:
        deployment = look_up("deployment", name, self._state.deployments)
        await self._ledger.change(lambda: self._delete(deployment))
        self._events.add(name, "is undeployed")
        shards = {shard.id for placement in deployment.record.replicas for shard in shards_of(placement)}
        while any(shards & node.heartbeat.shards.keys() for node in self._state.live_nodes(time.monotonic())):
            await wait_for_event(self._ledger.next_change, PROGRESS_SECONDS)

    async def _follow(
        self, deployment: Deployment, is_done: Callable[[DeploymentStatus], bool]
    ) -> AsyncIterator[DeploymentStatus]:
        name, shown = deployment.spec.name, None
        while True:
            changed, status = self._ledger.next_change, deployment_status(self._state, deployment, time.monotonic())
            if deployment.record.HasField("failure"):
                await self._ledger.change(lambda: self._delete(deployment))
                raise from_message(deployment.record.failure)
            if self._state.deployments.get(name) is not deployment:
                raise NotFound(f"{name} was undeployed before it was ready")
            if is_done(status):
                yield status
                return
            if deployment.lack and not deployment.record.HasField("previous"):
                raise Unavailable(f"{name} is deployed, but has lost a replica: {status.reason}")
            if status != shown:
                yield (shown := status)
            await wait_for_event(changed, PROGRESS_SECONDS)

    def _check(self, spec: DeploymentSpec, nodes: list[str]) -> None:
        Compression(spec.compression, spec.compression_level)
        find_policy(spec.balancing)
        for name in nodes:
            self._state.node_named(name)

    def _revise(self, deployment: Deployment, spec: DeploymentSpec, profile: ModelProfile) -> Changes:
        """Shards are replaced only if they must differ, or are down and their recovery is left to the operator."""
        old, now = deployment.record, time.monotonic()
        if self._state.deployments.get(spec.name) is not deployment:
            raise NotFound(f"{spec.name} was undeployed")
        same_model = profile.model == old.wanted.profile.model
        if old.HasField("previous") and same_model and spec == deployment.spec and not old.HasField("update_failure"):
            return {}
        if old.HasField("previous") or not old.served:
            raise InUse(f"{spec.name} is still being {'updated' if old.served else 'deployed'}; try again after that")
        left = deployment.spec.recovery in ("manual", "restart")
        broken = [each for each in old.replicas if left and problem(self._state, each, now)]
        reloads = not same_model or not spec.loads_like(deployment.spec)
        record = copy.copy(old)
        record.ClearField("update_failure")
        record.wanted.CopyFrom(
            Revision(spec=spec.to_struct(), profile=profile, generation=old.wanted.generation + reloads)
        )
        if reloads or spec.replicas > deployment.spec.replicas:
            record.previous.CopyFrom(old.wanted)
        for placement in broken:
            record.replicas.remove(placement)
        if record.wanted != old.wanted or broken:
            self._events.add(spec.name, "is being updated" if record.HasField("previous") else "has new options")
        return {f"deployment/{spec.name}": record} if record != old else {}

    def _delete(self, deployment: Deployment) -> Changes:
        name = deployment.spec.name
        return {f"deployment/{name}": None} if self._state.deployments.get(name) is deployment else {}
