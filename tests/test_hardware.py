import math

import pytest

from tensorherd import ConfigError
from tensorherd.settings import WorkerSettings
from tensorherd.v1.node_pb2 import Device
from tensorherd.worker.cgroups import Cgroups
from tensorherd.worker.engine.speed import measure
from tensorherd.worker.hardware import Hardware, host_memory

VERSION_2 = {
    "proc/self/cgroup": "0::/system.slice/w.service\n",
    "sys/fs/cgroup/system.slice/cpu.max": "150000 100000",
    "sys/fs/cgroup/system.slice/w.service/cpu.max": "max 100000",
    "sys/fs/cgroup/system.slice/memory.max": "max",
    "sys/fs/cgroup/system.slice/w.service/memory.max": "1000",
    "sys/fs/cgroup/system.slice/w.service/memory.current": "700",
    "sys/fs/cgroup/system.slice/w.service/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
}
VERSION_1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "150000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1_IN_A_CONTAINER])
def test_a_cgroups_limits_are_found(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (Cgroups(tmp_path).cores(), list(Cgroups(tmp_path).memory())) == (1.5, [(1000, 500)])


def test_without_cgroups_there_are_no_limits(tmp_path):
    assert (Cgroups(tmp_path).cores(), list(Cgroups(tmp_path).memory())) == (math.inf, [])


def test_the_budget_never_exceeds_the_device():
    for memory, expected in (("1GiB", 2**30), ("900TiB", host_memory()[0])):
        [cpu] = Hardware([Device(name="cpu")], WorkerSettings.parse({"memory": memory})).devices()
        assert cpu.memory_bytes == expected


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ConfigError, match="no device cuda:63"):
        measure(["cuda:63"])


def test_only_a_lasting_lack_of_cpu_time_slows_a_device(monkeypatch):
    hardware, shares = Hardware([Device(name="cpu", bandwidth=9, flops=90)], WorkerSettings.parse({"threads": 1})), []
    monkeypatch.setattr(Cgroups, "cores", lambda _: math.inf)
    for sample in (0.3, 0.7, 0.31, 1 / 3, 0.3, 0.32, 0.9):
        monkeypatch.setattr("tensorherd.worker.hardware._spun_share", lambda _, sample=sample: sample)
        hardware.sample_share()
        shares.append(round(hardware.devices()[0].flops))
    assert shares == [90, 90, 90, 90, 30, 30, 90]
