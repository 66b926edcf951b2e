"""Daemons that are killed, frozen, restarted and misconfigured."""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.request

import psutil
import pytest

from tensorherd import Client, LocalCluster, Unauthenticated
from tensorherd.worker.identity import IdentityFile
from tests.support.command import TENSORHERD, fails, run
from tests.support.models import greedy
from tests.support.processes import is_gone, shard_processes
from tests.support.waiting import answers, node_states, shards, wait_for

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def own(share):
    """A cluster that may be harmed, with certificates that expire many times over during these tests."""
    settings = {"certificate_ttl": "4s", "http": "127.0.0.1:0", "heartbeat_interval": 0.5, "failure_timeout": 2.5}
    with LocalCluster(workers=2, share=share, coordinator=settings, restart_delay=0.1) as local:
        yield local


@pytest.fixture
def admin(own):
    with Client(own.token) as client:
        wait_for(lambda: list(node_states(client).values()) == ["available"] * 2)
        own.wait_for_workers()
        yield client
        for deployment in client.status().deployments:
            client.undeploy(deployment.name)


def test_state_survives_kill_9_and_no_shard_reloads(own, admin, share):
    model, token = admin.deploy("share:llama", stages=2), admin.create_token("kept", "infer")
    dropped = admin.create_token("dropped", "infer")
    admin.revoke_token("dropped")
    processes = [shard_processes(each) for each in own.workers.values()]
    own.coordinator.process.kill()
    own.coordinator.stop()
    own.coordinator.start()
    wait_for(lambda: own.coordinator.log.read_text().count("listens on") == 2)
    out = Client(token).model(model.name).generate(PROMPT, max_tokens=5, ignore_eos=True)
    assert out.token_ids == greedy(share / "llama", PROMPT, 5)[0]
    assert [shard_processes(each) for each in own.workers.values()] == processes
    with pytest.raises(Unauthenticated, match="revoked"):
        Client(dropped).status()
    wait_for(lambda: answers(admin))


@pytest.mark.long
def test_a_killed_worker_is_offline_at_once_then_failed_and_its_model_moves(own, admin, share):
    model = admin.deploy("share:llama")
    victim = own.workers[name := shards(model)[0].node]
    children = psutil.Process(victim.process.pid).children(recursive=True)
    victim.process.kill()
    assert wait_for(lambda: (state := node_states(admin)[name]) != "available" and state) == "offline"
    wait_for(lambda: node_states(admin)[name] == "failed")
    wait_for(lambda: all(map(is_gone, children)))
    assert model.generate(PROMPT, max_tokens=5, ignore_eos=True).token_ids == greedy(share / "llama", PROMPT, 5)[0]
    assert shards(model)[0].node != name

    # It returns without a token, and with a certificate that has expired.
    wait_for(lambda: time.time() > IdentityFile(victim.dir).credentials().renew_at + 2)
    victim.stop()
    del victim.settings["join"]
    victim.start()
    wait_for(lambda: node_states(admin)[name] == "available")
    assert admin.deploy("share:qwen2", stages=2).generate(PROMPT, max_tokens=1).token_ids


def test_a_frozen_worker_fails_by_silence_and_returns(own, admin):
    frozen, start = own.workers["worker-1"].process, time.monotonic()
    frozen.send_signal(signal.SIGSTOP)
    try:
        assert wait_for(lambda: (state := node_states(admin)["worker-1"]) != "available" and state) == "failed"
        assert time.monotonic() - start > 1.9
    finally:
        frozen.send_signal(signal.SIGCONT)
    wait_for(lambda: node_states(admin)["worker-1"] == "available")


def test_http_answers_probes(own):
    url = re.findall(r"HTTP is on (\S+)", own.coordinator.log.read_text())[-1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert [opener.open(f"{url}/{path}").status for path in ("healthz", "readyz")] == [200, 200]


@pytest.mark.long
def test_a_daemon_that_cannot_start_says_why_and_leaves_the_cluster_as_it_was(own, admin, tmp_path):
    before, joining = node_states(admin), ["worker", "--join", own.token, "--listen", "127.0.0.1:0"]
    quiet = ["--no-login", "--http", "off"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"{busy}: the port is in use" in fails("coordinator", "--dir", tmp_path / "c", "--listen", busy, *quiet)
        assert f"{busy}: the port is in use" in fails(*joining, "--dir", tmp_path / "w", "--listen", busy)
        assert f"{busy}: the port is in use" in fails(
            "coordinator", "--dir", tmp_path / "c", "--listen", "127.0.0.1:0", "--http", busy
        )
    assert "already named worker-1" in fails(*joining, "--dir", tmp_path / "w", "--name", "worker-1")
    assert "in use by another daemon" in fails(*joining, "--dir", own.workers["worker-1"].dir)
    assert "in use by another daemon" in fails("coordinator", "--dir", own.coordinator.dir, *quiet)
    assert "give --join" in fails("worker", "--dir", tmp_path / "w", "--listen", "127.0.0.1:0")
    assert "scope join" in fails(*joining, "--dir", tmp_path / "w", "--join", admin.create_token("narrow", "operator"))
    assert "no device cuda:63" in fails(*joining, "--dir", tmp_path / "w", "--device", "cuda:63")
    (tmp_path / "w.yaml").write_text("shaer: /models")
    assert "did you mean 'share'" in fails("worker", "--config", tmp_path / "w.yaml")
    copy = shutil.copytree(own.workers["worker-1"].dir, tmp_path / "copy")
    assert "is a copy" in fails("worker", "--dir", copy, "--listen", "127.0.0.1:0")
    assert node_states(admin) == before


def test_a_removed_worker_stops_and_its_name_is_free(own, admin):
    worker = own.workers["worker-2"]
    admin.remove_node("worker-2")
    assert worker.process.wait(10) == 1
    assert worker.log.read_text().endswith("removed from the cluster; it may --join again\n")
    worker.stop()
    stays = run("worker", "--dir", worker.dir, "--listen", "127.0.0.1:0", "--join", own.token, "--no-rejoin")
    assert (stays.returncode, "was removed" in stays.stderr) == (78, True)
    worker.settings["join"] = own.token
    worker.start()
    wait_for(lambda: "worker-2" in node_states(admin))


@pytest.mark.parametrize("kind", ["coordinator", pytest.param("worker", marks=pytest.mark.long)])
def test_a_daemon_tells_systemd_that_it_is_ready_alive_and_stopping(own, admin, tmp_path, kind):
    extra = ["--no-login", "--http", "off"] if kind == "coordinator" else ["--join", own.token, "--name", "unit"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path := str(tmp_path / "notify"))
        systemd.settimeout(60)
        command = [TENSORHERD, kind, "--dir", tmp_path / "d", "--listen", "127.0.0.1:0", *extra]
        with subprocess.Popen(command, env=os.environ | {"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "600000"}) as daemon:
            try:
                while systemd.recv(99) != b"READY=1":
                    pass
                assert [systemd.recv(99) for _ in range(2)] == [b"WATCHDOG=1"] * 2
            finally:
                daemon.terminate()
            while systemd.recv(99) != b"STOPPING=1":
                pass
    assert daemon.returncode == 0
    if kind == "worker":
        admin.remove_node("unit")
