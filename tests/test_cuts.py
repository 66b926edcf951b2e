"""Tensor ranks, written cuts, quantised and lazy deployments, plans and `apply`, on four real workers."""

import functools
import itertools
import json
import time

import pytest

from tensorherd import DoesNotFit, InvalidRequest, LocalCluster, NotFound
from tests.support.cases import mostly_long
from tests.support.command import fails, succeeds
from tests.support.faults import install_plugins, says
from tests.support.load import Load, requests
from tests.support.models import (
    SMOL,
    SMOL_360,
    assert_says_what_transformers_says,
    greedy,
    hub_folder,
    random_prompts,
    save_rounded,
    tiny_model,
)
from tests.support.processes import shard_processes
from tests.support.waiting import node_states, shards, wait_for

SPLITS = {
    "2": {"tensor_parallel": 2, "stages": 1},
    "3": {"tensor_parallel": 3},
    "2x2": {"tensor_parallel": 2, "stages": 2},
}
EXPERTS, PROMPTS = "share:experts", random_prompts([1, 5, 17, 40, 130])


@pytest.fixture(scope="module")
def cluster(share, tmp_path_factory):
    tiny_model("qwen3_moe", num_key_value_heads=3).save_pretrained(share / "experts")
    path = ["env", f"PYTHONPATH={install_plugins(tmp_path_factory.mktemp('plugins'))}"]
    timing = {"heartbeat_interval": 0.25, "offline_timeout": 0.3, "settle_time": "1h", "launcher": path}
    workers = [{"zone": "attic", "label": {"disk": "ssd"}}, {"zone": "attic"}, {"memory": "3GiB"}, {}]
    with LocalCluster(workers, coordinator=timing, share=share) as local:
        yield local


def layout(model):
    return [(shard.node[-1], *shard.layers) for shard in shards(model)]


@pytest.mark.parametrize(
    ("name", "split"),
    mostly_long(itertools.product([EXPERTS, SMOL, SMOL_360], SPLITS), (EXPERTS, "3"), (EXPERTS, "2x2")),
)
def test_tensor_ranks_say_what_transformers_says_and_each_keeps_its_slice(client, share, name, split):
    model, options = client.deploy(name, max_context=256, **SPLITS[split]), SPLITS[split]
    assert_says_what_transformers_says(model, share / "experts" if ":" in name else hub_folder(name), PROMPTS)
    ranks = [(rank, options["tensor_parallel"]) for rank in range(options["tensor_parallel"])]
    assert [(shard.rank, shard.ranks) for shard in shards(model)] == ranks * options.get("stages", 1)
    [whole], [planned] = (client.plan(name, max_context=256, **each).replicas for each in ({"stages": 1}, options))
    assert max(shard.weights_bytes for shard in planned.shards) < 0.75 * whole.shards[0].weights_bytes


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt_oss", {"transport": "gloo", "tensor_parallel": 2}),
        ("qwen3_next", {"shards": "0@worker-4,1-3@worker-1+worker-2"}),
    ],
)
def test_gloo_and_stages_of_unequal_degree_do_too(client, share, kind, options):
    assert_says_what_transformers_says(client.deploy(f"share:{kind}", **options), share / kind, PROMPTS)


def test_cuts_and_policies_are_the_users_own(client):
    model = client.deploy("share:llama", layers_per_shard=3, placement="last-first")
    assert layout(model) == [("4", 0, 3), ("3", 3, 4)]
    model.update(cutter="one-and-the-rest")
    assert layout(model) == [("4", 0, 1), ("1", 1, 4)]


@pytest.mark.parametrize(("bits", "cut"), [("int8", "0-1@worker-1,2-3@worker-2"), ("int4", "0-3@worker-1+worker-2")])
def test_quantised_weights_give_what_transformers_gives_with_them_also_from_the_cache(
    client, share, tmp_path, bits, cut
):
    save_rounded(tmp_path, bits)
    for _ in range(2):
        model = client.deploy("share:llama", quantize=bits, shards=cut)
        assert_says_what_transformers_says(model, tmp_path, PROMPTS)
        model.undeploy()
    assert greedy(tmp_path, PROMPTS[-1], 5) != greedy(share / "llama", PROMPTS[-1], 5)


def test_a_lazy_deployment_loads_for_a_request_and_unloads_when_idle(cluster, client, share):
    def processes():
        return sum(len(shard_processes(each)) for each in cluster.workers.values())

    model = client.deploy("share:llama", loading="lazy", idle_timeout=1, stages=2)
    for _ in range(2):
        wait_for(lambda: not client.status().deployment("llama").replicas and not processes())
        assert_says_what_transformers_says(model, share / "llama", PROMPTS)
        assert processes() == 2
    wait_for(lambda: not processes())
    model.update(loading="eager", idle_timeout=None)
    assert [shard.state for shard in shards(model)] == ["ready"] * 2


