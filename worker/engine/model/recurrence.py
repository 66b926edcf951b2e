"""Runs the recurrent parts of a flat batch sequence by sequence."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import DynamicCache, PreTrainedConfig

from tensorherd.errors import UnsupportedModel
from tensorherd.worker.engine.model.attention import current_run
from tensorherd.worker.engine.model.caches import ARGUMENTS, held_bytes
from tensorherd.worker.engine.model.delta_rule import swap_in_kernels
from tensorherd.worker.engine.recording.tape import opaque


class _Products:
    """Of one mixer in one step. Those of its input are made once for all sequences, and so is that of its output."""

    def __init__(self, x: torch.Tensor, closing: Any) -> None:
        self._x, self._closing, self._opening = x, closing, dict[Any, torch.Tensor]()
        self.deferred: list[torch.Tensor] = []

    def begin(self, tokens: slice, own: torch.Tensor) -> None:
        self._tokens, self._own, self._version, self._last = tokens, own, own._version, (None, own, 0)

    def __call__(self, module: Any, x: torch.Tensor) -> torch.Tensor:
        if module is self._closing:
            self.deferred.append(x)
            made = x.new_empty(*x.shape[:-1], self._x.shape[-1])
        elif x is self._own and x._version == self._version:
            if module not in self._opening:
                self._opening[module] = module.slot.multiply(self._x, module.bias, None)
            made = self._opening[module][:, self._tokens]
        else:
            made = module.slot.multiply(x, module.bias, None)
        self._last = (module, made, made._version)
        return made

    def maker(self, result: torch.Tensor) -> Any:
        """The module whose product the mixer has returned untouched, if any."""
        module, made, version = self._last
        return module if result is made and made._version == version and module not in self._opening else None


class Recurrence:
    """Runs a mixer for each sequence on its own state, in transformers' own cache. The rest of its layer stays flat."""

    def __init__(self, forward: Callable[..., Any], config: PreTrainedConfig) -> None:
        self._forward, self._config = forward, config
        self._parameters = list(inspect.signature(forward).parameters)
        self._cache_argument = next(name for name in ARGUMENTS if name in self._parameters)
        self._caches: dict[int, DynamicCache] = {}
        self._closing: Any = None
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
        row, run = 0, current_run.get()
        assert run.batch
        closing = self._closing
        products = _Products(arguments[self._parameters[0]][:, : run.batch.tokens], closing)
        for segment in run.batch.segments:
            if segment.start == 0:
                self._caches[segment.slot] = DynamicCache(config=self._config)
            tokens = slice(row, row + segment.count)
            row = tokens.stop
            own = {
                name: each[:, tokens] if torch.is_tensor(each) and each.shape[:2] == out.shape[:2] else each
                for name, each in arguments.items()
            }
            products.begin(tokens, own[self._parameters[0]])
            run.products = products if run.pages else None
            try:
                result = self._forward(**own, **{self._cache_argument: self._caches[segment.slot]})
            finally:
                run.products = None
            if isinstance(result, tuple):
                result, self._extras = result[0], (None,) * (len(result) - 1)
            out[:, tokens], self._closing = result, products.maker(result)
            if closing and self._closing is not closing:
                raise UnsupportedModel("a recurrent layer of it ends in different ways for different inputs")
        if products.deferred:
            out[:, :row] = closing.slot.multiply(torch.cat(products.deferred, dim=1), closing.bias, None)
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
        swap_in_kernels(mixer)
        mixer.forward = recurrence = Recurrence(mixer.forward, config)
        recurrences.append(recurrence)
    return recurrences
