"""What each worker should run.

Heartbeats and assignments are whole states, so a lost or repeated message is harmless. An assignment goes out with an
epoch (cluster, term, counter), and a worker refuses an older one.
"""

from collections import defaultdict

from tensorherd.coordinator.defaults import batch_for, context_for
from tensorherd.coordinator.placements import stages_of
from tensorherd.coordinator.planning.ranks import TYPICAL_BATCH, transport
from tensorherd.coordinator.state import ClusterState, Deployment
from tensorherd.v1.node_pb2 import Assignment, Peer, ShardAssignment
from tensorherd.v1.state_pb2 import PlacedShard, Placement

SLACK = 10
"""How many times slower than it measured a device may be, before that counts towards a stall."""


def assignments(state: ClusterState) -> dict[str, Assignment]:
    """For each node that has any shard, or is stopping."""
    found: dict[str, Assignment] = defaultdict(Assignment)
    needed = set()
    for deployment, placement in state.placements():
        for layout in (placement.successor, placement):
            stages = stages_of(layout)
            for stage, shard in ((at, shard) for at, ranks in enumerate(stages) for shard in ranks):
                if shard.id not in state.crowded:
                    made = _shard(deployment, placement, stages[stage], shard)
                    made.stages, made.kv_tokens = len(stages), layout.kv_tokens
                    if layout is placement:  # A shard that only the successor has is loaded, and linked to nothing yet.
                        _link(state, made, shard, stages, stage)
                    found[shard.node].shards[shard.id].CopyFrom(made)
        if state.route(placement).under_way or not is_stranded(state, deployment, placement):
            needed |= {shard.node for shard in placement.shards}
    for key, node in state.nodes.items():
        if node.heartbeat.stopping and key not in needed:
            found[key].released = True
    return found


def is_stranded(state: ClusterState, deployment: Deployment, placement: Placement) -> bool:
    """One of its workers is stopping, and it has nowhere to go. It takes no new request."""
    stopping = (state.nodes[s.node].heartbeat.stopping for s in placement.shards if s.node in state.nodes)
    return (placement.id in deployment.setbacks or not deployment.record.served) and any(stopping)


def _shard(
    deployment: Deployment, placement: Placement, ranks: list[PlacedShard], shard: PlacedShard
) -> ShardAssignment:
    revision, spec = deployment.revision(placement), deployment.spec_of(placement)
    # A CPU shows progress within each layer. A GPU runs ahead of its host, so shows none within a step.
    stretches = shard.end_layer - shard.first_layer if shard.device == "cpu" else 1
    assignment = ShardAssignment(
        spec=revision.spec,
        model=revision.profile.model,
        proved_with=revision.profile.proved_with,
        id=shard.id,
        method=revision.profile.method,
        resume_key=deployment.resume_key(revision),
        device=shard.device,
        dtype=shard.dtype,
        first_layer=shard.first_layer,
        end_layer=shard.end_layer,
        paged_bytes=shard.paged_bytes,
        quiet_seconds=SLACK * shard.seconds * max(spec.step_tokens / TYPICAL_BATCH, 1) / stretches,
    )
    assignment.spec["max_context"] = context_for(spec, revision.profile)
    assignment.spec["max_batch"] = running = batch_for(spec, revision.profile)
    assignment.spec["max_queue"] = min(spec.max_queue + spec.max_batch - running, 2**16)
    if shard.share.ranks:
        assignment.share.CopyFrom(shard.share)
        assignment.splitting.CopyFrom(revision.profile.splitting)
        assignment.transport = transport(spec, [(each.node, each.device) for each in ranks])
    return assignment


def _link(
    state: ClusterState, assignment: ShardAssignment, shard: PlacedShard, stages: list[list[PlacedShard]], stage: int
) -> None:
    if shard.share.ranks:
        assignment.ranks.extend(state.peer(each, shard.node) for each in stages[stage])
    if len(stages) > 1 and shard.share.rank == 0:
        previous = state.peer(stages[stage - 1][0])
        assignment.previous.CopyFrom(Peer(id=previous.id, shard=previous.shard))
        assignment.next.CopyFrom(state.peer(stages[(stage + 1) % len(stages)][0], shard.node))
