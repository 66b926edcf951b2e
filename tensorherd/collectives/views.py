"""A caller's tensor as flat values in the host's memory, and the way back."""

import torch


def flat_view(tensor: torch.Tensor) -> torch.Tensor:
    """It shares the tensor's memory where it can."""
    return _bare(tensor).cpu().resolve_conj().resolve_neg().contiguous().view(-1)


def _bare(tensor: torch.Tensor) -> torch.Tensor:
    """As with Gloo, a write to it is hidden from autograd, and is allowed outside the inference mode that made it."""
    if not tensor.is_inference() or torch.is_inference_mode_enabled():
        return tensor.data
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage(), *layout)


def put_back(tensor: torch.Tensor, flat: torch.Tensor) -> None:
    if tensor.data_ptr() != flat.data_ptr():
        _bare(tensor).copy_(flat.view(tensor.shape))
