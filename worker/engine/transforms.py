"""Moves a model's large products onto a backend's matrices, and runs its recurrent parts sequence by sequence.

Each module stays the model's own, with only the method that touches the weights replaced. Until it is given its
matrix it returns zeros, so a model can be surveyed, and other stages' parts passed through, without weights.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from tensorherd.worker.engine.attention import current_run
from tensorherd.worker.engine.slots import Slot, exchanged
from tensorherd.worker.engine.tape import opaque, recorded

_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")


def _live(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor | None:
    """The count of tokens that are not padding, if `shape` is that of a recorded batch."""
    batch = current_run.get().batch
    return batch.live if recorded(x) and shape in ((1, batch.size), (batch.size,)) else None


def _product(module: Any, x: torch.Tensor) -> torch.Tensor:
    slot: Slot = module.slot
    if not getattr(module, "is_head", False) or slot.matrices is None:
        return slot.multiply(x, module.bias, _live(x, x.shape[:-1]))
    batch = current_run.get().batch
    rows = batch.sampled_rows[: batch.size if recorded(x) else max(batch.samples, 1)]
    return slot.multiply(x.index_select(-2, rows.to(x.device)), module.bias, batch.live_samples)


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
        return self.slot.look_up(input, _live(input, input.shape))


_REPLACEMENTS: dict[Any, type] = {nn.Linear: _Linear, Conv1D: _Conv1D, nn.Embedding: _Embedding}


@functools.cache
def _beneath(cls: type, plain: type, ours: type) -> type:
    """A subclass's own `forward` still runs, and reaches ours through `super()`."""
    return ours if cls is plain else type(cls.__name__, (cls, ours), {})


class _Experts:
    """The layout of transformers' experts interface. Routing depends on the data, so it is opaque to a tape."""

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
        out = torch.empty(hidden_states.shape, dtype=hidden_states.dtype, device=hidden_states.device)
        opaque(self._mix, out, hidden_states, top_k_index, top_k_weights)
        return exchanged(down.exchange, out, down.outputs, _live(out, out.shape[:-1])) if down.exchange else out

    def _mix(self, out: torch.Tensor, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> None:
        module, live = self._module, current_run.get().batch.tokens
        experts, order = chosen[:live].flatten().sort(stable=True)
        tokens, counts = order // chosen.shape[1], torch.bincount(experts).tolist()
        hidden = self._each_expert(self._up_name, x[tokens], counts)
        hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
        hidden = self._each_expert("down_proj", hidden, counts)
        if getattr(module, "has_post_expert_norm", False):
            hidden = module._apply_post_expert_norm(hidden, experts)
        mixed = hidden[order.argsort()].unflatten(0, (live, -1)) * weights[:live, :, None]
        out[:live], out[live:] = mixed.sum(dim=1), 0

    def _each_expert(self, name: str, x: torch.Tensor, counts: list[int]) -> torch.Tensor:
        matrices, biases = self.slots[name].matrices or [], getattr(self._module, f"{name}_bias", None)
        parts = [(expert, rows) for expert, rows in enumerate(x.split(counts)) if len(rows)]
        return torch.cat([matrices[at].multiply(rows, None if biases is None else biases[at]) for at, rows in parts])


def _slot(weight: torch.Tensor, transposed: bool) -> Slot:
    outputs, inputs = (weight.mT if transposed else weight).shape[-2:]
    return Slot(outputs, inputs, transposed)


def take_over_products(model: nn.Module) -> dict[str, Slot]:
    """Return the slot of each weight that is now kept by the backend, by the name of its parameter."""
    slots = {}
    module: Any
    for name, module in model.named_modules():
        for plain, ours in _REPLACEMENTS.items():
            if isinstance(module, plain):
                module.__class__ = _beneath(type(module), plain, ours)  # type: ignore[arg-type]
                module.slot = slots[f"{name}.weight"] = _slot(module.weight, plain is Conv1D)
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
            module.forward = experts = _Experts(module)
            slots |= {f"{name}.{weight}": slot for weight, slot in experts.slots.items()}
    return slots


class Recurrence:
    """Runs a mixer for each sequence on its own state, in transformers' own cache. The rest of its layer stays flat."""

    def __init__(self, forward: Callable[..., Any], config: PreTrainedConfig) -> None:
        self._forward, self._config = forward, config
        self._parameters = list(inspect.signature(forward).parameters)
        self._cache_argument = next(name for name in _CACHE_ARGUMENTS if name in self._parameters)
        self._caches: dict[int, DynamicCache] = {}
        self._extras: tuple[None, ...] | None = None

    @property
    def state_bytes(self) -> int:
        """Of one sequence, once it has run."""
        held = tree_leaves([vars(layer) for cache in self._caches.values() for layer in cache.layers])
        return sum(each.nbytes for each in held if torch.is_tensor(each)) // max(len(self._caches), 1)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        x = arguments[self._parameters[0]]
        arguments = {
            name: each for name, each in arguments.items() if name not in (*_CACHE_ARGUMENTS, "attention_mask")
        }
        out = opaque(self._each_sequence, torch.empty(x.shape, dtype=x.dtype, device=x.device), arguments)
        return out if self._extras is None else (out, *self._extras)

    def _each_sequence(self, out: torch.Tensor, arguments: dict[str, Any]) -> None:
        row = 0
        for segment in current_run.get().batch.segments:
            if segment.start == 0:
                self._caches[segment.slot] = DynamicCache(config=self._config)
            tokens = slice(row, row := row + segment.count)
            own = {
                name: each[:, tokens] if torch.is_tensor(each) and each.shape[:2] == out.shape[:2] else each
                for name, each in arguments.items()
            }
            result = self._forward(**own, **{self._cache_argument: self._caches[segment.slot]})
            if isinstance(result, tuple):
                result, self._extras = result[0], (None,) * (len(result) - 1)
            out[:, tokens] = result
        out[:, row:] = 0


def separate_recurrences(layer: nn.Module, config: PreTrainedConfig) -> list[Recurrence]:
    """A mixer is an innermost module that takes the cache and holds a convolution over time."""

    def mixers(parent: nn.Module) -> list[nn.Module]:
        inner = [mixer for child in parent.children() for mixer in mixers(child)]
        stateful = not set(_CACHE_ARGUMENTS).isdisjoint(inspect.signature(parent.forward).parameters)
        convolves = any(isinstance(each, nn.Conv1d) for each in parent.modules())
        return inner or ([parent] if parent is not layer and stateful and convolves else [])

    recurrences = []
    for mixer in mixers(layer):
        mixer.forward = recurrence = Recurrence(mixer.forward, config)
        recurrences.append(recurrence)
    return recurrences
