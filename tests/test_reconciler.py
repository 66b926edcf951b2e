"""The coordinator's core, in simulated time."""

from collections import Counter

import pytest

from tensorherd.coordinator.planning.offers import offers
from tensorherd.v1.node_pb2 import Epoch
from tensorherd.worker.membership import is_current
from tests.support.cores import model_profile
from tests.support.simulation import Simulation, Worker, history

SMALL = model_profile(parameters=5_000_000)


def cluster(names, gibibytes=9, *others):
    return Simulation([*(Worker(name, gibibytes) for name in names), *others])


def hosts(sim):
    return [[node for node, _, _ in layout] for layout in sim.layouts()]


def loads(sim):
    return {name: worker.loads for name, worker in sim.workers.items()}


def test_random_fault_histories_never_overcommit_obey_no_stale_epoch_and_converge():
    total = sum(map(history, range(30)), Counter())
    assert all(total[each] for each in ("80 layers", "placed again", "has moved", "swapped in place", "rolled back to"))


def test_a_lost_stage_goes_to_a_spare_host_and_the_others_are_not_reloaded():
    sim = cluster("abcd").deploy(SMALL, stages=3)
    [before], counts = sim.layouts(), loads(sim)
    [spare] = set("abcd") - set(hosts(sim)[0])
    sim.kill(before[1][0])
    assert sim.run(6).layouts() == [[before[0], (spare, *before[1][1:]), before[2]]]
    assert (loads(sim), sim.condition()) == (counts | {spare: 1}, ("ready", ""))


def test_lost_layers_go_to_the_neighbour_that_has_them_and_return_with_their_host():
    sim = cluster("abc").deploy(SMALL, stages=3)
    [(first, middle, last)] = sim.layouts()
    sim.workers[last[0]].cached |= set(range(24))
    sim.kill(middle[0])
    assert sim.run(6).layouts() == [[first, (last[0], middle[1], 24)]]
    sim.workers[middle[0]].up = True
    assert len(sim.run(14).layouts()[0]) == 2
    assert len(sim.run(6).layouts()[0]) == 3


def test_a_long_download_waits_for_the_host_and_a_cached_one_does_not():
    for cached, waits in ((set(), True), (set(range(26)), False)):
        sim = cluster("ab").deploy()
        [[lost]] = hosts(sim)
        sim.workers[({"a", "b"} - {lost}).pop()].cached = cached
        sim.kill(lost)
        assert (hosts(sim.run(30)) == [[lost]], "waits up to 56 s" in sim.condition()[1]) == (waits, waits)
        assert sim.run(35).condition() == ("ready", "")


def test_nothing_moves_when_most_workers_vanish_together_until_that_has_lasted():
    sim = cluster("abc").deploy(SMALL, stages=3)
    before = sim.layouts()
    sim.workers["a"].heard = sim.workers["b"].heard = False
    assert (sim.run(200).layouts(), "vanished together" in sim.condition()[1]) == (before, True)
    assert hosts(sim.run(120)) == [["c"]]


def test_when_nothing_fits_it_says_what_it_lacks_and_returns_with_a_host():
    sim = cluster("ab", 2.2).deploy()
    sim.kill("b")
    assert sim.run(8).condition()[0] == "degraded" and "short. Add a worker" in sim.condition()[1]
    sim.workers["b"].up = True
    assert sim.run(5).condition() == ("ready", "")


@pytest.mark.parametrize("recovery", ["restart", "manual"])
def test_restart_and_manual_move_nothing(recovery):
    sim = cluster("ab").deploy(SMALL, recovery=recovery)
    before = sim.layouts()
    sim.kill(hosts(sim)[0][0])
    assert (sim.run(600, 10).layouts(), f"Recovery is {recovery}" in sim.condition()[1]) == (before, True)


def test_only_scale_out_takes_a_standby_worker_and_asks_for_one_when_there_is_none():
    sim = cluster("abc", 9, Worker("standby", 9, speed=5, standby=True)).deploy(SMALL, stages=3, recovery="scale-out")
    assert "standby" not in hosts(sim.run(60))[0]
    sim.kill("a")
    assert ({*hosts(sim.run(30))[0]}, sim.asked_for_worker) == ({"standby", "b", "c"}, False)
    sim.kill("b")
    assert (len(hosts(sim.run(9))[0]), sim.asked_for_worker) == (3, True)


