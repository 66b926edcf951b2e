"""What this host has, and how much of it is free, found without torch."""

import contextlib
import math
import os

import psutil

from tensorherd.errors import ConfigError
from tensorherd.settings import EVERY_DEVICE, WorkerSettings
from tensorherd.v1.node_pb2 import Device
from tensorherd.worker.cgroups import Cgroups


def usable_cores() -> int:
    """Physical cores, within the process's affinity and its cgroup's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return max(int(min(psutil.cpu_count(logical=False) or os.cpu_count() or 1, allowed, Cgroups().cores())), 1)


def host_memory() -> tuple[int, int]:
    """The total and what is available, within the cgroup's limits."""
    system = psutil.virtual_memory()
    totals, available = zip((system.total, system.available), *Cgroups().memory(), strict=True)
    return min(totals), min(available)


class Hardware:
    def __init__(self, measured: list[Device], settings: WorkerSettings) -> None:
        self._devices = measured
        if strays := settings.memory.keys() - {EVERY_DEVICE, *(device.name for device in measured)}:
            raise ConfigError(f"memory is set for {min(strays)}, which this worker does not use")
        for device in measured:
            whole = device.memory_bytes or host_memory()[0]
            device.memory_bytes = min(settings.memory.get(device.name, settings.memory.get(EVERY_DEVICE, whole)), whole)
            if device.name == "cpu":
                # A measurement is too short to run into a quota.
                allowed = min(Cgroups().cores() / (settings.threads or 1), 1)
                device.bandwidth, device.flops = device.bandwidth * allowed, device.flops * allowed

    def devices(self) -> list[Device]:
        for device in self._devices:
            device.available_bytes = _free_on_gpu(device) if device.uuid else host_memory()[1]
        return self._devices


def _free_on_gpu(device: Device) -> int:
    """NVML answers without a CUDA context. It cannot for every device, such as a MIG slice."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(device.uuid)).free)
        finally:
            pynvml.nvmlShutdown()
    return device.memory_bytes
