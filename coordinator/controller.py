"""The loop that runs the reconciler and carries out what it decides."""

import asyncio
import logging
import time
from collections.abc import Callable

from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.membership import Membership
from tensorherd.coordinator.models import Models
from tensorherd.coordinator.placement import eligible_nodes, offers, place_replicas
from tensorherd.coordinator.reconciler import Abandon, Action, MarkServed, assignments, intact, reconcile
from tensorherd.coordinator.router import Router
from tensorherd.coordinator.state import Deployment
from tensorherd.errors import TensorherdError
from tensorherd.settings import CoordinatorSettings
from tensorherd.tasks import wait_for_event
from tensorherd.v1.model_pb2 import Error, ModelProfile
from tensorherd.v1.state_pb2 import DeploymentRecord
from tensorherd.wire.status import to_message

log = logging.getLogger(__name__)

TICKS_A_HEARTBEAT = 5
LEAST_TICK_SECONDS = 0.01
"""A burst of changes is handled in one pass."""


class Controller:
    def __init__(
        self, ledger: Ledger, settings: CoordinatorSettings, models: Models, membership: Membership, router: Router
    ) -> None:
        self._ledger, self._state, self._settings = ledger, ledger.state, settings
        self._models, self._membership, self._router = models, membership, router
        self._acting: dict[Deployment, asyncio.Task[None]] = {}
        self._planning = asyncio.Lock()

    async def run(self) -> None:
        tick, before = self._settings.heartbeat_interval / TICKS_A_HEARTBEAT, time.monotonic()
        while True:
            changed, now = self._ledger.next_change, time.monotonic()
            if now - before > self._settings.heartbeat_interval:
                self._state.excuse(now - before)
            before = now
            for deployment in self._state.deployments.values():
                if deployment.lack and len(intact(self._state, deployment, now)) == deployment.spec.replicas:
                    deployment.lack = ""
            for action in reconcile(self._state, now):
                if action.deployment not in self._acting:
                    self._acting[action.deployment] = asyncio.create_task(self._act(action))
            self._membership.assign(assignments(self._state))
            self._router.follow(now)
            await asyncio.sleep(LEAST_TICK_SECONDS)
            await wait_for_event(changed, tick)

    async def _act(self, action: Action) -> None:
        deployment = action.deployment
        try:
            if isinstance(action, MarkServed):
                await self._edit(deployment, lambda record: setattr(record, "served", True))
                log.info("%s is ready", deployment.spec.name)
            elif isinstance(action, Abandon):
                await self._abandon(deployment, action.error)
            else:
                await self._place(deployment)
        except Exception:
            log.exception("cannot act on %s", deployment.spec.name)
            await asyncio.sleep(self._settings.replan_interval)
        finally:
            del self._acting[deployment]

    async def _abandon(self, deployment: Deployment, error: Error) -> None:
        def fail(record: DeploymentRecord) -> None:
            record.failure.CopyFrom(error)
            del record.replicas[:]

        log.warning("%s failed: %s", deployment.spec.name, error.message)
        await self._edit(deployment, fail)

    async def _place(self, deployment: Deployment) -> None:
        try:
            await self._plan(deployment)
        except TensorherdError as error:
            if not deployment.record.served:
                return await self._abandon(deployment, to_message(error))
            if str(error) != deployment.lack:
                log.warning("%s has lost a replica: %s", deployment.spec.name, error)
            deployment.lack, deployment.plan_after = str(error), time.monotonic() + self._settings.replan_interval
            self._ledger.announce()

    async def _plan(self, deployment: Deployment) -> None:
        if deployment.record.HasField("profile"):
            return await self._plan_with(deployment, deployment.record.profile)
        [node, *_] = eligible_nodes(self._state, deployment.spec, time.monotonic())
        async with self._models.reading(deployment.spec.model, deployment.spec.nodes) as version:
            return await self._plan_with(deployment, await self._models.workers.profile(version.model, node))

    async def _plan_with(self, deployment: Deployment, profile: ModelProfile) -> None:
        spec, state = deployment.spec, self._state
        async with self._planning:  # One plan at a time, or two could promise the same memory.
            now = time.monotonic()
            kept = intact(state, deployment, now)
            lost = [placement for placement in deployment.record.replicas if placement not in kept]
            live = eligible_nodes(state, spec, now)
            placements = await asyncio.to_thread(place_replicas, profile, spec, offers(state, live, lost), kept)

            def place(record: DeploymentRecord) -> None:
                record.profile.CopyFrom(profile)
                del record.replicas[:]
                record.replicas.extend(placements)

            await self._edit(deployment, place)
        for placement in placements[len(kept) :]:
            cuts = (
                f"{each.first_layer}-{each.end_layer - 1} on {state.node_name(each.node)}" for each in placement.shards
            )
            log.info("%s: layers %s", spec.name, ", ".join(cuts))

    async def _edit(self, deployment: Deployment, edit: Callable[[DeploymentRecord], None]) -> None:
        """Does nothing if the deployment has been removed meanwhile."""

        def decide() -> Changes:
            if self._state.deployments.get(deployment.spec.name) is not deployment:
                return {}
            record = DeploymentRecord()
            record.CopyFrom(deployment.record)
            edit(record)
            return {f"deployment/{deployment.spec.name}": record}

        await self._ledger.change(decide)
