"""The coordinator's core, in simulated time."""

import pytest

from tensorherd.coordinator.placement import offers, place_replicas
from tensorherd.coordinator.reconciler import Abandon, MarkServed, Place, assignments, reconcile
from tensorherd.coordinator.state import ClusterState, Route, shard_id
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.node_pb2 import Device, Epoch, Heartbeat, ShardReport
from tensorherd.v1.state_pb2 import DeploymentRecord, NodeRecord
from tensorherd.worker.membership import is_current
from tests.support.cores import GIB, model_profile


def heartbeat(speed=1.0, **shards):
    size = {"memory_bytes": 9 * GIB, "available_bytes": 9 * GIB}
    device = Device(name="cpu", description="one kind", bandwidth=20e9 * speed, flops=1e11 * speed, **size)
    return Heartbeat(host="10.0.0.1", devices=[device], shards=shards)


@pytest.fixture
def state():
    made = ClusterState(failure_timeout=5)
    for name in "ab":
        made.apply(f"node/{name}", NodeRecord(id=name, name=name, digest=name), 0)
        made.hear(name, heartbeat(), 0)
    spec = DeploymentSpec.parse({"model": "org/m", "stages": 2})
    made.apply("deployment/m", DeploymentRecord(spec=spec.to_struct(), profile=model_profile(head=0)), 0)
    return made


def place(state):
    deployment = state.deployments["m"]
    free = offers(state, state.nodes.values(), [])
    deployment.record.replicas.extend(place_replicas(deployment.record.profile, deployment.spec, free, []))
    return deployment.record.replicas[0]


def report(state, placement, shown):
    for stage, shard in enumerate(placement.shards):
        state.hear(shard.node, heartbeat(**{shard_id(placement, stage): ShardReport(state=shown, port=7452)}), 0)
    state.routes[placement.id] = Route(connected=True)


def actions(state, now):
    return [type(action) for action in reconcile(state, now)]


def test_a_deployment_is_placed_then_served_then_placed_again_when_a_host_falls_silent(state):
    assert actions(state, 0) == [Place]
    placement = place(state)
    assert actions(state, 0) == []
    report(state, placement, "ready")
    assert actions(state, 0) == [MarkServed]
    state.deployments["m"].record.served = True
    assert (actions(state, 4.9), actions(state, 5.1)) == ([], [Place])


def test_a_shard_that_fails_before_serving_fails_the_deployment(state):
    report(state, place(state), "failed")
    assert actions(state, 0) == [Abandon]


def test_each_stage_is_told_its_neighbours_once_they_listen(state):
    placement = place(state)
    first, second = (shard.node for shard in placement.shards)
    assert assignments(state)[first][shard_id(placement, 0)].next.address == ""
    report(state, placement, "loading")
    told = assignments(state)[first][shard_id(placement, 0)]
    assert (told.next.id, told.next.address, told.previous.id) == (second, "10.0.0.1:7452", second)


def test_a_coordinator_that_was_frozen_does_not_blame_the_workers(state):
    state.excuse(60)
    assert state.is_live("a", 61)


@pytest.mark.parametrize(("speed", "layers"), [(0.88, 12), (0.5, 8)])
def test_like_hardware_gets_like_shares_unless_it_is_really_slower(state, speed, layers):
    state.hear("b", heartbeat(speed), 0)
    assert {shard.node: shard.end_layer - shard.first_layer for shard in place(state).shards}["b"] == layers


def test_a_worker_obeys_no_older_epoch_and_no_other_cluster():
    obeyed = Epoch(cluster="x", term=2, counter=5)
    epochs = [("x", 2, 5), ("x", 3, 0), ("x", 2, 4), ("x", 1, 9), ("y", 9, 9)]
    verdicts = [is_current(Epoch(cluster=name, term=term, counter=count), obeyed) for name, term, count in epochs]
    assert verdicts == [True, True, False, False, False]


def test_a_replica_is_placed_again_when_its_host_returns_with_less_memory(state):
    place(state)
    state.deployments["m"].record.served = True
    state.nodes["a"].heartbeat.devices[0].memory_bytes = GIB
    assert actions(state, 0) == [Place]
