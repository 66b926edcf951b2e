"""`doctor` and `logs`: what is wrong shows on the caller's machine, with what to do about it."""

import json
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorherd import Client, LocalCluster, TensorherdError
from tensorherd.examination import examine, graphics
from tensorherd.findings import CHECKS, judge_disk, judge_driver, least_skew
from tensorherd.v1.diagnosis_pb2 import Graphics, HostReport
from tests.support.command import run, succeeds
from tests.support.network import Network
from tests.support.processes import patched, shard_processes
from tests.support.waiting import node_states, shards, wait_for


def wrong(findings):
    return {(each.check, each.level): f"{each.message} {each.remedy}" for each in findings if each.level != "ok"}


def test_a_sound_cluster_passes_every_check(cluster):
    findings = json.loads(succeeds("doctor", "--json", token=cluster.token))
    assert list(dict.fromkeys(each["check"] for each in findings)) == list(CHECKS)
    assert {each["level"] for each in findings if each["check"] not in ("disks", "drivers")} == {"ok"}
    assert "are open (6 tried)" in findings[0]["message"]


def test_without_a_coordinator_this_machine_is_checked_and_the_exit_says_failure(tmp_path):
    done = run("doctor", env={"XDG_CONFIG_HOME": str(tmp_path)})
    assert done.returncode == 1
    assert all(words in done.stdout for words in ("failure", "tensorherd login", "disks", "drivers"))


def test_a_wrong_clock_release_protocol_or_disk_and_an_absent_worker_are_each_named_with_a_remedy(tmp_path):
    workers = {
        "early": {"launcher": patched(tmp_path / "a", "import time; time.time = lambda: time.time_ns() / 1e9 + 90.5")},
        "newer": {"launcher": patched(tmp_path / "b", "release.VERSION = '9.0.0'")},
        "greedy": {"disk": "4000TB"},
        "gone": {},
        "ancient": {},
    }
    listed = [{"name": name, **own} for name, own in workers.items()]
    with LocalCluster(listed, role=["store"]) as local, Client(local.token) as client:
        local.workers["gone"].stop()
        (ancient := local.workers["ancient"]).stop()
        ancient.launcher = patched(tmp_path / "c", "release.USER_AGENT = 'tensorherd/0.0.1 tensorherd-protocol/0'")
        ancient.start()
        wait_for(lambda: "(protocol 0); upgrade the caller; trying again" in ancient.log.read_text())
        assert node_states(client)["ancient"] != "available"
        found = wrong(client.doctor())
    assert "the clock of early is 90 s ahead of the coordinator's Run `timedatectl" in found["clocks", "warning"]
    assert "9.0.0 on newer Install one version" in found["versions", "warning"]
    assert "ancient is refused: the coordinator runs tensorherd" in found["versions", "failure"]
    assert "lower its --disk" in found["disks", "warning"]
    assert "gone is not connected" in found["reachability", "failure"]


@pytest.mark.long
@pytest.mark.namespaces
def test_a_firewall_that_lets_only_the_agents_port_through_is_found():
    with Network(3) as network:
        workers = [{"name": name, "launcher": network.launcher(host)} for host, name in enumerate("abc", 1)]
        listening = {"listen": f"{network.address(0)}:0"}
        with LocalCluster(workers, coordinator=listening, listen="0.0.0.0", role=["store"]) as local:
            rule = f"ip saddr {network.address(1)} tcp dport 7452-7474 drop"
            rules = f"table ip cut {{\nchain in {{ type filter hook input priority 0; {rule}; }}\n}}"
            subprocess.run([*network.launcher(2), "nft", "-f", "-"], input=rules, text=True, check=True)
            done = run("doctor", token=local.token)
            assert (done.returncode, done.stdout.count("cannot reach")) == (1, 1)
            assert f"a cannot reach b at {network.address(2)} on ports 7451-7474 (timed out)" in done.stdout
            assert "Open TCP 7451-7474 on b" in done.stdout
            network.heal(2)
            succeeds("doctor", token=local.token)


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (Graphics(driver_error="NVML Shared Library Not Found"), None),
        (Graphics(cards=1, driver_error="Driver Not Loaded"), "Install NVIDIA's driver"),
        (Graphics(cards=1, gpus=1, driver_cuda="13.0"), "Install a CUDA build of torch"),
        (Graphics(cards=2, gpus=2, driver_cuda="12.8", torch_cuda="13.0"), "a torch built for CUDA 12"),
        (Graphics(cards=1, gpus=1, driver_cuda="12.2", torch_cuda="12.8"), None),
        (Graphics(cards=1, gpus=1, driver_cuda="13.0", torch_cuda="13.0", lacks_compiler=True), "Install gcc"),
        (Graphics(lacks_compiler=True), None),
    ],
)
def test_a_gpu_that_torch_could_not_use_is_explained(found, words):
    assert [words in each.remedy for each in judge_driver("b", found)] == [True] * bool(words)


def test_nvidias_cards_are_counted_on_the_bus_without_their_sound_devices(tmp_path):
    for at, (vendor, kind) in enumerate([("0x10de", "0x030200"), ("0x10de", "0x040300"), ("0x8086", "0x030000")]):
        (device := tmp_path / str(at)).mkdir()
        (device / "vendor").write_text(vendor + "\n")
        (device / "class").write_text(kind + "\n")
    assert graphics(tmp_path).cards == 1


def test_a_disk_that_is_nearly_full_or_gone_is_reported(tmp_path):
    assert [each.level for each in judge_disk("b", HostReport(disk_free=2**20))] == ["warning"]
    assert [each.level for each in judge_disk("b", examine(tmp_path / "gone", computes=False))] == ["failure"]


@given(st.floats(-1e6, 1e6), st.floats(0, 100), st.floats(0, 100))
def test_a_slow_call_is_never_taken_for_a_skew(ahead, there, back):
    least = least_skew(1e9 + there + ahead, (1e9, 1e9 + there + back))
    assert abs(ahead) - there - back - 1e-3 <= abs(least) <= abs(ahead) + 1e-3


@pytest.mark.skipif(sys.platform != "linux", reason="finds the shard among the warm process's children")
def test_the_last_lines_of_a_crashed_shard_reach_the_caller_even_after_it_is_undeployed(client, cluster):
    model = client.deploy("share:llama", name="crashing", stages=1, recovery="manual")
    worker = cluster.workers[node := shards(model)[0].node]
    [process] = shard_processes(worker)
    process.send_signal(signal.SIGSEGV)
    assert "`tensorherd logs`" in wait_for(
        lambda: client.status().deployment("crashing").reason.partition("SIGSEGV")[2]
    )
    assert "tensorherd logs crashing" in wrong(client.doctor())["deployments", "failure"]
    model.undeploy()
    shown = succeeds("logs", "crashing", token=cluster.token)
    assert f"{node}, layers 0-3 of crashing on cpu: the process that runs the model was killed by SIGSEGV" in shown
    assert "Segmentation fault" in shown
    assert "shard/process.py" in shown
    assert "Segmentation fault" in worker.log.read_text()
    with pytest.raises(TensorherdError, match="scope operator"):
        Client(client.create_token("curious", "monitor")).failures()
