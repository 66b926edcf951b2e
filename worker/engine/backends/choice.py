"""Which backend serves a device in a precision."""

import torch

from tensorherd.worker.engine.backends.backend import Backend
from tensorherd.worker.engine.backends.cpu import CpuBackend
from tensorherd.worker.engine.backends.cuda import CudaBackend
from tensorherd.worker.engine.backends.portable import TorchBackend


def choose_backend(device: str, dtype: str) -> Backend:
    if (device, dtype) == ("cpu", "float32"):
        return CpuBackend()
    kind = CudaBackend if device.startswith("cuda") else TorchBackend
    return kind(torch.device(device), getattr(torch, dtype))
