import dataclasses
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorherd import DoesNotFit, InvalidRequest
from tensorherd.coordinator.planning import shapes
from tensorherd.coordinator.planning.ranks import deal, transport
from tensorherd.coordinator.planning.replicas import place_replicas, remaining
from tensorherd.coordinator.planning.search import plan
from tensorherd.cuts import Cut
from tensorherd.specs import DeploymentSpec
from tensorherd.units import parse_size
from tensorherd.v1.node_pb2 import Path
from tests.support.brute_force import excess, planned_seconds, random_case, random_cluster
from tests.support.cores import GIB, model_profile, offer


def spec(**options):
    return DeploymentSpec.parse({"model": "org/m", "max_context": 1024, **options})


def layout(placement):
    return {shard.node: shard.end_layer - shard.first_layer for shard in placement.shards}


def test_a_model_that_fits_on_one_host_stays_on_one():
    assert layout(plan(model_profile(), spec(), [offer("a", 9), offer("b", 2, speed=1.01)])) == {"a": 24}


def test_a_much_faster_host_is_used_although_it_cannot_hold_everything():
    assert layout(plan(model_profile(), spec(), [offer("slow", 9), offer("fast", 2, speed=8)]))["fast"] >= 15


def test_for_throughput_layers_follow_speed_and_the_head_counts():
    hosts = [offer("a", 9, speed=3), offer("b", 9)]
    assert layout(plan(model_profile(head=0), spec(goal="throughput"), hosts)) == {"a": 18, "b": 6}
    even = plan(model_profile(head=4), spec(goal="throughput"), [offer("a", 9), offer("b", 9)])
    assert list(layout(even).values()) == [14, 10]


@pytest.mark.parametrize(("speed", "layers"), [(1.4, 14), (3, 23)])
def test_stages_that_are_asked_for_work_evenly_unless_that_slows_a_stream_by_a_quarter(speed, layers):
    assert layout(plan(model_profile(head=0), spec(stages=2), [offer("a", 9, speed), offer("b", 9)]))["a"] == layers


@pytest.mark.parametrize(("latency", "ranks"), [(1e-4, 2), (5e-3, 0)])
def test_tensor_ranks_are_chosen_for_latency_where_the_link_allows(latency, ranks):
    path = Path(host="h", latency=latency, bandwidth=1.2e8)
    hosts = [offer("a", 9, paths={"b": path}), offer("b", 9)]
    assert plan(model_profile(heads=8), spec(), hosts).shards[0].share.ranks == ranks


def test_unequal_ranks_get_unequal_shares_by_speed_or_as_memory_allows():
    def shares(*hosts):
        shards = sorted(plan(model_profile(heads=8), spec(tensor_parallel=2), hosts).shards, key=lambda each: each.node)
        return [(s.share.end_head - s.share.first_head, s.share.end_part - s.share.first_part) for s in shards]

    assert shares(offer("a", 9, speed=3), offer("b", 9)) == [(6, 48), (2, 16)]
    assert 16 < shares(offer("a", 1.2, speed=3), offer("b", 9))[0][1] < 32


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=5), st.integers(5, 40))
def test_no_rank_could_finish_sooner_with_a_part_of_the_slowest(speeds, total):
    counts = deal(total, speeds)
    finish = [count / speed for count, speed in zip(counts, speeds, strict=True) if count > 1]
    assert (sum(counts), min(counts) >= 1) == (total, True)
    assert all((count + 1) / speed >= max(finish, default=0) for count, speed in zip(counts, speeds, strict=True))


def test_the_ring_avoids_the_slow_links():
    slow = Path(host="h", latency=0.05, bandwidth=1e6)
    hosts = [offer("a", 0.9, paths={"b": slow}), offer("b", 0.9), offer("c", 0.9, paths={"d": slow}), offer("d", 0.9)]
    ring = "".join(layout(plan(model_profile(), spec(), hosts)))
    assert sorted([sorted(ring[::2]), sorted(ring[1::2])]) == [["a", "b"], ["c", "d"]]