def test_two_hosts_that_cannot_reach_each_other_leave_one_ring():
    sim = cluster("abc").deploy(SMALL, stages=2).run(10)
    [pair] = hosts(sim)
    sim.cuts.add(frozenset(pair))
    assert not {*pair} <= {*hosts(sim.run(60))[0]} and sim.condition() == ("ready", "")


def test_a_drained_shard_stops_only_once_its_successor_is_loaded():
    sim = cluster("abc").deploy(SMALL, stages=2)
    [(kept, drained)], seen = hosts(sim), set()
    sim.drain(drained)
    while sim.workers[drained].shards:
        seen.add(sim.condition()[0])
        sim.run(1)
    assert (seen, loads(sim)[kept], drained in hosts(sim)[0]) == ({"ready"}, 1, False)


def test_a_stopping_worker_with_nowhere_to_go_is_released_when_its_requests_are_done():
    sim = cluster("a").deploy(SMALL)
    sim.busy, sim.workers["a"].stopping = {each.id for _, each in sim.state.placements()}, True
    assert sim.run(5).workers["a"].up
    sim.busy = set()
    assert not sim.run(1).workers["a"].up


@pytest.mark.parametrize(("speed", "used"), [(1.2, False), (3, True)])
def test_a_host_that_joins_is_used_only_for_a_clear_gain_and_later_each_time_it_flaps(speed, used):
    sim = cluster("a", 9, Worker("new", 9, speed, up=False)).run(6).deploy(SMALL)
    for _ in range(4):
        sim.workers["new"].up = True
        sim.run(10).kill("new")
        sim.run(2)
    sim.workers["new"].up = True
    assert hosts(sim.run(100)) == [["a"]]
    assert hosts(sim.run(30)) == [["new" if used else "a"]]


@pytest.mark.parametrize(("gibibytes", "always"), [(9, True), (4, False)])
def test_an_update_starts_the_new_before_it_stops_the_old_where_memory_allows(gibibytes, always):
    sim, serving = cluster("a", gibibytes).deploy(), set()
    sim.update()
    for _ in range(12):
        serving.add(any(sim.state.is_ready(each, sim.now) for _, each in sim.run(1).state.placements()))
    assert (serving == {True}, sim.condition(), len(sim.layouts())) == (always, ("ready", ""), 1)


def test_an_update_that_cannot_fit_touches_nothing():
    sim = cluster("a", 4).deploy()
    sim.update(profile=model_profile(48))
    assert (sim.run(9).condition(), loads(sim)) == (("ready", ""), {"a": 1})
    assert sim.state.deployments["m"].record.update_failure.kind == "DoesNotFit"


def test_a_coordinator_that_restarts_or_was_frozen_reloads_nothing():
    sim = cluster("abc").deploy(SMALL, stages=2)
    before = loads(sim)
    sim.restart()
    sim.run(30).state.excuse(60)
    assert (sim.state.is_live("a", sim.now + 61), loads(sim), sim.condition()) == (True, before, ("ready", ""))


@pytest.mark.parametrize(("speed", "settled"), [(0.88, 1), (0.5, 0.5)])
def test_like_hardware_counts_as_equal_unless_it_is_really_slower(speed, settled):
    sim = Simulation([Worker("a", 9), Worker("b", 9, speed)]).run(1)
    for node in sim.state.nodes.values():
        node.heartbeat.devices[0].description = "one kind"
    first, second = offers(sim.state, sim.state.nodes.values(), [])
    assert second.bandwidth / first.bandwidth == settled


def test_a_worker_obeys_no_older_epoch_and_no_other_cluster():
    obeyed = Epoch(cluster="x", term=2, counter=5)
    epochs = [("x", 2, 5), ("x", 3, 0), ("x", 2, 4), ("x", 1, 9), ("y", 9, 9)]
    verdicts = [is_current(Epoch(cluster=name, term=term, counter=count), obeyed) for name, term, count in epochs]
    assert verdicts == [True, True, False, False, False]


