"""The cluster's state as `status` shows it."""

from tensorherd.coordinator.bottlenecks import bottleneck
from tensorherd.coordinator.defaults import context_for
from tensorherd.coordinator.faults import problem
from tensorherd.coordinator.state import ClusterState, Deployment
from tensorherd.coordinator.training import servers
from tensorherd.states import DeploymentState, NodeState, ShardState
from tensorherd.units import Address
from tensorherd.v1.cluster_pb2 import ClusterStatus, DeploymentStatus, NodeStatus, ReplicaStatus, ShardStatus
from tensorherd.v1.job_pb2 import JobStatus
from tensorherd.v1.state_pb2 import PlacedShard, Placement
from tensorherd.weights.names import version_name

MOST_WITH_PATHS = 128


def cluster_status(state: ClusterState, now: float) -> ClusterStatus:
    status, planned = ClusterStatus(collection_held=state.cluster.hold), state.planned_bytes()
    few = len(state.nodes) <= MOST_WITH_PATHS
    for key, node in sorted(state.nodes.items(), key=lambda item: item[1].record.name):
        heartbeat = node.heartbeat
        status.nodes.append(
            NodeStatus(
                name=node.record.name,
                state=state.node_state(key, now),
                address=str(Address(heartbeat.host, heartbeat.port)) if heartbeat.host else "",
                roles=heartbeat.roles,
                standby=heartbeat.standby,
                zone=heartbeat.zone,
                labels=heartbeat.labels,
                devices=heartbeat.devices,
                load=heartbeat.load,
                store=heartbeat.store,
                planned_bytes={device.name: planned[key, device.name] for device in heartbeat.devices},
                paths={state.node_name(to): path for to, path in node.paths.items() if few and to in state.nodes},
            )
        )
    status.deployments.extend(deployment_status(state, each, now) for _, each in sorted(state.deployments.items()))
    for name, job in sorted(state.jobs.items(), key=lambda item: item[1].record.submitted_at):
        shown = {
            field.name: value
            for field, value in job.record.ListFields()
            if field.name in JobStatus.DESCRIPTOR.fields_by_name
        }
        own = status.jobs.add(name=name, priority=job.spec.priority, **shown)
        own.nodes.extend(state.node_name(place.node) for place in job.record.places)
        own.reason = "; ".join(filter(None, (job.record.reason, job.wait)))
    for name, server in sorted(state.servers.items()):
        nodes = [state.node_name(shard.node) for shard in server.record.shards]
        status.parameters.add(
            name=name, nodes=nodes, snapshot=server.record.latest.version, problem=servers.problem(state, server, now)
        )
    return status


def deployment_status(state: ClusterState, deployment: Deployment, now: float) -> DeploymentStatus:
    record = deployment.record
    shown, reason = condition(state, deployment, now)
    replicas = [_replica_status(state, deployment, placement, now) for placement in record.replicas]
    return DeploymentStatus(
        name=deployment.spec.name,
        state=shown,
        reason=reason,
        model=deployment.spec.model,
        spec=record.wanted.spec,
        revision=record.wanted.profile.model.revision,
        max_context=context_for(deployment.spec, record.wanted.profile),
        replicas=replicas,
        limit=max(replicas, key=lambda each: each.limit_seconds, default=ReplicaStatus()).limit,
    )


def condition(state: ClusterState, deployment: Deployment, now: float) -> tuple[DeploymentState, str]:
    """A deployment's state, and the reason for it."""
    record = deployment.record
    if record.HasField("failure"):
        return DeploymentState.FAILED, record.failure.message
    if not record.served:
        return DeploymentState.DEPLOYING if record.replicas else DeploymentState.PLANNING, ""
    if record.HasField("previous"):
        back = record.HasField("update_failure")
        return DeploymentState.UPDATING, f"rolling back: {record.update_failure.message}" if back else deployment.lack
    active = [placement for placement in record.replicas if not placement.retiring]
    unready = [each for each in active if not (each.proven and state.is_ready(each, now))]
    unwell = [each for each in active if not state.route(each).health.healthy]
    setbacks = [each.reason for each in deployment.setbacks.values()]
    if deployment.asleep:
        return DeploymentState.READY, "it is not loaded until a request comes"
    if not unready and not unwell and len(active) >= deployment.spec.replicas:
        return DeploymentState.READY, " ".join(setbacks[:1])
    found = next(filter(None, (problem(state, placement, now) for placement in (*unready, *unwell))), None)
    if deployment.spec.loading == "lazy" and not (found or deployment.lack or any(each.proven for each in active)):
        return DeploymentState.DEPLOYING, " ".join(setbacks[:1])
    plain = (
        "its shards are not all ready" if unready else "it fails its health checks" if unwell else "it lacks a replica"
    )
    return DeploymentState.DEGRADED, ". ".join([found.message.rstrip(".") if found else plain, *setbacks[:1]])


def _replica_status(state: ClusterState, deployment: Deployment, placement: Placement, now: float) -> ReplicaStatus:
    route, successor = state.route(placement), placement.successor.shards
    status = ReplicaStatus(
        id=placement.id,
        version=version_name(deployment.revision(placement).profile.model),
        kv_tokens=placement.kv_tokens,
        usage=state.report(placement.shards[0]).usage,
        breaker=route.breaker.state(deployment.spec, now),
        healthy=route.health.healthy,
        requests=route.requests,
        retiring=placement.retiring,
        incoming=[_shard_status(state, shard, now) for shard in successor if shard not in placement.shards],
    )
    if state.is_ready(placement, now):
        status.limit_seconds, status.limit = bottleneck(state, placement)
    for shard in placement.shards:
        status.shards.append(_shard_status(state, shard, now))
        if successor and shard not in successor and status.shards[-1].state == ShardState.READY:
            status.shards[-1].state = ShardState.MIGRATING
    return status


def _shard_status(state: ClusterState, shard: PlacedShard, now: float) -> ShardStatus:
    report, silent = state.report(shard), {NodeState.OFFLINE: ShardState.PENDING, NodeState.FAILED: ShardState.FAILED}
    return ShardStatus(
        node=state.node_name(shard.node),
        device=shard.device,
        layers=[shard.first_layer, shard.end_layer],
        state=silent.get(state.node_state(shard.node, now), report.state),
        error=report.error.message,
        memory_bytes=shard.memory_bytes,
        progress=report.progress,
        traffic=report.traffic,
        rank=shard.share.rank,
        busy=report.busy,
        ranks=shard.share.ranks or 1,
    )
