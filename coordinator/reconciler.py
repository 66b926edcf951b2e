"""Desired state + observed state + now → the next step for each deployment.

That is an edit of its record, or a goal for the planner. A shard keeps its id while its layers and device stay the
same, and only its neighbours change. A replica moves by naming a successor layout, which takes over once its new shards
are loaded. New weights are a new generation, and get new replicas, since an answer ends on the weights that began it.
"""

import copy
import enum
from collections.abc import Iterator
from dataclasses import dataclass

from tensorherd.coordinator.faults import faults, is_settled, lasting_faults, problem, shard_problem, shun
from tensorherd.coordinator.placements import shards_of, stages_of
from tensorherd.coordinator.state import ClusterState, Deployment
from tensorherd.states import NodeState
from tensorherd.v1.model_pb2 import Error
from tensorherd.v1.state_pb2 import DeploymentRecord, Placement
from tensorherd.weights.names import version_name

STOPPING_SECONDS = 10
"""How long a plan waits for shards that are no longer assigned to give their memory back."""


@dataclass(frozen=True)
class Edit:
    """Store this in place of the deployment's record."""

    record: DeploymentRecord
    event: str = ""


class Goal(enum.Enum):
    ADD = "place the replicas that are missing"
    MEND = "place a replica's lost layers elsewhere"
    EVACUATE = "move a replica off the workers that are draining"
    IMPROVE = "move a replica, if another layout is clearly better"


@dataclass(frozen=True)
class Plan:
    """Needs the planner, which runs off the loop."""

    goal: Goal
    replica: str = ""


def reconcile(state: ClusterState, deployment: Deployment, now: float) -> Edit | Plan | None:
    if deployment.record.HasField("failure"):
        return None
    if edit := next(_edits(state, deployment, now), None):
        return edit
    plans = list(_plans(state, deployment, now))
    needed = {(plan.replica, plan.goal.name) for plan in plans}
    deployment.setbacks = {key: each for key, each in deployment.setbacks.items() if (key, each.goal) in needed}
    due = (plan for plan in plans if (back := deployment.setbacks.get(plan.replica)) is None or now >= back.retry_at)
    plan = next(due, None)
    return plan if plan and _may_plan(state, deployment, now) else None


def edited(record: DeploymentRecord, replica: str) -> tuple[DeploymentRecord, Placement]:
    """A copy of a record, and one of its replicas to change."""
    changed = copy.copy(record)
    return changed, next(each for each in changed.replicas if each.id == replica)


def give_up(record: DeploymentRecord, error: Error) -> Edit:
    """A first deployment fails and frees its devices. An update turns into one back to what served before."""
    changed = copy.copy(record)
    if not record.served:
        changed.failure.CopyFrom(error)
        del changed.replicas[:]
        return Edit(changed, f"failed: {error.message}")
    changed.update_failure.CopyFrom(error)
    changed.wanted.CopyFrom(record.previous)
    changed.previous.CopyFrom(record.wanted)
    return Edit(changed, f"the update failed, and is being rolled back: {error.message}")


def may_give_up(record: DeploymentRecord) -> bool:
    return not record.served or (record.HasField("previous") and not record.HasField("update_failure"))


def layout_text(state: ClusterState, placement: Placement) -> str:
    named = ((ranks[0], "+".join(state.node_name(each.node) for each in ranks)) for ranks in stages_of(placement))
    return ", ".join(f"{first.first_layer}-{first.end_layer - 1} on {nodes}" for first, nodes in named)


def _edits(state: ClusterState, deployment: Deployment, now: float) -> Iterator[Edit]:
    record, wanted = deployment.record, deployment.replicas_wanted
    for placement in record.replicas:
        yield from _replica_edits(state, deployment, placement, now)
    active = [each for each in record.replicas if not each.retiring]
    current = [each for each in active if deployment.is_current(each)]
    old, proven = [each for each in active if not deployment.is_current(each)], sum(each.proven for each in current)
    spare = [each for each in old if not each.proven]
    if not spare and len(old) + proven > wanted:
        spare = old
    if not spare and len(current) > wanted:
        spare = current
    if spare:
        least = min(spare, key=lambda each: (each.proven, state.is_ready(each, now), state.route(each).under_way))
        changed, placement = edited(record, least.id)
        placement.retiring = True
        why = "is idle, and is unloaded" if deployment.asleep else "is no longer needed, and finishes its requests"
        yield Edit(changed, f"replica {least.id} {why}")
    if not record.served and proven >= wanted:
        changed = copy.copy(record)
        changed.served = True
        yield Edit(changed, f"is ready, with {version_name(record.wanted.profile.model)}")
    rolled_back = record.HasField("update_failure") and (proven >= wanted or deployment.setbacks)
    if record.HasField("previous") and len(current) == len(record.replicas) and (proven >= wanted or rolled_back):
        changed = copy.copy(record)
        changed.ClearField("previous")
        done = "is rolled back to" if rolled_back else "is updated, and runs"
        yield Edit(changed, f"{done} {version_name(record.wanted.profile.model)}")


