"""Creates, updates and removes deployments, and follows each to its end."""

import copy
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from tensorherd.coordinator.checks import check_names
from tensorherd.coordinator.events import Events
from tensorherd.coordinator.faults import lasting_faults
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.models import Models
from tensorherd.coordinator.placements import shards_of
from tensorherd.coordinator.planning.described import described_state
from tensorherd.coordinator.planning.explain import Explanation
from tensorherd.coordinator.reconciler import give_up, may_give_up
from tensorherd.coordinator.state import Deployment
from tensorherd.coordinator.views import deployment_status
from tensorherd.descriptions import ClusterDescription
from tensorherd.errors import AlreadyExists, InUse, InvalidRequest, NotFound, Unavailable, look_up, named
from tensorherd.specs import CUT_KEYS, DeploymentSpec
from tensorherd.states import DeploymentState
from tensorherd.tasks import in_thread, wait_for_event
from tensorherd.v1.cluster_pb2 import DeploymentStatus
from tensorherd.v1.model_pb2 import Error, ModelProfile
from tensorherd.v1.plan_pb2 import PlanReply, PlanRequest
from tensorherd.v1.state_pb2 import DeploymentRecord, Revision
from tensorherd.wire.status import from_message

PROGRESS_SECONDS = 0.2
MOST_LAYERS = 1024


class Deployments:
    def __init__(self, ledger: Ledger, events: Events, models: Models) -> None:
        self._ledger, self._state, self._events, self._models = ledger, ledger.state, events, models

    async def deploy(self, spec: DeploymentSpec) -> AsyncIterator[DeploymentStatus]:
        """Asking again for what is there changes nothing. A deployment that failed with no one watching is replaced."""

        def create() -> Changes:
            existing = self._state.deployments.get(spec.name)
            if existing is None or existing.record.HasField("failure"):
                check_names(self._state, spec)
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
        spec, known = self._merged(deployment, options), deployment.record.wanted.profile
        yield deployment_status(self._state, deployment, time.monotonic())
        async with self._models.profiled(spec) if "model" in options else self._models.deployed(spec, known) as profile:
            if deployment.record.HasField("previous") and not _is_under_way(deployment, spec, profile):
                await self._ledger.change(lambda: self._supersede(deployment))
                async for status in self._follow(deployment, lambda _: not deployment.record.HasField("previous")):
                    yield status
                spec = self._merged(deployment, options)
                profile = profile if "model" in options else deployment.record.wanted.profile
            before = deployment.record
            await self._ledger.change(lambda: self._revise(deployment, spec, profile, bare=len(options) == 1))
        if deployment.record is not before:
            self._events.add(spec.name, "is being updated, at an operator's request")

        def is_done(_: DeploymentStatus) -> bool:
            record, failed = deployment.record, deployment.record.HasField("update_failure")
            if deployment.spec != spec and not failed:  # A later update has replaced it.
                return True
            whole = sum(each.proven for each in record.replicas) >= spec.replicas or spec.loading == "lazy"
            return (whole or failed) and not record.HasField("previous")

        async for status in self._follow(deployment, is_done):
            yield status
        if deployment.record.HasField("update_failure"):
            failure = deployment.record.update_failure
            raise named(failure.kind, f"the update of {spec.name} failed, and was rolled back: {failure.message}")
        if (deployment.spec, deployment.record.wanted.profile.model) != (spec, profile.model):
            raise InUse(f"the update of {spec.name} was replaced by a later one")

    async def plan(self, request: PlanRequest) -> PlanReply:
        spec, profile = DeploymentSpec.from_struct(request.spec), request.profile
        described = ClusterDescription.from_struct(request.cluster) if request.HasField("cluster") else None
        if request.names_only:
            check_names(self._state, spec)
            return PlanReply()
        if len(profile.layers) > MOST_LAYERS:
            raise InvalidRequest(f"a profile has at most {MOST_LAYERS} layers")
        if not profile.layers:
            async with self._models.profiled(spec, anywhere=True) as profile:
                pass
        now = time.monotonic()
        state = described_state(described, self._state, now) if described else self._state
        return await in_thread(Explanation(state, profile, spec, now).reply)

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
            if not self._state.is_deployed(deployment):
                raise NotFound(f"{name} was undeployed before it was ready")
            if is_done(status):
                yield status
                return
            if deployment.lack and not deployment.record.HasField("previous"):
                raise Unavailable(f"{name} is deployed, but has lost a replica: {status.reason}")
            if status != shown:
                yield (shown := status)
            await wait_for_event(changed, PROGRESS_SECONDS)

    def _merged(self, deployment: Deployment, options: dict[str, Any]) -> DeploymentSpec:
        old = deployment.spec
        replaced = set(CUT_KEYS) if any(map(options.get, CUT_KEYS)) else None  # A new cut takes the place of the old.
        merged = old.model_dump(exclude_none=True, exclude=replaced) | options
        spec = DeploymentSpec.parse({key: value for key, value in merged.items() if value is not None})
        check_names(self._state, spec, old)
        return spec

    def _supersede(self, deployment: Deployment) -> Changes:
        record = deployment.record
        if not self._state.is_deployed(deployment) or not may_give_up(record):
            return {}
        return {deployment.key: give_up(record, Error(kind="InUse", message="a later update replaced it")).record}

    def _revise(self, deployment: Deployment, spec: DeploymentSpec, profile: ModelProfile, *, bare: bool) -> Changes:
        """Shards are replaced only if they must differ, or are down and their recovery is left to the operator."""
        old, now = deployment.record, time.monotonic()
        if not self._state.is_deployed(deployment):
            raise NotFound(f"{spec.name} was undeployed")
        if _is_under_way(deployment, spec, profile):
            return {}
        if old.HasField("previous") or not old.served:
            raise InUse(f"{spec.name} is still being {'updated' if old.served else 'deployed'}; try again after that")
        record, recovery = copy.copy(old), deployment.spec.recovery
        left_to_operator = recovery == "manual" or (recovery == "restart" and bare)
        reloads = profile.model != old.wanted.profile.model or not spec.loads_like(deployment.spec)
        record.ClearField("update_failure")
        generation = old.wanted.generation + (1 if reloads else 0)
        record.wanted.CopyFrom(Revision(spec=spec.to_struct(), profile=profile, generation=generation))
        wakes = deployment.spec.loading == "lazy" and spec.loading != "lazy"
        if reloads or wakes or spec.replicas > deployment.spec.replicas:
            record.previous.CopyFrom(old.wanted)
        for placement in old.replicas:
            if left_to_operator and lasting_faults(self._state, deployment, placement, now):
                record.replicas.remove(placement)
        return {deployment.key: record} if record != old else {}

    def _delete(self, deployment: Deployment) -> Changes:
        return {deployment.key: None} if self._state.is_deployed(deployment) else {}


def _is_under_way(deployment: Deployment, spec: DeploymentSpec, profile: ModelProfile) -> bool:
    """A client asks again when the coordinator restarts."""
    record = deployment.record
    return (
        record.served
        and may_give_up(record)
        and (spec, profile.model) == (deployment.spec, record.wanted.profile.model)
    )
