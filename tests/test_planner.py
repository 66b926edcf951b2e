import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorherd import DoesNotFit, InvalidRequest
from tensorherd.coordinator.costs import Costs
from tensorherd.coordinator.placement import place_replicas
from tensorherd.coordinator.planner import plan
from tensorherd.specs import DeploymentSpec
from tensorherd.units import parse_size
from tests.support.cores import GIB, model_profile, offer


def spec(**options):
    return DeploymentSpec.parse({"model": "org/m", "max_context": 1024, **options})


def layout(placement):
    return {shard.node: shard.end_layer - shard.first_layer for shard in placement.shards}


def test_a_model_that_fits_on_one_host_stays_on_one():
    assert layout(plan(model_profile(), spec(), [offer("a", 9), offer("b", 2, speed=1.05)])) == {"a": 24}


def test_a_much_faster_host_is_used_although_it_cannot_hold_everything():
    assert layout(plan(model_profile(), spec(), [offer("slow", 9), offer("fast", 2, speed=8)]))["fast"] >= 15


def test_layers_follow_speed_and_the_head_counts():
    assert layout(plan(model_profile(head=0), spec(stages=2), [offer("a", 9, speed=3), offer("b", 9)])) == {
        "a": 18,
        "b": 6,
    }
    assert list(layout(plan(model_profile(head=4), spec(stages=2), [offer("a", 9), offer("b", 9)])).values()) == [
        14,
        10,
    ]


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
        ({"max_context": 10**6}, InvalidRequest, "the most for org/m is 32768"),
    ],
)
def test_an_impossible_request_is_refused_with_the_cause(options, error, message):
    with pytest.raises(error, match=message):
        plan(model_profile(), spec(**options), [offer("a", 9), offer("b", 9)])


def test_a_gpu_holds_sixteen_bit_weights_and_cache():
    [shard] = plan(model_profile(), spec(), [offer("a", 9), offer("g", 9, speed=20, device="cuda:0")]).shards
    assert (shard.node, shard.dtype) == ("g", "bfloat16")


def test_replicas_share_a_device_only_when_they_must():
    placed = place_replicas(model_profile(), spec(replicas=3), [offer("a", 9, speed=2), offer("b", 9)], [])
    assert [layout(each) for each in placed] == [{"a": 24}, {"b": 24}, {"a": 24}]


hosts = st.lists(st.tuples(st.floats(0.1, 1.2), st.floats(0.2, 5)), min_size=1, max_size=3).map(
    lambda drawn: [offer(f"h{at}", free, speed) for at, (free, speed) in enumerate(drawn)]
)


@given(hosts, st.integers(3, 8), st.data())
def test_a_plan_fits_and_no_other_cut_on_its_devices_has_a_faster_slowest_stage(offers, layers, data):
    profile, wanted = model_profile(layers), spec(stages=data.draw(st.integers(1, len(offers))))
    costs = Costs(profile, wanted, on_cpu=True)

    def slowest(order, bounds):
        spans = list(zip(order, itertools.pairwise(bounds), strict=True))
        fits = all(costs.memory(1024)[span] <= each.free_bytes for each, span in spans)
        return max(costs.seconds(each)[span] for each, span in spans) if fits else float("inf")

    cuts = [(0, *inner, layers) for inner in itertools.combinations(range(1, layers), wanted.stages - 1)]
    try:
        shards = plan(profile, wanted, offers).shards
    except DoesNotFit:
        orders = itertools.permutations(offers, wanted.stages)
        assert all(slowest(order, cut) == float("inf") for order in orders for cut in cuts)
        return
    order = [next(each for each in offers if each.node_id == shard.node) for shard in shards]
    assert [shard.first_layer for shard in shards[1:]] == [shard.end_layer for shard in shards[:-1]]
    assert all(shard.memory_bytes <= each.free_bytes for shard, each in zip(shards, order, strict=True))
    assert slowest(order, [0, *(shard.end_layer for shard in shards)]) == min(slowest(order, cut) for cut in cuts)


def test_a_large_cluster_uses_its_fast_hosts():
    offers = [offer(f"h{at}", 2 + at % 3, speed=10 if at < 8 else 1) for at in range(64)]
    assert set(layout(plan(model_profile(126), spec(), offers))) <= {f"h{at}" for at in range(8)}


def test_caches_do_not_grow_at_the_cost_of_a_replica():
    least = plan(model_profile(), spec(kv_tokens=1024), [offer("a", 9)]).shards[0].memory_bytes / GIB
    assert len(place_replicas(model_profile(), spec(replicas=3), [offer("a", 3.01 * least)], [])) == 3
    with pytest.raises(DoesNotFit, match="3 of 4 replicas fit"):
        place_replicas(model_profile(), spec(replicas=4), [offer("a", 3.01 * least)], [])