def _replica_edits(state: ClusterState, deployment: Deployment, placement: Placement, now: float) -> Iterator[Edit]:
    record, route = deployment.record, state.route(placement)
    if placement.retiring and not route.under_way and not _is_awaited(state, deployment, placement, now):
        changed, gone = edited(record, placement.id)
        changed.replicas.remove(gone)
        yield Edit(changed, f"replica {placement.id} is stopped")
    if not placement.proven:
        # In an update, a lost host counts against the new replica only if that cannot be placed again at once.
        may_be_mended = record.served and placement.id not in deployment.setbacks
        error = shard_problem(state, placement, now) if may_be_mended else problem(state, placement, now)
        if error and deployment.is_current(placement) and may_give_up(record):
            yield give_up(record, error)
        if route.verified:
            changed, own = edited(record, placement.id)
            own.proven = True
            yield Edit(changed)
    if placement.HasField("successor"):
        successor, (changed, own) = placement.successor, edited(record, placement.id)
        new = [shard for shard in successor.shards if shard not in placement.shards]
        own.ClearField("successor")
        failed = next((shard for shard in new if state.report(shard).crashes), None)
        leaving = any(shard.node in state.nodes and state.nodes[shard.node].is_leaving for shard in new)
        if failed:
            shun(state, deployment, frozenset([failed.node]), now)
        if failed or leaving or any(faults(state, successor, now)):
            yield Edit(changed, f"replica {placement.id} does not move after all, since its new layout has a fault")
        if all(state.is_live(shard.node, now) and state.report(shard).loaded for shard in new):
            take_layout(own, successor)
            yield Edit(changed, f"replica {placement.id} has moved: layers {layout_text(state, successor)}")


def take_layout(placement: Placement, layout: Placement) -> None:
    shards = [copy.copy(shard) for shard in layout.shards]
    placement.kv_tokens, placement.mended = layout.kv_tokens, layout.mended
    placement.ClearField("successor")
    del placement.shards[:]
    placement.shards.extend(shards)


def _is_awaited(state: ClusterState, deployment: Deployment, placement: Placement, now: float) -> bool:
    """The last replica of some weights stays for the answers that they began, also across a coordinator's restart."""
    key = deployment.resume_key(deployment.revision(placement))
    others = (each for each in deployment.record.replicas if each.id != placement.id and not each.retiring)
    if not placement.proven or any(deployment.resume_key(deployment.revision(each)) == key for each in others):
        return False
    return deployment.awaited[key] > 0 or now - state.started_at < state.settings.failure_timeout


def _plans(state: ClusterState, deployment: Deployment, now: float) -> Iterator[Plan]:
    record, calm = deployment.record, []
    for placement in record.replicas if record.served else ():
        if placement.HasField("successor"):
            continue
        if lasting_faults(state, deployment, placement, now):
            if not placement.retiring or _is_awaited(state, deployment, placement, now):
                yield Plan(Goal.MEND, placement.id)
        elif placement.retiring:
            continue
        elif any(state.nodes[shard.node].is_leaving for shard in placement.shards):
            yield Plan(Goal.EVACUATE, placement.id)
        elif state.is_ready(placement, now):
            calm.append(placement)
    current = [each for each in record.replicas if deployment.is_current(each) and not each.retiring]
    # An update goes one replica at a time, and waits for the memory of one that is retiring.
    waits = record.HasField("previous") and any(each.retiring or not each.proven for each in record.replicas)
    if len(current) < deployment.replicas_wanted and not (waits and len(current) < len(record.replicas)):
        yield Plan(Goal.ADD)
    if len(calm) == len(record.replicas) and not record.HasField("previous") and deployment.spec.recovery != "manual":
        seen = roster(state, deployment, now) if calm else None
        yield from (Plan(Goal.IMPROVE, each.id) for each in calm if deployment.considered.get(each.id) != seen)


def roster(state: ClusterState, deployment: Deployment, now: float) -> object:
    """Changes when a better layout may have become possible."""
    settled = [
        (key, node.measurements)
        for key, node in state.nodes.items()
        if state.is_live(key, now) and not node.is_leaving and node.heartbeat.devices and is_settled(state, node, now)
    ]
    shunned = [nodes for nodes, (until, _) in deployment.shunned.items() if until > now]
    return hash((*settled, *shunned, *(shard.id for shard in state.placed_shards())))


def _may_plan(state: ClusterState, deployment: Deployment, now: float) -> bool:
    """A plan waits for workers not yet heard from, and a first plan for those that are measuring their devices."""
    assigned = {shard.id for _, placement in state.placements() for shard in shards_of(placement)}
    for key, node in state.nodes.items():
        beat = node.heartbeat
        measuring = "serve" in beat.roles and not beat.devices and not deployment.record.served
        if (measuring or not beat.roles) and state.node_state(key, now) != NodeState.FAILED:
            return False
        stopping = beat.shards and not assigned.issuperset(beat.shards) and state.is_live(key, now)
        if stopping and now - deployment.changed_at < STOPPING_SECONDS and now - node.heard_at < 1:
            return False
    return True