def test_the_kv_cache_counts_and_the_shortfall_is_what_is_missing():
    hosts = [offer("a", 1.6), offer("b", 1.6)]
    assert len(plan(model_profile(), spec(), hosts).shards) == 2
    with pytest.raises(DoesNotFit, match=r"weights, .* KV for 8192 tokens.* a has 1.60 GiB.*--max-context") as raised:
        plan(model_profile(), spec(max_context=8192), hosts)
    short = parse_size(re.search(r"is (.*) short", str(raised.value))[1]) / GIB
    assert plan(model_profile(), spec(max_context=8192), [offer(name, 1.6 + short) for name in "ab"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stages": 25}, InvalidRequest, "24 layers"),
        ({"stages": 3}, DoesNotFit, "each of 3 stages; available: a, b"),
        ({"tensor_parallel": 5}, InvalidRequest, "4 KV heads, which 5 ranks cannot share"),
        ({"stages": 2, "tensor_parallel": 2}, DoesNotFit, "each of 4 tensor ranks"),
        ({"stages": 2, "max_devices": 1}, InvalidRequest, "more than --max-devices"),
        ({"stages": 2, "max_hosts": 1}, DoesNotFit, "more hosts than --max-hosts"),
        ({"layers_per_shard": 8}, DoesNotFit, "each of 3 stages"),
        ({"shards": "0-11,10-23"}, InvalidRequest, "0-11 and 10-23 overlap at layer 10"),
        ({"shards": "0-9,12-23"}, InvalidRequest, "gap: none has layers 10-11"),
        ({"shards": "1-23"}, InvalidRequest, "gap: none has layer 0"),
        ({"shards": "0-9,10-22"}, InvalidRequest, "gap: none has layer 23"),
        ({"shards": "0-9,10-24"}, InvalidRequest, "has layers 0-23, so there is no shard 10-24"),
        ({"shards": "0-9@a,10-23@a"}, InvalidRequest, "a is named for more shards than it has devices"),
        ({"shards": "0-23@a/cuda:0"}, DoesNotFit, "a/cuda:0 is not available"),
        ({"shards": "9-0"}, InvalidRequest, "has no layer"),
        ({"shards": "0-23", "stages": 1}, InvalidRequest, "give one of them"),
        ({"shards": "0-23@a", "tensor_parallel": 2}, InvalidRequest, "each of 2 tensor ranks"),
        ({"transport": "gloo"}, InvalidRequest, "needs tensor_parallel"),
        ({"idle_timeout": 5}, InvalidRequest, "needs loading: lazy"),
        ({"placement": "memroy"}, InvalidRequest, "did you mean 'memory'"),
        ({"cutter": "mine"}, InvalidRequest, "no cutter is named"),
        ({"max_context": 10**6}, InvalidRequest, "the most for org/m is 32768"),
    ],
)
def test_an_impossible_request_is_refused_with_the_cause(options, error, message):
    with pytest.raises(error, match=message):
        plan(model_profile(heads=4), spec(**options), [offer("a", 9), offer("b", 9)])


def test_a_gpu_holds_sixteen_bit_weights_and_cache():
    [shard] = plan(model_profile(), spec(), [offer("a", 9), offer("g", 9, speed=20, device="cuda:0")]).shards
    assert (shard.node, shard.dtype) == ("g", "bfloat16")


def test_replicas_share_a_device_only_when_they_must():
    placed = place_replicas(model_profile(), spec(replicas=3), [offer("a", 9, speed=2), offer("b", 9)], [])
    assert [layout(each) for each in placed] == [{"a": 24}, {"b": 24}, {"a": 24}]


def test_replicas_leave_each_other_hosts_and_avoid_one_with_two_gpus():
    placed = place_replicas(
        model_profile(), spec(replicas=2, goal="throughput"), [offer(each, 9) for each in "abcd"], []
    )
    assert (sorted(node for each in placed for node in layout(each)), len(placed[0].shards)) == (list("abcd"), 2)
    gpus = [offer("a", 9, 9, "cuda:0"), offer("a", 9, 9, "cuda:1"), offer("b", 9, 5, "cuda:0")]
    assert [layout(each) for each in place_replicas(model_profile(), spec(replicas=2), gpus, [])] == [
        {"a": 24},
        {"b": 24},
    ]


