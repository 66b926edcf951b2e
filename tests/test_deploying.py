"""Deployments that cannot be made leave the cluster as it was."""

import contextlib
import json
import shutil
import subprocess

import pytest

from tensorherd import (
    AlreadyExists,
    BadData,
    Client,
    DoesNotFit,
    InvalidRequest,
    LocalCluster,
    NotFound,
    Unavailable,
    UnsupportedModel,
)
from tests.support.hub import Hub
from tests.support.models import greedy, random_prompts, tiny_model
from tests.support.network import Network
from tests.support.processes import shard_processes
from tests.support.waiting import shards, wait_for


def planned(client):
    status = client.status()
    return [each.name for each in status.deployments], [dict(node.planned_bytes) for node in status.nodes]


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        ("share:lama", {}, NotFound, "did you mean 'llama'"),
        ("share:../llama", {}, InvalidRequest, "inside the --share directory"),
        ("not a model", {}, InvalidRequest, "org/name"),
        ("share:llama", {"kv_tokens": 2**30}, DoesNotFit, "short. Add a worker"),
        ("share:llama", {"stages": 4}, DoesNotFit, "each of 4 stages"),
        ("share:llama", {"nodes": ["worker-9"]}, NotFound, "no worker is named 'worker-9'"),
        ("share:llama", {"stagse": 2}, InvalidRequest, "did you mean 'stages'"),
        ("share:llama", {"compression": "rar"}, InvalidRequest, "no codec"),
    ],
)
def test_a_refused_deployment_leaves_nothing(client, model, options, error, message):
    before = planned(client)
    with pytest.raises(error, match=message):
        client.deploy(model, **options)
    assert planned(client) == before


def test_a_model_that_is_not_proved_is_refused(client, share):
    tiny_model("llama", is_causal=False).save_pretrained(share / "acausal")
    with pytest.raises(UnsupportedModel, match="share:acausal is refused"):
        client.deploy("share:acausal")


def test_a_shard_that_cannot_load_fails_the_deployment(client, share):
    folder, before = shutil.copytree(share / "llama", share / "broken"), planned(client)
    (folder / "generation_config.json").write_text(json.dumps({"top_p": 7}))
    with pytest.raises(BadData, match=r"layers 0-\d on worker-\d: generation_config.json"):
        client.deploy("share:broken", stages=2)
    assert planned(client) == before


def test_deploying_again_changes_nothing_and_other_options_are_refused(client):
    model = client.deploy("share:llama", nodes=["worker-2"])
    assert [shard.node for shard in shards(client.deploy("share:llama", nodes=["worker-2"]))] == ["worker-2"]
    with pytest.raises(AlreadyExists):
        client.deploy("share:qwen2", name="llama")
    model.undeploy()
    with pytest.raises(NotFound):
        model.generate([1])


@pytest.mark.namespaces
@pytest.mark.long
def test_a_model_runs_across_namespaces_and_a_closed_pair_is_named(share, monkeypatch, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="200KB")
    with Network(2) as network, contextlib.closing(Hub(network.address(0))) as hub:
        commit, hub.token = hub.add("org/private", tmp_path), "hf_secret"
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", hub.token)
        workers = [{"name": name, "launcher": network.launcher(host)} for host, name in ((1, "b"), (2, "c"))]
        options = {"coordinator": {"listen": f"{network.address(0)}:0"}, "listen": "0.0.0.0", "connect_timeout": 2}
        with LocalCluster(workers, **options) as cluster, Client(cluster.token) as client:
            assert [node.address for node in client.status().nodes] == [f"{network.address(at)}:7451" for at in (1, 2)]
            with pytest.raises(NotFound, match="org/absent is not on the Hub"):
                client.deploy("org/absent")
            network.partition(1, 2)
            with pytest.raises(Unavailable, match=r"(b cannot reach c|c cannot reach b) at [\d.]+:745[12]"):
                client.deploy("org/private", stages=2)
            assert not client.status().deployments

            network.heal(1)
            for host in (1, 2):
                network.shape(host, 10)
            model = client.deploy("org/private", stages=2)
            prompt = random_prompts([250])[0]
            assert model.generate(prompt, max_tokens=8, ignore_eos=True).token_ids == greedy(tmp_path, prompt, 8)[0]
            assert client.status().deployment("private").revision == commit
            # On a link this slow, `auto` compresses.
            wait_for(lambda: 0 < (traffic := shards(model)[0].traffic).wire_bytes < 0.9 * traffic.raw_bytes)
            assert not any(hub.token in daemon.log.read_text() for daemon in cluster.workers.values())


@pytest.mark.namespaces
@pytest.mark.long
def test_a_pair_uses_its_fastest_addresses_and_the_others_when_those_fail(share):
    with Network(2) as slow, Network(0, block=19) as fast:
        for host in (1, 2):
            slow.attach(host, fast)
            slow.shape(host, 20)
        workers = [{"name": name, "launcher": slow.launcher(host)} for host, name in ((1, "b"), (2, "c"))]
        options = {"coordinator": {"listen": f"{slow.address(0)}:0"}, "connect_timeout": 2, "keepalive": 1}
        with (
            LocalCluster(workers, listen="0.0.0.0", share=share, **options) as cluster,
            Client(cluster.token) as client,
        ):

            def path():
                return client.status().nodes[0].paths["c"]

            wait_for(lambda: path().host == fast.address(2))
            model, prompt = client.deploy("share:llama", stages=2), random_prompts([20])[0]
            [process] = shard_processes(cluster.workers["b"])
            sockets = subprocess.check_output([*slow.launcher(1), "ss", "-tnp"], text=True).splitlines()
            assert any(f"pid={process.pid}," in line and f"{fast.address(2)}]:7452" in line for line in sockets)
            subprocess.run([*slow.launcher(2), "ip", "link", "set", "eth1", "down"], check=True)
            assert (
                model.generate(prompt, max_tokens=8, ignore_eos=True).token_ids == greedy(share / "llama", prompt, 8)[0]
            )
            assert (path().host, path().bandwidth * 8) == (slow.address(2), pytest.approx(20e6, rel=0.3))
            assert len(shards(model)) == 2
