"""Moves a model's large products onto a backend's matrices.

Each module stays the model's own, with only the method that touches the weights replaced. Until it is given its
matrix it returns zeros, so a model can be surveyed, and other stages' parts passed through, without weights.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from tensorherd.worker.engine.model.attention import current_run
from tensorherd.worker.engine.model.slots import Slot, exchanged
from tensorherd.worker.engine.recording.tape import opaque, recorded


def _live(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor | None:
    """The count of tokens that are not padding, if `shape` is that of a recorded batch."""
    batch = current_run.get().batch
    return batch.placed.live if batch and recorded(x) and shape in ((1, batch.size), (batch.size,)) else None


def _product(module: Any, x: torch.Tensor) -> torch.Tensor:
    slot: Slot = module.slot
    if intercept := current_run.get().products:
        return intercept(module, x)
    if not getattr(module, "is_head", False) or slot.matrices is None:
        return slot.multiply(x, module.bias, _live(x, x.shape[:-1]))
    run = current_run.get()
    if (batch := run.batch) is None:
        return slot.multiply(x[..., -1:, :] if run.last_only else x, module.bias, None)
    rows = batch.placed.sampled[: batch.size if run.recording else max(batch.samples, 1)]
    return slot.multiply(x.index_select(-2, rows), module.bias, batch.placed.samples)


class _Linear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _product(self, input)


class _Conv1D(Conv1D):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _product(self, x)


class _Embedding(nn.Embedding):
    slot: Slot

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.slot.matrices is None:
            return self.weight.new_zeros(*input.shape, self.embedding_dim)
        # A flat batch holds only what has been checked.
        if current_run.get().batch is None and len(strays := input[(input < 0) | (input >= self.num_embeddings)]):
            raise IndexError(f"{int(strays[0])} is out of range for a table of {self.num_embeddings} embeddings")
        return self.slot.look_up(input, _live(input, input.shape))


_REPLACEMENTS: dict[Any, type] = {nn.Linear: _Linear, Conv1D: _Conv1D, nn.Embedding: _Embedding}


@functools.cache
def _beneath(cls: type, plain: type, ours: type) -> type:
    """A subclass's own `forward` still runs, and reaches ours through `super()`."""
    return ours if cls is plain else type(cls.__name__, (cls, ours), {})


class _Experts:
    """The layout of transformers' experts interface. Unless the backend routes rows itself, it is opaque to a tape."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._up_name = "gate_up_proj" if module.has_gate else "up_proj"
        self.slots = {name: _slot(getattr(module, name), module.is_transposed) for name in (self._up_name, "down_proj")}

    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """hidden_states [tokens, size]; the others [tokens, experts for each token]."""
        self._module.active_share = top_k_index.shape[-1] / len(self._module.down_proj)
        if (down := self.slots["down_proj"]).matrices is None:
            return torch.zeros_like(hidden_states)
        module, live = self._module, _live(hidden_states, hidden_states.shape[:-1])
        hidden = self._product(self._up_name, hidden_states, top_k_index, live)
        hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
        hidden = self._product("down_proj", hidden, top_k_index, live)
        if getattr(module, "has_post_expert_norm", False):
            hidden = module._apply_post_expert_norm(hidden.flatten(0, -2), top_k_index.flatten()).view_as(hidden)
        out = (hidden * top_k_weights[..., None]).sum(dim=1)
        return exchanged(down.exchange, out, down.outputs, _live(out, out.shape[:-1])) if down.exchange else out

    def _product(self, name: str, x: torch.Tensor, chosen: torch.Tensor, live: torch.Tensor | None) -> torch.Tensor:
        """[tokens, experts for each token, outputs], of a row for each token, or one for each of its experts."""
        slot, biases = self.slots[name], getattr(self._module, f"{name}_bias", None)
        if slot.routed:
            return slot.routed(x, chosen, biases, live)
        out = torch.empty((*chosen.shape, slot.width), dtype=x.dtype, device=x.device)
        opaque(functools.partial(_each_expert, slot, biases), out, x, chosen)
        return out


def _each_expert(
    slot: Slot, biases: torch.Tensor | None, out: torch.Tensor, x: torch.Tensor, chosen: torch.Tensor
) -> None:
    live = batch.tokens if (batch := current_run.get().batch) else len(x)
    experts, order = chosen[:live].flatten().sort(stable=True)
    rows, matrices = x[order // chosen.shape[1]] if x.ndim == 2 else x.flatten(0, 1)[order], slot.matrices or []
    parts = [(at, own) for at, own in enumerate(rows.split(torch.bincount(experts).tolist())) if len(own)]
    found = torch.cat([matrices[at].multiply(own, None if biases is None else biases[at]) for at, own in parts])
    out[:live], out[live:] = found[order.argsort()].unflatten(0, (live, -1)), 0


def _slot(weight: torch.Tensor, transposed: bool) -> Slot:
    outputs, inputs = (weight.mT if transposed else weight).shape[-2:]
    return Slot(outputs, inputs, transposed)


def take_over_products(model: nn.Module) -> dict[str, Slot]:
    """Return the slot of each weight that is now kept by the backend, by the name of its parameter."""
    slots = {}
    module: Any
    for name, module in model.named_modules():
        for plain, ours in _REPLACEMENTS.items():
            if isinstance(module, plain) and isinstance(module.weight, nn.Parameter):
                module.plain_class = type(module)
                module.__class__ = _beneath(type(module), plain, ours)  # type: ignore[arg-type]
                module.slot = slots[f"{name}.weight"] = _slot(module.weight, plain is Conv1D)
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
            module.forward = experts = _Experts(module)
            slots |= {f"{name}.{weight}": slot for weight, slot in experts.slots.items()}
    return slots


def give_back_product(module: Any) -> None:
    if isinstance(module.forward, _Experts):
        del module.forward
    else:
        module.__class__ = module.plain_class
