"""Several coordinators on a real etcd, and backups."""

import asyncio
import contextlib
import secrets
import shutil
import signal

import pytest

from tensorherd import Client, LocalCluster
from tensorherd.backups import write_backup
from tensorherd.coordinator.etcd import EtcdStorage
from tensorherd.coordinator.storage import Deposed
from tensorherd.local import Daemon
from tensorherd.settings import CoordinatorSettings
from tensorherd.v1.state_pb2 import ClusterRecord
from tests.support.command import fails, succeeds
from tests.support.etcd import Etcd, free_ports
from tests.support.load import Load, answers_to, requests
from tests.support.processes import shard_processes
from tests.support.waiting import node_states, wait_for
from tests.support.weights import bits, chunk_files, random_weights

pytestmark = pytest.mark.skipif(not shutil.which("etcd"), reason="needs etcd")


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as running:
        yield running


@pytest.fixture
def etcd(members, tmp_path):
    """The settings of a cluster of its own in that etcd."""
    return members.settings | {
        "etcd_prefix": f"/{secrets.token_hex(4)}/",
        "leader_ttl": 2,
        "cluster_key": tmp_path / "key",
    }


@contextlib.contextmanager
def standing_by(folder, settings):
    daemon = Daemon(
        "coordinator", folder, {**settings, "listen": f"127.0.0.1:{free_ports(1)[0]}", "http": "off", "login": False}
    )
    daemon.start()
    try:
        yield daemon
    finally:
        daemon.process.kill()
        daemon.stop()


def flags(settings):
    given = {key: ",".join(each) if key == "etcd" else each for key, each in settings.items() if key != "leader_ttl"}
    return [f"--{key.replace('_', '-')}={value}" for key, value in given.items()]


def test_a_leader_whose_lease_has_ended_can_write_nothing(etcd):
    async def scenario():
        old, new = (EtcdStorage(CoordinatorSettings.parse(etcd)) for _ in range(2))
        await old.campaign([])
        await old.write({"a": b"acknowledged"})
        await new.campaign([])  # The old one has not renewed its lease, and does not know that it has lost it.
        with pytest.raises(Deposed):
            await old.write({"a": b"stale", "b": b"stale"})
        found = await new.read()
        await old.close()
        await new.close()
        return found

    assert asyncio.run(scenario()) == {"a": b"acknowledged"}


@pytest.mark.long
def test_a_backup_moves_a_cluster_to_etcd_and_no_chunk_goes_until_an_admin_agrees(etcd, tmp_path):
    quick = {"role": "store", "collect_delay": 0.2, "resume_window": 0.2, "audit_interval": 0.2}
    with LocalCluster(1, **quick) as cluster, Client(cluster.token, disk=0) as client:
        client.weights.publish("saved", saved := random_weights())
        succeeds("backup", file := tmp_path / "backup", token=cluster.token)
        assert (file.stat().st_mode & 0o777, "there already" in fails("backup", file, token=cluster.token)) == (
            0o600,
            True,
        )
        client.weights.publish("later", random_weights(seed=1))
        for _ in range(3):  # The worker sees terms above the backup's.
            cluster.coordinator.stop()
            cluster.coordinator.start()
            wait_for(lambda: node_states(client) == {"worker-1": "available"})
        held = len(chunk_files(worker := cluster.workers["worker-1"]))
        cluster.coordinator.stop()
        assert "already holds a cluster" in fails("restore", file, "--dir", cluster.coordinator.dir)
        (tmp_path / "cut").write_bytes(file.read_bytes()[:-1])
        assert "damaged" in fails("restore", tmp_path / "cut", "--dir", tmp_path / "new")
        succeeds("restore", file, "--dir", tmp_path / "new", *flags(etcd))
        cluster.coordinator.dir = tmp_path / "new"
        cluster.coordinator.settings |= etcd
        cluster.coordinator.start()
        wait_for(lambda: [each.copies_held for each in client.weights.list()] == [1])
        assert bits(client.weights.load("herd:saved")) == bits(saved)
        assert "weights collect" in succeeds("status", token=cluster.token)
        assert len(chunk_files(worker)) == held
        succeeds("weights", "collect", token=cluster.token)
        wait_for(lambda: len(chunk_files(worker)) == held / 2)


def test_answers_go_on_when_a_leader_is_killed_a_leader_is_frozen_and_an_etcd_member_dies(
    members, etcd, share, tmp_path
):
    with (
        LocalCluster(1, coordinator=etcd, share=share, coordinator_timeout=2) as cluster,
        Client(cluster.token) as client,
        standing_by(tmp_path / "second", etcd) as second,
    ):
        first, model, asked = cluster.coordinator, client.deploy("share:llama"), requests(100)
        processes, kept = shard_processes(cluster.workers["worker-1"]), client.create_token("kept", "infer")
        assert "copy cluster.key" in fails(
            "coordinator", "--dir", tmp_path / "third", "--listen", "127.0.0.1:0", "--http=off", *flags(etcd)[:-1]
        )
        with Load(model, asked, answers_to(model, asked)) as load:
            first.process.kill()
            first.stop()
            assert client.status().leader == second.settings["listen"]
            load.wait_for_tokens()
            first.start()
            members.members[0].kill()
            later = client.create_token("later", "infer")
            wait_for(lambda: first.log.read_text().count("standing by") >= 2)
            leader, other = (second, first) if client.status().leader == second.settings["listen"] else (first, second)
            leader.process.send_signal(signal.SIGSTOP)
            assert client.status().leader == other.settings["listen"]
            load.wait_for_tokens()
            leader.process.send_signal(signal.SIGCONT)
            wait_for(lambda: "lease in etcd has ended" in leader.log.read_text())
            load.wait_for_tokens()
        assert [Client(token).identify().name for token in (kept, later)] == ["kept", "later"]
        assert shard_processes(cluster.workers["worker-1"]) == processes
    stored = b"".join(path.read_bytes() for path in members.folder.glob("*/member/*/*"))
    assert b"state/cluster" in stored and b"PRIVATE KEY" not in stored


def test_a_coordinator_waits_for_an_etcd_that_is_not_up_and_a_restore_does_not(tmp_path):
    absent = {"etcd": [f"http://127.0.0.1:{free_ports(1)[0]}"]}
    with standing_by(tmp_path / "early", absent) as early:
        wait_for(lambda: "trying again" in early.log.read_text())
        write_backup(tmp_path / "backup", {"cluster": ClusterRecord(format=1).SerializeToString()})
        assert "etcd does not answer" in fails("restore", tmp_path / "backup", "--dir", tmp_path / "d", *flags(absent))
        assert early.process.poll() is None
