"""The store when workers, publishers and disks fail. Workers that only store start in a moment."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from tensorherd import Client, DoesNotFit, LocalCluster, Unavailable
from tensorherd.store.chunks import Chunk
from tests.support.models import greedy, tiny_model
from tests.support.waiting import answers, node_states, wait_for
from tests.support.weights import bits, chunk_files, copies_held, counted, random_weights, size_of

QUICK = {"repair_delay": 0.3, "collect_delay": 0.4, "audit_interval": 0.3, "resume_window": 60, "connect_timeout": 2}
NOWHERE = ["env", "HF_HUB_OFFLINE=1"]


@contextlib.contextmanager
def storing(workers, **settings):
    coordinator = {"heartbeat_interval": 0.5, "failure_timeout": 2}
    with (
        LocalCluster(workers, coordinator=coordinator, **{"role": "store", **QUICK, **settings}) as cluster,
        Client(cluster.token, disk=0, timeout=3) as client,
    ):
        yield cluster, client


def once(action):
    """A progress callback that acts on its first call."""
    pending = [action]
    return lambda *_: pending and pending.pop()()


@pytest.mark.parametrize("fault", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)])
def test_a_holder_is_lost_in_mid_transfer_and_its_copies_are_rebuilt(fault):
    with storing(3) as (cluster, client):
        client.weights.publish("w", weights := random_weights(96))
        first, second, third = cluster.workers.values()
        assert bits(client.weights.load("herd:w", progress=once(lambda: first.process.send_signal(fault)))) == bits(
            weights
        )
        assert client.weights.stats().client["failed_transfers"] > 0
        first.process.kill()
        wait_for(lambda: len(chunk_files(second, "copies")) == len(chunk_files(third, "copies")) > 48)
        wait_for(lambda: copies_held(client, "w") == 2)
        second.process.kill()
        assert bits(client.weights.load("herd:w")) == bits(weights)


def test_a_home_is_killed_during_a_write_and_the_write_still_ends_whole():
    with storing(3) as (cluster, client):
        weights, victim = random_weights(48), cluster.workers["worker-2"]
        client.weights.publish("w", weights, progress=once(victim.process.kill))
        assert (victim.process.wait(1), copies_held(client, "w")) == (-signal.SIGKILL, 2)
        assert bits(client.weights.load("herd:w")) == bits(weights)


def test_a_killed_publisher_shows_nothing_and_its_next_try_resumes(tmp_path):
    save_file(weights := random_weights(64), tmp_path / "model.safetensors")
    script = (
        "import os, sys, tensorherd; tensorherd.Client(disk=0).weights.publish("
        "'w', sys.argv[1], progress=lambda done, total: done > total / 2 and os.kill(os.getpid(), 9))"
    )
    with storing(2) as (cluster, client):
        killed = subprocess.run(
            [sys.executable, "-c", script, tmp_path], env=os.environ | {"TENSORHERD_TOKEN": cluster.token}
        )
        assert (killed.returncode, client.weights.list()) == (-signal.SIGKILL, [])
        assert client.weights.publish("w", tmp_path) == 1
        assert client.weights.stats().client["published_bytes"] < size_of(weights) / 2
        assert bits(client.weights.load("herd:w")) == bits(weights)


@pytest.mark.long
def test_an_interrupted_prefetch_resumes():
    with storing(1) as (cluster, client):
        client.weights.publish("w", weights := random_weights(256))
        receiver = cluster.add_worker(repair_delay="1h")
        with ThreadPoolExecutor() as pool, pytest.raises(Unavailable, match="worker-2"):
            fetching = pool.submit(client.weights.prefetch, "herd:w", ["worker-2"])
            wait_for(lambda: len(chunk_files(receiver)) > 20)
            receiver.process.kill()
            fetching.result()
        receiver.stop()
        receiver.start()
        wait_for(lambda: node_states(client)["worker-2"] == "available")
        client.weights.prefetch("herd:w", ["worker-2"])
        counts = client.weights.stats().nodes["worker-2"]
        assert counts["hits"] >= 20 and counts["cache_bytes"] + counts["peer_bytes"] == size_of(weights)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


def swap_in_a_sound_chunk(path):
    path.write_bytes(Chunk.of(os.urandom(2**21), "bfloat16").packed)


@pytest.mark.parametrize("damage", [flip_a_bit, swap_in_a_sound_chunk, os.unlink])
def test_damage_on_one_disk_is_never_served_and_is_mended(damage):
    with storing(2) as (cluster, client):
        client.weights.publish("w", weights := random_weights(12))
        sound = {path: path.read_bytes() for path in chunk_files(cluster.workers["worker-1"], "copies")}
        for path in sound:
            damage(path)
        assert bits(client.weights.load("herd:w")) == bits(weights)
        wait_for(lambda: all(path.exists() and path.read_bytes() == data for path, data in sound.items()))


def test_a_chunk_that_is_damaged_everywhere_is_an_error_and_is_shown():
    with storing(1) as (cluster, client):
        client.weights.publish("w", random_weights(3))
        flip_a_bit(max(chunk_files(cluster.workers["worker-1"]), key=lambda path: path.stat().st_size))
        with pytest.raises(Unavailable, match=r"cannot fetch w\d of herd:w@1"):
            client.weights.load("herd:w")
        assert "no connected worker has it" in wait_for(lambda: client.weights.list()[0].problem)


def test_a_full_worker_is_passed_over_and_a_full_cluster_refuses_and_loses_nothing():
    with storing([{"disk": "2MiB"}, {"disk": "20MiB"}, {"disk": "20MiB"}]) as (cluster, client):
        client.weights.publish("fits", weights := random_weights(18), ack="all")
        with pytest.raises(DoesNotFit, match=r"worker-\d.*--disk of .* is full"):
            client.weights.publish("too-much", random_weights(18, seed=1))
        with pytest.raises(DoesNotFit, match="worker-1"):
            client.weights.prefetch("herd:fits", ["worker-1"])
        assert [(each.name, each.copies_held) for each in client.weights.list()] == [("herd:fits", 2)]
        assert bits(client.weights.load("herd:fits")) == bits(weights)
        for worker, budget in zip(cluster.workers.values(), (2, 20, 20), strict=True):
            assert counted(client, "disk_bytes")[worker.dir.name] <= budget * 2**20


@pytest.mark.namespaces
def test_a_disk_that_really_fills_refuses_the_write_and_recovers(tmp_path):
    (chunks := tmp_path / "worker-1/chunks").mkdir(parents=True)
    mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"', str(chunks)]
    with storing([{"launcher": mount, "disk": "1GiB"}], dir=tmp_path) as (_, client):
        client.weights.publish("first", first := random_weights(3))
        with pytest.raises(DoesNotFit, match="No space left"):
            client.weights.publish("large", random_weights(24, seed=1))
        client.weights.publish("second", second := random_weights(3, seed=2))
        assert [bits(client.weights.load(f"herd:{name}")) for name in ("first", "second")] == [
            bits(first),
            bits(second),
        ]


def test_collection_frees_what_was_dropped_and_never_what_a_racing_write_needs():
    with storing(2, collect_delay=0.02, resume_window=0.02) as (cluster, client):
        weights = random_weights(6)
        for turn in range(12):
            # Each write finds its chunks already there, unreferenced and about to be collected.
            client.weights.publish("w", weights, progress=once(lambda turn=turn: time.sleep(0.01 * turn)))
            assert bits(client.weights.load("herd:w")) == bits(weights)
            client.weights.remove("herd:w")
        wait_for(lambda: not any(chunk_files(worker) for worker in cluster.workers.values()))


def test_a_version_outlives_a_restart_of_everything_and_a_newcomer_takes_its_share(tmp_path):
    with storing(2, dir=tmp_path) as (cluster, client):
        client.weights.publish("w", weights := random_weights(24))
        for daemon in (cluster.coordinator, *cluster.workers.values()):
            daemon.process.kill()
    with storing(3, dir=tmp_path) as (cluster, client):
        assert bits(client.weights.load("herd:w@1")) == bits(weights)
        wait_for(lambda: chunk_files(cluster.workers["worker-3"], "copies")[2:])
        # 15 chunks twice, and the manifest on each.
        wait_for(lambda: sum(len(chunk_files(each, "copies")) for each in cluster.workers.values()) == 2 * 15 + 3)


@pytest.mark.long
def test_the_cache_keeps_to_its_budget_and_ages(tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        save_file(random_weights(12, seed), tmp_path / name / "model.safetensors")
    with storing(1, share=tmp_path, disk="12MiB", eviction="age", cache_age=3) as (_, client):
        for name in "aba":
            assert bits(client.weights.load(f"share:{name}")) == bits(load_file(tmp_path / name / "model.safetensors"))
        counts = client.weights.stats().total
        assert counts["evictions"] > 0 and 8 * 2**20 < counts["disk_bytes"] <= 12 * 2**20
        wait_for(lambda: client.weights.stats().total["disk_bytes"] < 2**16)


def test_the_cluster_takes_each_byte_from_the_hub_once_also_for_a_worker_without_it(hub, tmp_path, monkeypatch):
    save_file(weights := random_weights(48), tmp_path / "model.safetensors")
    hub.add("org/m", tmp_path)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    with storing([{}, {}, {}, {"launcher": NOWHERE}]) as (_, client):
        client.weights.prefetch("org/m")
        assert bits(client.weights.load("org/m")) == bits(weights)
        assert size_of(weights) < hub.served < size_of(weights) + 1000
        taken = counted(client, "origin_bytes")
        assert (sum(taken.values()), taken["worker-4"]) == (size_of(weights), 0)
        assert min(counted(client, "disk_bytes").values()) > 0.6 * size_of(weights)


@pytest.mark.long
def test_a_cached_model_deploys_offline_and_the_caller_supplies_one_that_is_not(hub, tmp_path, monkeypatch):
    for seed, name in enumerate(("cached", "new")):
        tiny_model("llama", seed).save_pretrained(tmp_path / name)
        hub.add(f"org/{name}", tmp_path / name)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    with storing(1, role="serve,store") as (cluster, client):
        client.weights.prefetch("org/cached")
        worker = cluster.workers["worker-1"]
        worker.stop()
        worker.launcher, hub.served = NOWHERE, 0
        worker.start()
        wait_for(lambda: answers(client).nodes[0].state == "available")
        for name in ("cached", "new"):
            assert not hub.served
            out = client.deploy(f"org/{name}").generate([5, 6], max_tokens=5, ignore_eos=True)
            assert out.token_ids == greedy(tmp_path / name, [5, 6], 5)[0]
        assert client.status().deployment("new").model == "herd:deploy-new@1"


@pytest.mark.long
def test_workers_that_fetch_together_spare_the_holder():
    with storing(1, audit_interval="1h") as (cluster, client):
        client.weights.publish("w", weights := random_weights(48))
        for _ in range(3):
            cluster.add_worker(repair_delay="1h")
        holder = psutil.Process(cluster.workers["worker-1"].process.pid)
        before = holder.io_counters().read_chars
        client.weights.prefetch("herd:w", ["worker-2", "worker-3", "worker-4"])
        assert holder.io_counters().read_chars - before < 1.5 * 0.67 * size_of(weights)
        assert list(counted(client, "peer_bytes").values()) == [0, *[size_of(weights)] * 3]


def test_a_write_is_not_acknowledged_on_top_of_damaged_copies():
    with storing(2, audit_interval="1h", repair_delay="1h") as (cluster, client):
        client.weights.publish("old", weights := random_weights(60))
        for path in chunk_files(cluster.workers["worker-2"], "copies"):
            flip_a_bit(path)
        client.weights.publish("new", weights, ack="all")
        cluster.workers["worker-1"].stop()
        assert bits(client.weights.load("herd:new")) == bits(weights)


def test_a_dropped_version_gives_its_room_to_the_next_at_once_even_beside_a_lost_one():
    with storing(1, disk="20MiB", collect_delay=60, audit_interval=60) as (cluster, client):
        client.weights.publish("lost", random_weights(1))
        cluster.workers.pop("worker-1").stop()
        cluster.add_worker(name="new", wait=False)
        wait_for(lambda: node_states(client).get("new") == "available")
        for seed in range(5):
            assert client.weights.publish("w", random_weights(12, seed), keep=1) == seed + 1
