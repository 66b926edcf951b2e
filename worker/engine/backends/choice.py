"""Which backend serves a device in a precision."""

import logging

import torch

from tensorherd.worker.engine.backends.backend import Backend
from tensorherd.worker.engine.backends.cpu import CpuBackend
from tensorherd.worker.engine.backends.portable import TorchBackend

log = logging.getLogger(__name__)


def choose_backend(device: str, dtype: str) -> Backend:
    if (device, dtype) == ("cpu", "float32"):
        return CpuBackend()
    place, precision = torch.device(device), getattr(torch, dtype)
    if place.type == "cuda":
        torch.cuda.set_device(place)
        try:
            from tensorherd.worker.engine.backends.cuda import CudaBackend

            return CudaBackend(place, precision)
        except Exception as error:
            log.warning("%s runs several times more slowly, since Triton does not work here: %s", device, error)
    return TorchBackend(place, precision)
