"""Desired state + observed state + now → what to change, and what each worker should run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tensorherd.coordinator.state import ClusterState, Deployment, context_for, shard_id
from tensorherd.states import NodeState
from tensorherd.v1.model_pb2 import Error
from tensorherd.v1.node_pb2 import Peer, ShardAssignment
from tensorherd.v1.state_pb2 import Placement


@dataclass(frozen=True)
class Place:
    """Plan the replicas that are missing, in place of those that are lost."""

    deployment: Deployment


@dataclass(frozen=True)
class MarkServed:
    deployment: Deployment


@dataclass(frozen=True)
class Abandon:
    """A deployment that has never served has failed, and gives up its devices."""

    deployment: Deployment
    error: Error


Action = Place | MarkServed | Abandon


def intact(state: ClusterState, deployment: Deployment, now: float) -> list[Placement]:
    """The replicas that have lost no host, and no device or budget on one."""
    return [each for each in deployment.record.replicas if not state.loss(each, now)]


def reconcile(state: ClusterState, now: float) -> Iterator[Action]:
    for deployment in state.deployments.values():
        record = deployment.record
        if record.HasField("failure"):
            continue
        if record.replicas and not record.served:
            if problem := next(filter(None, (state.problem(each, now) for each in record.replicas)), None):
                yield Abandon(deployment, problem)
            elif all(state.is_ready(each, now) for each in record.replicas):
                yield MarkServed(deployment)
        elif len(intact(state, deployment, now)) < deployment.spec.replicas and _may_plan(state, deployment, now):
            yield Place(deployment)


def _may_plan(state: ClusterState, deployment: Deployment, now: float) -> bool:
    """A plan waits for a worker that is measuring its devices, or has not been heard from yet."""
    return now >= deployment.plan_after and not any(
        not node.heartbeat.devices
        and "serve" in (node.heartbeat.roles or ["serve"])
        and state.node_state(key, now) != NodeState.FAILED
        for key, node in state.nodes.items()
    )


def assignments(state: ClusterState) -> dict[str, dict[str, ShardAssignment]]:
    """The shards of each node that has any."""
    shards: dict[str, dict[str, ShardAssignment]] = defaultdict(dict)
    for deployment, placement in state.placements():
        profile, stages = deployment.record.profile, len(placement.shards)
        for stage, shard in enumerate(placement.shards):
            assignment = shards[shard.node][shard_id(placement, stage)] = ShardAssignment(
                spec=deployment.record.spec,
                model=profile.model,
                proved_with=profile.proved_with,
                replica=placement.id,
                stage=stage,
                stages=stages,
                device=shard.device,
                dtype=shard.dtype,
                first_layer=shard.first_layer,
                end_layer=shard.end_layer,
                kv_tokens=placement.kv_tokens,
                previous=Peer(id=placement.shards[stage - 1].node) if stages > 1 else None,
                next=state.peer(placement, (stage + 1) % stages) if stages > 1 else None,
            )
            assignment.spec["max_context"] = context_for(deployment.spec, profile)
    return shards