@pytest.mark.parametrize(
    "given", ["0-9@b, 10-23", [[10, 24], {"layers": range(10), "node": "b"}], ["10-23", "0 - 9@b/CPU"]]
)
def test_a_cut_that_is_written_out_is_kept(given):
    shards = plan(model_profile(), spec(shards=given), [offer("a", 9), offer("b", 9, speed=5), offer("c", 9, 2)]).shards
    assert [(shard.node, shard.first_layer, shard.end_layer) for shard in shards] == [("b", 0, 10), ("c", 10, 24)]


@given(st.text("0123456789-@+/:abcud ", max_size=20))
def test_any_text_is_a_shard_that_prints_as_itself_or_a_clear_error(text):
    try:
        cut = Cut.parse(text)
    except ValueError:
        return
    assert Cut.parse(str(cut)) == cut and 0 <= cut.first < cut.end


def test_a_cutter_is_checked_like_a_list_of_shards(monkeypatch):
    hosts = [offer("a", 9), offer("b", 9)]
    monkeypatch.setattr(shapes, "find_cutter", lambda _: lambda model, _: [range(5), range(5, len(model.layers))])
    assert list(layout(plan(model_profile(), spec(cutter="mine"), hosts)).values()) == [5, 19]
    for cutter, message in ((lambda *_: [range(5), range(4, 24)], "overlap"), (lambda *_: 1 / 0, "ZeroDivisionError")):
        monkeypatch.setattr(shapes, "find_cutter", lambda _, cutter=cutter: cutter)
        with pytest.raises(InvalidRequest, match=f"the cutter mine failed: .*{message}"):
            plan(model_profile(), spec(cutter="mine"), hosts)


@pytest.mark.parametrize(
    ("policy", "nodes"), [("memory", "b"), ("compute", "cd"), ("load", "ef"), ("round-robin", "ab"), ("locality", "df")]
)
def test_a_policy_takes_devices_in_its_order_until_the_model_fits(policy, nodes):
    near = Path(host="h", latency=1e-5, bandwidth=1e9)
    hosts = [offer("a", 2, load=0.5), offer("b", 9, load=0.5), offer("c", 2, 3, load=0.5, shards=1)]
    hosts += [offer("d", 2, 2, load=0.5, shards=1, paths={"f": near}), offer("e", 2, shards=1), offer("f", 2, shards=2)]
    assert "".join(layout(plan(model_profile(), spec(placement=policy), hosts))) == nodes


def test_deployments_spread_over_equal_hosts():
    hosts = [offer("a", 9), offer("b", 9)]
    first = plan(model_profile(), spec(), hosts)
    assert layout(plan(model_profile(), spec(), remaining(hosts, first))).keys() != layout(first).keys()


def test_a_preferred_kind_is_used_if_it_fits_and_a_gpu_without_bfloat16_computes_in_float32():
    gpu = offer("g", 9, 20, "cuda:0", dtypes=["float32", "float16"])
    assert layout(*place_replicas(model_profile(), spec(prefer_device="cpu"), [offer("a", 9), gpu], [])) == {"a": 24}
    [shard] = place_replicas(model_profile(), spec(prefer_device="cpu"), [offer("a", 0.1), gpu], [])[0].shards
    assert (shard.node, shard.dtype) == ("g", "float32")


def test_nccl_is_the_default_only_between_the_gpus_of_one_host():
    groups = [[("a", "cuda:0"), other] for other in (("a", "cuda:1"), ("b", "cuda:0"), ("a", "cpu"))]
    assert [transport(spec(), places) for places in groups] == ["nccl", "link", "link"]


