"""Lossy forms of floats, for slow links. Each is used only where it is asked for by name."""

from collections.abc import Sequence

import torch

from tensorherd.sizes import QUANTISED_GROUP


def scales_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], -(-(shape[-1] if shape else 1) // QUANTISED_GROUP), 1)


def narrowed(tensor: torch.Tensor, rounding: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The values to send. int8 has a bfloat16 scale for each group within a row, so an outlier spoils only its own."""
    if rounding == "bf16":
        return tensor.bfloat16(), None
    groups = _grouped(tensor.float())
    scales = (groups.abs().amax(dim=-1, keepdim=True) * (1.004 / 127)).bfloat16()  # It may itself round down by 0.4%.
    levels = (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127).to(torch.int8)
    return _ungrouped(levels, tensor.shape), scales


def widened(values: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    return (values if scales is None else _ungrouped(_grouped(values) * scales.float(), values.shape)).to(dtype)


def _grouped(tensor: torch.Tensor) -> torch.Tensor:
    """A row shorter than a group is not padded, which would make a column 32 times its size."""
    rows = torch.atleast_1d(tensor)
    group = min(rows.shape[-1] or 1, QUANTISED_GROUP)
    short = -rows.shape[-1] % group
    padded: torch.Tensor = torch.nn.functional.pad(rows, (0, short)) if short else rows
    return padded.reshape(*scales_shape(tensor.shape)[:-1], group)


def _ungrouped(groups: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return groups.flatten(-2)[..., : shape[-1] if shape else 1].reshape(shape)
