"""Runs the recurrent parts of a flat batch sequence by sequence."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedConfig

from tensorherd.worker.engine.attention import current_run
from tensorherd.worker.engine.caches import ARGUMENTS, held_bytes
from tensorherd.worker.engine.tape import opaque


class Recurrence:
    """Runs a mixer for each sequence on its own state, in transformers' own cache. The rest of its layer stays flat."""

    def __init__(self, forward: Callable[..., Any], config: PreTrainedConfig) -> None:
        self._forward, self._config = forward, config
        self._parameters = list(inspect.signature(forward).parameters)
        self._cache_argument = next(name for name in ARGUMENTS if name in self._parameters)
        self._caches: dict[int, DynamicCache] = {}
        self._extras: tuple[None, ...] | None = None

    @property
    def state_bytes(self) -> int:
        """Of one sequence, once it has run."""
        return held_bytes(list(self._caches.values())) // max(len(self._caches), 1)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_run.get().batch is None:
            return self._forward(*args, **kwargs)
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        x = arguments[self._parameters[0]]
        arguments = {name: each for name, each in arguments.items() if name not in (*ARGUMENTS, "attention_mask")}
        out = opaque(self._each_sequence, torch.empty(x.shape, dtype=x.dtype, device=x.device), arguments)
        return out if self._extras is None else (out, *self._extras)

    def _each_sequence(self, out: torch.Tensor, arguments: dict[str, Any]) -> None:
        row, batch = 0, current_run.get().batch
        assert batch
        for segment in batch.segments:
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
        stateful = not set(ARGUMENTS).isdisjoint(inspect.signature(parent.forward).parameters)
        convolves = any(isinstance(each, nn.Conv1d) for each in parent.modules())
        return inner or ([parent] if parent is not layer and stateful and convolves else [])

    recurrences = []
    for mixer in mixers(layer):
        mixer.forward = recurrence = Recurrence(mixer.forward, config)
        recurrences.append(recurrence)
    return recurrences