def test_quantising_and_streaming_fit_what_does_not_fit_otherwise():
    hosts = [offer("a", 1.2, disk_bytes=9 * GIB, disk_bandwidth=1e9)]
    with pytest.raises(DoesNotFit, match="--quantize or --loading streaming"):
        plan(model_profile(), spec(), hosts)
    assert plan(model_profile(), spec(quantize="int4"), hosts).shards[0].paged_bytes == 0
    [shard] = plan(model_profile(), spec(loading="streaming"), hosts).shards
    assert shard.memory_bytes <= 1.2 * GIB < shard.paged_bytes < 2 * GIB
    with pytest.raises(DoesNotFit, match="free some disk"):
        plan(model_profile(), spec(loading="streaming"), [dataclasses.replace(hosts[0], disk_bytes=GIB)])


def test_the_planner_is_within_two_percent_of_brute_force():
    found = [each for seed in range(60) if (each := excess(seed, range(2, 6)))] + [excess(seed, [6]) for seed in (1, 2)]
    assert len(found) > 50 and max(found) <= 1.02


@pytest.mark.parametrize("hosts", [1, 2, 4, 5, 8, 16])
def test_adding_a_slow_host_or_one_behind_a_slow_link_never_makes_the_plan_slower(hosts):
    slow = Path(host="h", latency=0.03, bandwidth=1e6)
    for seed in range(4):
        profile, wanted, offers = random_case(seed, [hosts])
        remote = offer("remote", 99, speed=6, paths={each.node_id: slow for each in offers})
        before = planned_seconds(profile, wanted, offers)
        assert all(
            planned_seconds(profile, wanted, [each, *offers]) <= before for each in (offer("s", 99, 0.01), remote)
        )


@pytest.mark.parametrize("goal", ["latency", "throughput"])
def test_a_model_of_405b_parameters_is_placed_on_64_unequal_hosts(goal):
    profile, hosts = (
        model_profile(126, 1, 3_187_000_000, heads=8, parts=1664),
        random_cluster(random.Random(0), 64, 9e11),
    )
    assert planned_seconds(profile, spec(goal=goal), hosts) < planned_seconds(
        profile, spec(placement="memory", goal=goal), hosts
    )


def test_a_large_cluster_uses_its_fast_hosts():
    offers = [offer(f"h{at}", 2 + at % 3, speed=10 if at < 8 else 1) for at in range(64)]
    assert set(layout(plan(model_profile(126), spec(), offers))) <= {f"h{at}" for at in range(8)}


def test_caches_do_not_grow_at_the_cost_of_a_replica():
    least = plan(model_profile(), spec(kv_tokens=1024), [offer("a", 9)]).shards[0].memory_bytes / GIB
    assert len(place_replicas(model_profile(), spec(replicas=3), [offer("a", 3.01 * least)], [])) == 3
    with pytest.raises(DoesNotFit, match="3 of 4 replicas fit"):
        place_replicas(model_profile(), spec(replicas=4), [offer("a", 3.01 * least)], [])


@pytest.mark.parametrize("options", [{"goal": "throughput"}, {}, {"prefer_device": "cuda"}])
@pytest.mark.parametrize("others", [[], [offer("slow", 99, 0.1)]])
def test_two_replicas_take_a_gpu_each_rather_than_both_or_a_very_slow_host(options, others):
    hosts = [offer("a", 9, 20, "cuda:0"), offer("a", 9, 20, "cuda:1"), *others]
    placed = place_replicas(model_profile(heads=4), spec(replicas=2, **options), hosts, [])
    assert sorted(shard.device for each in placed for shard in each.shards) == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize("options", [{}, {"stages": 1}, {"stages": 2, "max_hosts": 1}])
def test_a_policy_passes_over_a_device_that_is_in_the_way(options):
    hosts = [offer("a", 0.05 + 1.5 * len(options), speed=9), offer("b", 9), offer("b", 9, device="cuda:0")]
    assert layout(plan(model_profile(), spec(placement="compute", **options), hosts)).keys() == {"b"}


@pytest.mark.parametrize(("gibibytes", "device"), [(9, "cuda:0"), (1, "cpu")])
def test_a_shard_that_names_only_its_worker_gets_the_fastest_device_with_room(gibibytes, device):
    hosts = [offer("a", 64), offer("a", gibibytes, 20, "cuda:0")]
    assert plan(model_profile(), spec(shards="0-23@a"), hosts).shards[0].device == device
