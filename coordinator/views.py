"""The cluster's state as `status` shows it."""

from tensorherd.coordinator.placement import planned_bytes
from tensorherd.coordinator.state import ClusterState, Deployment, context_for
from tensorherd.states import DeploymentState, NodeState, ShardState
from tensorherd.units import Address
from tensorherd.v1.cluster_pb2 import ClusterStatus, DeploymentStatus, NodeStatus, ReplicaStatus, ShardStatus
from tensorherd.v1.state_pb2 import Placement


def cluster_status(state: ClusterState, now: float) -> ClusterStatus:
    status, planned = ClusterStatus(), planned_bytes(state.placed_shards())
    for key, node in sorted(state.nodes.items(), key=lambda item: item[1].record.name):
        heartbeat = node.heartbeat
        status.nodes.append(
            NodeStatus(
                name=node.record.name,
                state=state.node_state(key, now),
                address=str(Address(heartbeat.host, heartbeat.port)) if heartbeat.host else "",
                roles=heartbeat.roles,
                zone=heartbeat.zone,
                labels=heartbeat.labels,
                devices=heartbeat.devices,
                load=heartbeat.load,
                planned_bytes={device.name: planned[key, device.name] for device in heartbeat.devices},
            )
        )
    status.deployments.extend(deployment_status(state, each, now) for _, each in sorted(state.deployments.items()))
    return status


def deployment_status(state: ClusterState, deployment: Deployment, now: float) -> DeploymentStatus:
    record = deployment.record
    shown, reason = condition(state, deployment, now)
    return DeploymentStatus(
        name=deployment.spec.name,
        state=shown,
        reason=reason,
        model=deployment.spec.model,
        revision=record.profile.model.revision,
        max_context=context_for(deployment.spec, record.profile),
        replicas=[_replica_status(state, placement, now) for placement in record.replicas],
    )


def condition(state: ClusterState, deployment: Deployment, now: float) -> tuple[DeploymentState, str]:
    """A deployment's state, and the reason for it."""
    record = deployment.record
    if record.HasField("failure"):
        return DeploymentState.FAILED, record.failure.message
    if not record.served:
        return DeploymentState.DEPLOYING if record.replicas else DeploymentState.PLANNING, ""
    unready = [placement for placement in record.replicas if not state.is_ready(placement, now)]
    if not unready:
        return DeploymentState.READY, ""
    problem = next(filter(None, (state.problem(placement, now) for placement in unready)), None)
    reason = f"{problem.message.rstrip('.')}. {deployment.lack}".strip() if problem else "its shards are not all ready"
    return DeploymentState.DEGRADED, reason


def _replica_status(state: ClusterState, placement: Placement, now: float) -> ReplicaStatus:
    status = ReplicaStatus(kv_tokens=placement.kv_tokens, usage=state.report(placement, 0).usage)
    for stage, shard in enumerate(placement.shards):
        report, node_state = state.report(placement, stage), state.node_state(shard.node, now)
        silent = {NodeState.OFFLINE: ShardState.PENDING, NodeState.FAILED: ShardState.FAILED}
        status.shards.append(
            ShardStatus(
                node=state.node_name(shard.node),
                device=shard.device,
                layers=[shard.first_layer, shard.end_layer],
                state=silent.get(node_state, report.state),
                error=report.error.message,
                memory_bytes=shard.memory_bytes,
                progress=report.progress,
                traffic=report.traffic,
            )
        )
    return status
