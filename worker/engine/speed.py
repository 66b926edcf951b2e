"""Finds this host's devices, and measures them with the products that serving uses."""

import math
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from tensorherd.errors import ConfigError
from tensorherd.v1.node_pb2 import Device
from tensorherd.worker.engine.backends.choice import choose_backend
from tensorherd.worker.engine.formats.quantising import Form

_INPUTS, _TRIES = 1024, 9


def measure(names: Sequence[str]) -> list[Device]:
    """Measure the named devices: by default every GPU, or the CPU if there is none. The agent adds the CPU's memory."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        gpus.append("mps")
    if absent := sorted({*names} - {"cpu", *gpus}):
        raise ConfigError(
            f"torch {torch.__version__} finds no device {absent[0]}; it finds {', '.join(['cpu', *gpus])}"
        )
    return [_measured(name) for name in dict.fromkeys(names or gpus or ["cpu"])]


def _measured(name: str) -> Device:
    device = Device(name=name, dtypes=["float32", "float16", "bfloat16"], share=1)
    if name == "cpu":
        threads = torch.get_num_threads()
        device.description = f"{processor_name()}, {threads} thread{'s' if threads > 1 else ''}"
    elif name == "mps":
        device.description, device.memory_bytes = "Apple GPU", torch.mps.recommended_max_memory()
    else:
        properties = torch.cuda.get_device_properties(name)
        device.description, device.memory_bytes = properties.name, properties.total_memory
        device.uuid = f"GPU-{properties.uuid}"
        if properties.major < 8 and not torch.version.hip:
            device.dtypes.remove("bfloat16")
    backend = choose_backend(name, "float32" if name == "cpu" else "float16")
    # Together the matrices are larger than a CPU's caches, as a model is. The batch is bound by arithmetic.
    outputs, count, batch = (4096, 16, 64) if name == "cpu" else (2**17, 2, 512)
    weight = torch.rand(outputs, _INPUTS).to(torch.bfloat16)
    matrices = [backend.matrix(outputs, _INPUTS, Form("bfloat16")) for _ in range(count)]
    for matrix in matrices:
        matrix.fill(0, weight)
    x = torch.rand(batch, _INPUTS).to(backend.device, backend.dtype)
    # Reading a value back waits for a GPU to finish.
    device.bandwidth = (
        count * weight.nbytes / _best(lambda: [m.multiply(x[:1], None) for m in matrices][-1][0, 0].item())
    )
    device.flops = 2 * batch * weight.numel() / _best(lambda: matrices[0].multiply(x, None)[0, 0].item())
    return device


def _best(work: Callable[[], object]) -> float:
    """The least time, since whatever else runs on the host now is no property of the device."""
    best = math.inf
    for _ in range(_TRIES):
        start = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - start)
        time.sleep(0.02)  # A thread that has just slept is the last to be preempted.
    return best


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(":")[2].strip() if names else platform.machine()
