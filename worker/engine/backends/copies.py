"""Moves tensors between the host and a device. With CUDA, neither side waits for the other."""

from collections.abc import Mapping

import torch


def staged(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """What `device` can copy from while the host goes on. torch keeps pinned memory until its copies are done."""
    return tensor.pin_memory() if device.type == "cuda" else tensor if device.type == "cpu" else tensor.clone()


class HostCopies:
    """Copies on the host, so that the next step may overwrite the originals."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._copies = {name: each.to("cpu", non_blocking=each.is_cuda, copy=True) for name, each in tensors.items()}
        self._done = None
        if any(each.is_cuda for each in tensors.values()):
            self._done = torch.cuda.current_stream().record_event()

    def result(self) -> dict[str, torch.Tensor]:
        if self._done:
            self._done.synchronize()
        return self._copies
