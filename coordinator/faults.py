"""Reads the observations: what is wrong with a replica, whose fault that is, and which hosts can be relied on."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tensorherd.coordinator.placements import Place
from tensorherd.coordinator.state import ClusterState, Deployment, Node
from tensorherd.specs import IDLE_SECONDS
from tensorherd.states import NodeState
from tensorherd.v1.model_pb2 import Error
from tensorherd.v1.state_pb2 import PlacedShard, Placement

FAILED_STARTS = 3
"""In a row, after which a shard is not expected to start on that host."""
FLAP_SECONDS = 3600


@dataclass(frozen=True)
class Fault:
    """Something that restarting a shard in place does not mend."""

    reason: str
    nodes: frozenset[str]
    """One that is at fault, or two that cannot reach each other."""
    absent_since: float | None = None
    """Set for a host that may yet come back."""
    final: bool = False
    """The owner has taken the host or its memory away."""


def is_lost(state: ClusterState, node_id: str, now: float) -> bool:
    if state.node_state(node_id, now) == NodeState.FAILED:
        return True
    return now - state.nodes[node_id].left_at > state.settings.offline_timeout


def faults(state: ClusterState, placement: Placement, now: float, starts: int = FAILED_STARTS) -> Iterator[Fault]:
    def is_steady(shard: PlacedShard) -> bool:
        """What others say of a host that has just come back is out of date."""
        heard = state.is_live(shard.node, now) and state.report(shard).port
        return bool(heard) and now - state.nodes[shard.node].live_since > 1.5 * state.settings.failure_timeout

    by_id = {shard.id: shard for shard in placement.shards}
    for shard in placement.shards:
        name, own, report = state.node_name(shard.node), frozenset([shard.node]), state.report(shard)
        if shard.node not in state.nodes:
            yield Fault("one of its workers was removed", own, final=True)
        elif is_lost(state, shard.node, now):
            how = "has failed" if state.node_state(shard.node, now) == NodeState.FAILED else "is offline"
            yield Fault(f"the worker {name} {how}", own, absent_since=state.nodes[shard.node].heard_at)
        elif shard.id in state.crowded:
            yield Fault(f"the worker {name} no longer has room for it on {shard.device}", own, final=True)
        elif report.failed_starts >= starts:
            yield Fault(f"{state.stage_text([shard])}: {report.error.message}", own)
        elif (other := by_id.get(report.unreachable)) and is_steady(shard) and is_steady(other):
            yield Fault(report.error.message, own | {other.node})
    if (unreachable := state.route(placement).problem) and is_steady(placement.shards[0]):
        yield Fault(unreachable.message, frozenset([placement.shards[0].node]))


def lasting_faults(state: ClusterState, deployment: Deployment, placement: Placement, now: float) -> list[Fault]:
    """Under manual recovery, a shard is not started a second time."""
    return list(faults(state, placement, now, 1 if deployment.spec.recovery == "manual" else FAILED_STARTS))


def shard_problem(state: ClusterState, placement: Placement, now: float) -> Error | None:
    """What one of its shards has said, unless that only follows from another's being away."""
    reports = [(shard, state.report(shard)) for shard in placement.shards]
    present = all(state.is_live(shard.node, now) for shard in placement.shards)
    for shard, report in sorted(reports, key=lambda pair: pair[1].unreachable):
        if report.error.message and (present or not report.unreachable):
            return Error(kind=report.error.kind, message=f"{state.stage_text([shard])}: {report.error.message}")
    route = state.route(placement)
    return route.step_error or (route.problem if present else None)


def problem(state: ClusterState, placement: Placement, now: float) -> Error | None:
    """What is wrong with a replica, beyond its not being ready yet."""
    lost = next((each for each in faults(state, placement, now) if each.final or each.absent_since is not None), None)
    return Error(kind="Unavailable", message=lost.reason) if lost else shard_problem(state, placement, now)


def is_settled(state: ClusterState, node: Node, now: float) -> bool:
    """A host that keeps coming and going must stay up for longer each time."""
    flaps = sum(now - at < FLAP_SECONDS for at in node.returns)
    return now - node.live_since >= state.settings.settle_time * math.pow(2, max(flaps - 1, 0))


def observe(state: ClusterState, now: float) -> None:
    """Bring up to date what is derived from the observations. It runs before each pass of the reconciler."""
    used, state.crowded = Counter[Place](), set()
    for shard in state.placed_shards():
        if (node := state.nodes.get(shard.node)) and node.heartbeat.roles:
            budgets = {
                device.name: device.memory_bytes for device in node.heartbeat.devices if "serve" in node.heartbeat.roles
            }
            known = budgets or "serve" not in node.heartbeat.roles
            if known and used[shard.node, shard.device] + shard.memory_bytes > budgets.get(shard.device, 0):
                state.crowded.add(shard.id)
            else:
                used[shard.node, shard.device] += shard.memory_bytes
    for deployment in state.deployments.values():
        if deployment.spec.loading == "lazy" and state.is_in_use(deployment):
            deployment.used_at = now
        idle = now - deployment.used_at > (deployment.spec.idle_timeout or IDLE_SECONDS)
        updating = deployment.record.HasField("previous")  # An update proves its weights.
        deployment.asleep = deployment.spec.loading == "lazy" and idle and deployment.record.served and not updating
    if _is_outage(state, {shard.node for shard in state.placed_shards()}, now):
        state.outage_until = now + state.settings.failure_timeout  # They come back one by one.
    for deployment, placement in state.placements():
        for layout in (placement, placement.successor):
            for fault in faults(state, layout, now):
                if fault.absent_since is None and not fault.final:
                    shun(state, deployment, fault.nodes, now)


def shun(state: ClusterState, deployment: Deployment, nodes: frozenset[str], now: float) -> None:
    until, times = deployment.shunned.get(nodes, (-math.inf, 0))
    if until < now:
        times += 1
    deployment.shunned[nodes] = (now + state.settings.shun_time * 2 ** min(times - 1, 6), times)


def _is_outage(state: ClusterState, in_use: set[str], now: float) -> bool:
    """When most workers vanish at once, the network or the coordinator's own link is the likelier cause."""
    settings, silences, present = state.settings, [], 0
    for key, node in state.nodes.items():
        if node.connected and now - node.heard_at <= 2 * settings.heartbeat_interval:
            present += 1
        elif node.heartbeat.stopping:
            continue
        elif now - node.heard_at < settings.outage_timeout and (node.heartbeat.roles or key in in_use):
            silences.append(node.heard_at)
    silences.sort()
    most = max(present + 1, 2)
    return any(
        late - early <= settings.failure_timeout for early, late in zip(silences, silences[most - 1 :], strict=False)
    )
