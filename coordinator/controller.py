"""The loop that runs the reconciler and carries out what it decides.

The core (`state`, `faults`, `reconciler`, `moves`, `planning`, `assignments`, `breakers`) has no sockets, clock or
tasks, and is tested in simulated time. This is its shell: the `ledger` stores a change before anything acts on it.
"""

import asyncio
import contextlib
import copy
import logging
import time

from tensorherd.coordinator.access import Access
from tensorherd.coordinator.assignments import assignments
from tensorherd.coordinator.events import Events
from tensorherd.coordinator.faults import observe
from tensorherd.coordinator.ledger import Changes, Ledger
from tensorherd.coordinator.membership import Membership
from tensorherd.coordinator.models import Models
from tensorherd.coordinator.moves import Move, Outcome, conclude
from tensorherd.coordinator.planning.constraints import Constraints
from tensorherd.coordinator.planning.mending import Held
from tensorherd.coordinator.provisioning import Provisioner
from tensorherd.coordinator.reconciler import Edit, Goal, Plan, give_up, reconcile
from tensorherd.coordinator.router import Router
from tensorherd.coordinator.state import Deployment
from tensorherd.coordinator.training.assigning import with_training
from tensorherd.errors import TensorherdError
from tensorherd.tasks import in_thread, wait_for_event
from tensorherd.v1.state_pb2 import DeploymentRecord
from tensorherd.wire.status import to_message

log = logging.getLogger(__name__)

TICKS_A_HEARTBEAT = 5
LEAST_TICK_SECONDS = 0.01
REST = 4
"""A burst of changes is handled in one pass, and passes take at most a fifth of the time."""


class Controller:
    def __init__(
        self, ledger: Ledger, events: Events, models: Models, membership: Membership, router: Router, access: Access
    ) -> None:
        self._ledger, self._state, self._settings = ledger, ledger.state, ledger.state.settings
        self._events, self._models, self._membership, self._router = events, models, membership, router
        self._provisioner = Provisioner(self._settings, events)
        self._acting: dict[Deployment, asyncio.Task[None]] = {}
        self.planning, self._access = asyncio.Lock(), access

    async def run(self) -> None:
        tick, before = self._settings.heartbeat_interval / TICKS_A_HEARTBEAT, time.monotonic()
        try:
            while True:
                changed, now = self._ledger.next_change, time.monotonic()
                if now - before > self._settings.heartbeat_interval:
                    self._state.excuse(now - before)
                before = now
                self._pass(now)
                await asyncio.sleep(min(max(LEAST_TICK_SECONDS, REST * (time.monotonic() - now)), tick))
                await wait_for_event(changed, tick)
        finally:
            for task in self._acting.values():
                task.cancel()
            self._provisioner.close()

    def _pass(self, now: float) -> None:
        observe(self._state, now)
        self._events.notice(now)
        self._router.follow(now)
        for deployment in self._state.deployments.values():
            if deployment not in self._acting and (step := reconcile(self._state, deployment, now)):
                self._acting[deployment] = asyncio.create_task(self._act(deployment, deployment.record, step))
        self._membership.assign(with_training(assignments(self._state), self._state, self._access))

    async def _act(self, deployment: Deployment, basis: DeploymentRecord, step: Edit | Plan) -> None:
        try:
            if isinstance(step, Edit):
                await self._commit(deployment, basis, step)
            elif not basis.wanted.HasField("profile"):
                await self._profile(deployment, basis)
            else:
                await self._plan(deployment, basis, step)
        except Exception as error:
            log.warning(
                "cannot act on %s: %s", deployment.spec.name, error, exc_info=not isinstance(error, TensorherdError)
            )
            await asyncio.sleep(self._settings.replan_interval)
        finally:
            del self._acting[deployment]

    async def _profile(self, deployment: Deployment, basis: DeploymentRecord) -> None:
        try:
            async with self._models.profiled(deployment.spec) as profile:
                record = copy.copy(basis)
                record.wanted.profile.CopyFrom(profile)
                await self._commit(deployment, basis, Edit(record))
        except TensorherdError as error:
            await self._commit(deployment, basis, give_up(basis, to_message(error)))

    async def _plan(self, deployment: Deployment, basis: DeploymentRecord, step: Plan) -> None:
        state = self._state
        held: Held = {}
        if step.goal in (Goal.MEND, Goal.EVACUATE):
            [placement] = [each for each in basis.replicas if each.id == step.replica]
            nodes = Constraints(state, deployment.spec_of(placement), time.monotonic()).nodes()
            nodes.sort(key=lambda node: all(shard.node != node.record.id for shard in placement.shards))
            held = await self._models.held(deployment.revision(placement).profile, nodes)
        async with self.planning:  # One plan at a time, or two could promise the same memory.
            observe(state, now := time.monotonic())
            if deployment.record is not basis or reconcile(state, deployment, now) != step:
                return
            outcome: Outcome = await in_thread(Move(state, deployment, step, held, now).work_out)
            if outcome.edit and not outcome.prefetch:
                await self._commit(deployment, basis, outcome.edit)
        if outcome.edit and outcome.prefetch:
            with contextlib.suppress(TensorherdError):  # It only shortens the wait. A real fault shows on loading.
                await self._models.prefetch(basis.wanted.profile, outcome.prefetch if deployment.spec.cache else ())
            await self._commit(deployment, basis, outcome.edit)
        if outcome.setback and step.replica not in deployment.setbacks:
            self._events.add(deployment.spec.name, f"cannot {step.goal.value} yet. {outcome.setback.reason}")
        conclude(deployment, step, outcome)
        if outcome.wants_worker and outcome.setback:
            self._provisioner.ask(deployment.spec.name, outcome.setback.reason)
        self._ledger.announce()

    async def _commit(self, deployment: Deployment, basis: DeploymentRecord, edit: Edit) -> None:
        """Does nothing if the deployment has been changed or removed meanwhile."""

        def decide() -> Changes:
            current = self._state.is_deployed(deployment) and deployment.record is basis
            return {deployment.key: edit.record} if current else {}

        await self._ledger.change(decide)
        if edit.event and deployment.record is edit.record:
            self._events.add(deployment.spec.name, edit.event)
