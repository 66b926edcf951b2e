"""Names the stage or the link that limits a replica."""

from tensorherd.coordinator.placements import stages_of
from tensorherd.coordinator.state import ClusterState
from tensorherd.v1.state_pb2 import Placement


def bottleneck(state: ClusterState, placement: Placement) -> tuple[float, str]:
    """The longest that any part has lately taken over a step, and that part. Every step waits for it."""
    stages, found = stages_of(placement), [(0.0, "")]
    for ranks, following in zip(stages, (*stages[1:], stages[0]), strict=True):
        report = state.report(ranks[0])
        link = f"the link from {state.node_name(ranks[0].node)} to {state.node_name(following[0].node)}"
        found += [(report.step_seconds, state.stage_text(ranks)), (report.link_seconds, link)]
    return max(found, key=lambda each: each[0])