@pytest.mark.parametrize("recovery", ["redistribute", "restart", "manual"])
def test_an_update_is_rolled_back_when_its_host_is_lost_for_good(recovery):
    sim = cluster("a", 4, Worker("b", 4, speed=0.5)).deploy(recovery=recovery)
    before = dict(sim.workers["a"].shards)
    sim.update()
    sim.run(1).kill("b")
    assert (sim.run(8).condition(), sim.workers["a"].shards.keys()) == (("ready", ""), before.keys())
    assert "worker b is offline" in sim.state.deployments["m"].record.update_failure.message


def test_a_drain_moves_a_shard_to_a_standby_and_off_a_host_that_is_already_lost():
    sim = cluster("a", 9, Worker("b", 9, standby=True)).deploy(SMALL, recovery="scale-out")
    sim.workers["a"].stopping = True
    assert [sim.run(1).condition()[0] for _ in range(6)] == ["ready"] * 6 and hosts(sim) == [["b"]]
    sim = cluster("a", 9, Worker("b", 9, speed=0.5)).deploy(SMALL, recovery="restart")
    sim.kill("a")
    sim.run(9).drain("a")
    assert hosts(sim.run(5)) == [["b"]]


def test_a_lack_names_the_workers_that_were_left_out():
    sim = cluster("ab", 9, Worker("c", 9, standby=True)).deploy(SMALL, nodes=["a", "c"])
    sim.kill("a")
    assert "Left out: a (offline), b (not among its --node), c (standby)." in sim.run(5).condition()[1]


SPLIT = model_profile(parameters=5_000_000, heads=4)


def test_a_lost_rank_goes_to_a_spare_host_and_without_one_the_degree_gives_way_until_a_host_returns():
    sim = cluster("abc").deploy(SPLIT, tensor_parallel=2, stages=1)
    [(kept, lost)], counts = hosts(sim), loads(sim)
    [spare] = set("abc") - {kept, lost}
    sim.kill(lost)
    assert (hosts(sim.run(9)), loads(sim), sim.condition()) == ([[kept, spare]], counts | {spare: 1}, ("ready", ""))
    sim.kill(spare)
    assert (hosts(sim.run(9)), sim.condition()) == ([[kept]], ("ready", ""))
    sim.workers[lost].up = True
    assert sorted(hosts(sim.run(30))[0]) == sorted([kept, lost])


def test_named_shards_move_after_a_fault_and_return_with_their_host():
    sim = cluster("abc").deploy(SMALL, shards="0-3@c,4-23@a")
    sim.kill("c")
    assert sim.run(9).layouts() == [[("b", 0, 4), ("a", 4, 24)]]
    sim.workers["c"].up = True
    assert sim.run(30).layouts() == [[("c", 0, 4), ("a", 4, 24)]]


def test_colocated_deployments_follow_each_other_and_those_kept_apart_never_meet():
    sim = cluster("ab", 9, Worker("c", 9, speed=0.5)).deploy(SMALL, name="first", apart=["other"])
    sim.deploy(SMALL, name="near", colocate=["first"]).deploy(SMALL, name="other")
    for _ in range(2):
        [first], [near], [other] = (
            {node for node, _, _ in sim.layouts(name)[0]} for name in ("first", "near", "other")
        )
        assert first == near != other and sim.workers[first].up
        sim.kill(first)
        sim.run(30)


def test_a_replica_moves_when_its_host_has_become_much_slower():
    sim = cluster("ab").deploy(SMALL).run(20)
    [[first]] = hosts(sim)
    sim.workers[first].share = 0.3
    assert hosts(sim.run(9)) != [[first]]


def test_lazy_deployments_take_turns_in_memory_that_holds_one_and_unload_when_idle():
    sim = cluster("a", 4).deploy(name="one", loading="lazy", idle_timeout=60).deploy(name="two", loading="lazy")
    assert (loads(sim), sim.condition("one")[0], sim.condition("two")[0]) == ({"a": 0}, "ready", "ready")
    for name, other in (("one", "two"), ("two", "one"), ("one", "two")):
        sim.state.deployments[name].awaited[b""] = 1
        assert (sim.run(8).condition(name), len(sim.layouts(name)), sim.layouts(other)) == (("ready", ""), 1, [])
        sim.state.deployments[name].awaited.clear()
    assert sim.run(50).workers["a"].shards and not sim.run(15).workers["a"].shards
    assert "short" in sim.deploy(model_profile(96), "large", loading="lazy").condition("large")[1]
