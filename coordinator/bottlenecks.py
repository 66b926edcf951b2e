"""Names the stage or the link that limits a replica."""

from tensorherd.coordinator.state import ClusterState, stages_of
from tensorherd.v1.state_pb2 import Placement


def bottleneck(state: ClusterState, placement: Placement) -> tuple[float, str]:
    """The longest that any part has lately taken over a step, and that part. Every step waits for it."""
    stages, found = stages_of(placement), [(0.0, "")]
    for ranks, following in zip(stages, (*stages[1:], stages[0]), strict=True):
        first, names = ranks[0], [state.node_name(shard.node) for shard in ranks]
        stage = f"layers {first.first_layer}-{first.end_layer - 1} on {' and '.join(names)}"
        link = f"the link from {names[0]} to {state.node_name(following[0].node)}"
        found += [(state.report(first).step_seconds, stage), (state.report(first).link_seconds, link)]
    return max(found, key=lambda each: each[0])
