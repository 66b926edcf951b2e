"""Refuses a spec that names something which is not there."""

from tensorherd.coordinator.balancing import find_policy
from tensorherd.coordinator.planning.policies import find_placement
from tensorherd.coordinator.planning.shapes import find_cutter
from tensorherd.coordinator.state import ClusterState
from tensorherd.errors import look_up
from tensorherd.specs import DeploymentSpec
from tensorherd.wire.compression import Compression


def check_names(state: ClusterState, spec: DeploymentSpec, old: DeploymentSpec | None = None) -> None:
    """What the `old` spec named may have gone since."""
    Compression(spec.compression, spec.compression_level)
    find_policy(spec.balancing)
    find_placement(spec.placement)
    if spec.cutter:
        find_cutter(spec.cutter)
    for name in sorted(spec.named_nodes - (old.named_nodes if old else set())):
        state.node_named(name)
    for name in sorted({*spec.colocate} - {*(old.colocate if old else ())}):
        look_up("deployment", name, state.deployments)
