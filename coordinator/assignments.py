"""What each worker should run."""

from collections import defaultdict

from tensorherd.coordinator.costs import TYPICAL_BATCH
from tensorherd.coordinator.state import ClusterState, Deployment, context_for
from tensorherd.v1.node_pb2 import Assignment, Peer, ShardAssignment
from tensorherd.v1.state_pb2 import Placement

SLACK = 10
"""How many times slower than it measured a device may be, before that counts towards a stall."""


def assignments(state: ClusterState) -> dict[str, Assignment]:
    """For each node that has any shard, or is stopping."""
    found: dict[str, Assignment] = defaultdict(Assignment)
    needed = set()
    for deployment, placement in state.placements():
        for layout in (placement.successor, placement):
            for stage, shard in enumerate(layout.shards):
                if shard.id not in state.crowded:
                    made = _shard(state, deployment, placement, layout, stage)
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
    state: ClusterState, deployment: Deployment, placement: Placement, layout: Placement, stage: int
) -> ShardAssignment:
    """A shard that only the successor has is loaded, and linked to nothing yet."""
    revision, spec, shard = deployment.revision(placement), deployment.spec_of(placement), layout.shards[stage]
    # A CPU shows progress within each layer. A GPU runs ahead of its host, so shows none within a step.
    stretches = shard.end_layer - shard.first_layer if shard.device == "cpu" else 1
    assignment = ShardAssignment(
        spec=revision.spec,
        model=revision.profile.model,
        proved_with=revision.profile.proved_with,
        id=shard.id,
        resume_key=deployment.resume_key(revision),
        stages=len(layout.shards),
        device=shard.device,
        dtype=shard.dtype,
        first_layer=shard.first_layer,
        end_layer=shard.end_layer,
        kv_tokens=layout.kv_tokens,
        quiet_seconds=SLACK * shard.seconds * max(spec.step_tokens / TYPICAL_BATCH, 1) / stretches,
    )
    assignment.spec["max_context"] = context_for(spec, revision.profile)
    if layout is placement and len(layout.shards) > 1:
        previous = layout.shards[stage - 1]
        assignment.previous.CopyFrom(Peer(id=previous.node, shard=previous.id))
        assignment.next.CopyFrom(state.peer(layout.shards[(stage + 1) % len(layout.shards)]))
    return assignment
