"""What this host has, and how much of it is free, found without torch."""

import contextlib
import hashlib
import math
import os
import statistics
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tensorherd.errors import ConfigError
from tensorherd.settings import EVERY_DEVICE, WorkerSettings
from tensorherd.v1.node_pb2 import Device
from tensorherd.worker.cgroups import Cgroups

SPIN_SECONDS, SAMPLES = 0.2, 3
CONTENDED = 0.6
"""A share above this is taken for passing noise, and so is any that does not last for SAMPLES in a row."""
DISK_SAMPLE_BYTES = 2**23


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
        self._threads = settings.threads or 1
        self._speeds = [(device.bandwidth, device.flops) for device in measured]
        self._samples = deque[float](maxlen=SAMPLES)
        self._contended = 1.0

    def devices(self) -> list[Device]:
        """A measurement of speed is too short to run into a quota, or to wait for another process."""
        for device, (bandwidth, flops) in zip(self._devices, self._speeds, strict=True):
            device.available_bytes = _free_on_gpu(device) if device.uuid else host_memory()[1]
            if device.name == "cpu":
                device.share = min(self._allowed(), self._contended)
                device.burst = device.share * Cgroups().quota()[1] * (device.share < self._contended)
                device.bandwidth, device.flops = bandwidth * device.share, flops * device.share
        return self._devices

    @property
    def is_contended(self) -> bool:
        return bool(self._samples) and self._samples[-1] < 1

    def sample_share(self) -> None:
        """Spin for a moment, to see what other processes leave of the CPU."""
        if all(device.name != "cpu" for device in self._devices):
            return
        allowed, sample = self._allowed(), _spun_share(self._threads)
        self._samples.append(sample if sample < CONTENDED * allowed else 1)
        lasting = max(self._samples) if len(self._samples) == SAMPLES else 1
        if lasting == 1 or not 0.8 < lasting / self._contended < 1.25:
            self._contended = lasting

    def _allowed(self) -> float:
        return min(Cgroups().cores() / self._threads, 1)


def _spun_share(threads: int) -> float:
    def spin(_: int) -> float:
        start, spent = time.monotonic(), time.thread_time()
        while time.monotonic() - start < SPIN_SECONDS:
            hashlib.sha256(block)  # It lets the GIL go.
        return (time.thread_time() - spent) / (time.monotonic() - start)

    block = bytes(2**22)
    with ThreadPoolExecutor(threads, "spin") as pool:
        return statistics.fmean(pool.map(spin, range(threads)))


def disk_bandwidth(folder: Path) -> float:
    """Of reading a file that is not in the system's cache. 0 if there is no room for one."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(os.urandom(DISK_SAMPLE_BYTES))
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        return len(os.pread(file.fileno(), DISK_SAMPLE_BYTES, 0)) / (time.perf_counter() - start)
    return 0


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
