"""Long-context rope turns all of a sequence by other angles once it has passed the original context."""

from collections.abc import Callable
from typing import Any

import torch

from tensorherd.worker.engine.model.attention import current_run
from tensorherd.worker.engine.recording.tape import opaque, recorded


def switch_of(config: Any) -> int:
    """The length beyond which the angles change, or 0."""
    rope: dict[str, Any] = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = (each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") == "longrope")
    return min((each["original_max_position_embeddings"] for each in kinds), default=0)


class _ByLength:
    """transformers goes by the highest position in a batch. In a flat one, each token goes by its own sequence."""

    def __init__(self, forward: Callable[..., Any], switch: int) -> None:
        self._forward, self._switch = forward, switch

    def __call__(self, x: torch.Tensor, position_ids: torch.Tensor, *others: Any) -> Any:
        if current_run.get().batch is None:
            return self._forward(x, position_ids, *others)
        if not recorded(position_ids):
            self._like = (both := self._angles(x, position_ids, others))[:, :, :1]
            return tuple(both)
        shape = (*self._like.shape[:2], position_ids.shape[1], self._like.shape[3])
        out = torch.empty(shape, dtype=self._like.dtype, device=x.device)
        return tuple(opaque(lambda to, *args: to.copy_(self._angles(*args)), out, x, position_ids, others))

    def _angles(self, x: torch.Tensor, positions: torch.Tensor, others: tuple[Any, ...]) -> torch.Tensor:
        """[cos and sin, 1, tokens, size]"""
        batch = current_run.get().batch
        assert batch
        short = torch.stack(self._forward(x, positions.clamp(max=self._switch - 1), *others))
        long = torch.stack(self._forward(x, torch.nn.functional.pad(positions, (0, 1), value=self._switch), *others))
        return torch.where(batch.placed.lengths[: positions.shape[1], None] > self._switch, long[:, :, :-1], short)


def separate_lengths(model: Any) -> int:
    """Return `switch_of` the model."""
    switch = switch_of(model.config)
    for module in model.modules() if switch else ():
        if getattr(module, "rope_type", None) == "longrope":
            module.forward = _ByLength(module.forward, switch)
    return switch
