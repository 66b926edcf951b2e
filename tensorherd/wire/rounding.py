"""Lossy forms of floats, for slow links. Each is used only where it is asked for by name."""

import torch

from tensorherd.specs import QUANTISED_GROUP


def narrowed(tensor: torch.Tensor, rounding: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The values to send. int8 has a bfloat16 scale for each group of neighbours, so an outlier spoils only its own."""
    if rounding == "bf16":
        return tensor.bfloat16(), None
    groups = _grouped(tensor.flatten().float())
    scales = (groups.abs().amax(dim=1, keepdim=True) * (1.004 / 127)).bfloat16()  # It may itself round down by 0.4%.
    levels = (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127).to(torch.int8)
    return levels.flatten()[: tensor.numel()].view(tensor.shape), scales


def widened(values: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    if scales is None:
        return values.to(dtype)
    return (_grouped(values.flatten()) * scales.float()).flatten()[: values.numel()].view(values.shape).to(dtype)


def _grouped(flat: torch.Tensor) -> torch.Tensor:
    short = -len(flat) % QUANTISED_GROUP
    return (torch.nn.functional.pad(flat, (0, short)) if short else flat).view(-1, QUANTISED_GROUP)