def test_a_plan_gives_the_layout_and_each_reason_and_changes_nothing(cluster, client, share):
    shown = succeeds("plan", "share:llama", "--zone", "attic", "--label", "disk=ssd", token=cluster.token)
    assert all(
        each in shown for each in ("tokens/s for one stream", "not in the zone attic", "without the label disk=ssd")
    )
    plan = json.loads(
        succeeds("plan", share / "qwen2", "--stages", 2, "--min-memory", "4GiB", "--json", token=cluster.token)
    )
    assert [shard["layers"][0] > 0 for shard in plan["replicas"][0]["shards"]] == [False, True]
    assert "less than --min-memory" in next(each["reason"] for each in plan["left_out"] if each["node"] == "worker-3")
    assert (client.status().deployments, [each for each in client.weights.list() if each.copies]) == ([], [])
    assert all(path.host and path.bandwidth > 1e6 for node in client.status().nodes for path in node.paths.values())
    with pytest.raises(DoesNotFit, match=r"Left out: worker-1 \(not a cuda device\)"):
        client.deploy("share:llama", require_device="cuda")
    with pytest.raises(NotFound, match="no deployment is named 'lama'"):
        client.deploy("share:llama", colocate=["lama"])


def test_a_plan_says_what_another_host_would_bring(client):
    gpu = {
        "name": "new",
        "devices": [{"name": "cuda:0", "memory": "24GiB", "bandwidth": "900 GB/s", "flops": "70 TFLOPS"}],
    }
    far = {**gpu, "network": {"latency": "40ms", "bandwidth": "20 Mbit/s"}}
    options = {"max_context": 256, "goal": "throughput"}
    [real], [added] = (
        client.plan(SMOL, cluster=each, **options).replicas for each in (None, {"extend": True, "hosts": [gpu]})
    )
    assert (
        "new" in {shard.node for shard in added.shards} and added.batch_tokens_per_second > real.batch_tokens_per_second
    )
    left_out = client.plan(SMOL, cluster={"extend": True, "hosts": [far]}, **options).left_out
    assert all("40.0 ms and 20 Mbit/s" in each.reason for each in left_out) and len(left_out) == 4


def test_applying_a_file_twice_changes_nothing_and_applying_a_change_updates(cluster, client, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "tuned")
    file = tmp_path / "herd.yaml"
    text = (
        "deployments:\n- {name: no, model: tuned, colocate: [007]}\n- name: 007\n  model: share:qwen2\n  Max-Batch: 4\n"
    )
    file.write_text(text + "  labels: {disk: ssd}\n", encoding="utf-8-sig", newline="\r\n")
    assert succeeds("apply", "-f", file, token=cluster.token) == "007 is created.\nno is created.\n"
    assert layout(client.model("no")) == layout(client.model("007")) == [("1", 0, 4)]
    processes, start = shard_processes(cluster.workers["worker-1"]), time.time()
    assert client.apply(file) == {"no": "unchanged", "007": "unchanged"}
    assert (shard_processes(cluster.workers["worker-1"]), says(client, "", start)) == (processes, [])
    file.write_text(text + "  stagse: 2\n")
    assert "herd.yaml, line 6: unknown key 'stagse'; did you mean 'stages'" in fails(
        "apply", "-f", file, token=cluster.token
    )
    file.write_text(text.replace("no,", "new,") + "- {model: share:gemma2, placement: memroy}\n")
    with pytest.raises(InvalidRequest, match="gemma2: no placement is named"):
        client.apply(file)
    assert len(client.status().deployments) == 2
    file.write_text(text)
    assert client.apply(file) == {"no": "unchanged", "007": "updated"}
    assert client.status().to_dict()["deployments"][0]["spec"]["labels"] == {}
    with pytest.raises(InvalidRequest, match="cannot read"):
        client.apply(tmp_path / "absent.yaml")


@pytest.mark.parametrize(
    ("split", "transport"), mostly_long([("2", "gloo"), *itertools.product(SPLITS, ["link"])], ("2x2", "link"))
)
def test_answers_go_on_when_each_rank_crashes_and_when_a_ranks_host_dies(cluster, client, share, split, transport):
    for daemon in (each for each in cluster.workers.values() if each.process.poll() is not None):
        daemon.stop()
        daemon.start()
    wait_for(lambda: set(node_states(client).values()) == {"available"})
    cluster.wait_for_workers()
    model, asked = client.deploy(EXPERTS, transport=transport, **SPLITS[split]), requests(40)[::2]
    answers = [(greedy(share / "experts", prompt, 40)[0], "") for prompt, _ in asked]
    with Load(model, asked, {model.generate([5], max_tokens=1).version: answers}) as load:
        for shard in shards(model)[-2:]:
            [process] = shard_processes(cluster.workers[shard.node])
            process.kill()
            wait_for(functools.partial(says, client, f"on {shard.node} stopped", time.time() - 1))
            load.wait_for_tokens(100)
        cluster.workers[lost := shards(model)[1].node].process.kill()
        wait_for(lambda: lost not in {shard.node for shard in shards(model)})
        load.wait_for_tokens(100)
