"""Where the Triton kernels run: on a GPU, or in Triton's interpreter under `make test-triton`."""

import gc
import importlib.util
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
PLACE = torch.device("cuda:0" if HAS_GPU else "cpu")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
needs_triton = pytest.mark.skipif(
    not (importlib.util.find_spec("triton") and (HAS_GPU or os.environ.get("TRITON_INTERPRET"))),
    reason="needs a GPU, or `make test-triton`",
)
_VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")
SEEING = ["env", *(["-u", "CUDA_VISIBLE_DEVICES"] if _VISIBLE is None else [f"CUDA_VISIBLE_DEVICES={_VISIBLE}"])]
"""The launcher of a process that is to find the GPUs."""


def hide_gpus_from_children():
    """So that the tests' daemons are the same on every host."""
    if HAS_GPU:
        torch.cuda.init()
        torch.cuda.device_count()  # From now on it remembers the count, and no longer reads the variable.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


class Interpreted:
    """Stands for CUDA graphs where there are none."""

    def __init__(self, kernels):
        from tensorherd.worker.engine.recording.graphs import Graphs

        self.kernels, self.joined = kernels, Graphs.joined

    def memory(self, size):
        return torch.zeros(size, dtype=torch.uint8)

    def join(self, calls):
        return lambda: [each() for each in calls]


def triton_backend(dtype=torch.float32):
    from tensorherd.worker.engine.backends.cuda import CudaBackend

    gc.collect()  # A dead graph takes cuBLAS's memory with it, which a later one on its stream would be using.
    backend = CudaBackend(PLACE, dtype)
    if not HAS_GPU:
        backend.runner = lambda: Interpreted(backend.kernels)
    return backend
