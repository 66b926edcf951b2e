"""Runs a model as transformers does: on one sequence with its own cache, or once over a padded batch."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from tensorherd.collectives.group import Group
from tensorherd.v1.model_pb2 import Error, Method
from tensorherd.worker.engine.model import caches
from tensorherd.worker.engine.model.attention import Run, Through
from tensorherd.worker.engine.model.hollow import HollowModel
from tensorherd.worker.engine.model.relay import Left, Tensors

HIDDEN = "last_hidden_state"


@dataclass
class Progress:
    """What a stage keeps of a sequence that runs by itself."""

    tokens: list[int]
    inputs: Tensors
    """Images, sound, or an encoder's text."""
    done: int = 0
    cache: Any = None
    encoded: Any = None
    attributes: list[Any] = field(default_factory=list)
    error: Error | None = None


class Passes:
    def __init__(self, model: HollowModel) -> None:
        self._model, self._module, self._method = model, model.module, model.method
        self._takes = inspect.signature(model.module.forward).parameters
        self._cache_argument = next((name for name in caches.ARGUMENTS if name in self._takes), "past_key_values")

    def forward(self, inputs: Tensors, relay: Through, group: Group | None = None, *, hidden: bool = False) -> Tensors:
        """Return the model's tensors, or only its last `hidden` state. Nothing, unless this is the last stage."""
        found: Tensors = {}

        def keep(output: Any) -> None:
            if isinstance(output, Mapping) and torch.is_tensor(output.get(HIDDEN)):
                found[HIDDEN] = output[HIDDEN]
                if hidden:
                    raise Left

        uncached = {"use_cache": False} if "use_cache" in self._takes else {}
        with self._running(Run(relay, group=group), []), _watching(self._module.base_model, keep):
            output = self._module(**self._moved(inputs), **uncached, return_dict=True)
            found |= {name: value for name, value in output.items() if torch.is_tensor(value)}
        return found

    def advance(self, progress: Progress, relay: Through, group: Group | None = None) -> torch.Tensor | None:
        """Take in the tokens that are not done. The last stage returns the logits that follow them."""
        encodes = self._module.config.is_encoder_decoder
        logits: torch.Tensor | None = None
        if self._method.decoding == Method.UNCACHED:
            progress.done, progress.cache, progress.attributes = 0, None, []
        if encodes and progress.done and progress.encoded is None:  # This stage ends inside the encoder.
            return None
        run, arguments = Run(relay, group=group, last_only=True), self._arguments(progress)
        with contextlib.ExitStack() as stack:
            if encodes:
                stack.enter_context(
                    _watching(self._module.get_encoder(), lambda out: setattr(progress, "encoded", out))
                )
            stack.enter_context(self._running(run, progress.attributes))
            output = self._module(**self._moved(arguments), return_dict=True)
            logits = torch.as_tensor(output.logits[0, -1])
            run.cache = next((output[name] for name in caches.ARGUMENTS if name in output), run.cache)
        progress.done, progress.cache = len(progress.tokens), run.cache
        caches.catch_up(progress.cache, progress.done)
        return logits

    def _arguments(self, progress: Progress) -> dict[str, Any]:
        config, method, length = self._module.config, self._method, len(progress.tokens)
        ids, first = torch.tensor([progress.tokens[progress.done :]]), not progress.done
        if config.is_encoder_decoder:
            masks = {name: each for name, each in progress.inputs.items() if name == "attention_mask"}
            arguments = {
                "decoder_input_ids": ids,
                **(progress.inputs if first else {"encoder_outputs": progress.encoded, **masks}),
            }
        else:
            arguments = {**(extended(progress.inputs, length) if first else {}), "input_ids": ids}
            if method.explicit:
                arguments["attention_mask"] = torch.ones(1, length, dtype=torch.int64)
                arguments["position_ids"] = torch.arange(progress.done, length)[None]
        if progress.cache is not None or (method.explicit and method.decoding != Method.UNCACHED):
            arguments[self._cache_argument] = DynamicCache(config=config) if progress.cache is None else progress.cache
        return arguments | {"use_cache": method.decoding != Method.UNCACHED}

    def _moved(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        def moved(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._model.device, self._model.dtype if tensor.is_floating_point() else None, copy=True)

        return {name: moved(each) if torch.is_tensor(each) else each for name, each in arguments.items()}

    @contextlib.contextmanager
    def _running(self, run: Run, attributes: list[Any]) -> Iterator[None]:
        """What the model keeps on itself is there only during the pass, so that no other sequence meets it."""
        places = self._model.attributes
        for place, value in zip(places, attributes, strict=False):
            setattr(*place, value)
        try:
            with self._model.running(run), contextlib.suppress(Left):
                yield
        finally:
            attributes[:] = [getattr(*place) for place in places]
            for place in places:
                setattr(*place, None)


def extended(inputs: Tensors, length: int) -> Tensors:
    """A processor's notes on each token of the prompt, for a sequence that has since grown to `length`."""
    notes = (name for name in inputs if name.endswith("token_type_ids"))
    return inputs | {name: torch.nn.functional.pad(inputs[name], (0, length - inputs[name].shape[1])) for name in notes}


@contextlib.contextmanager
def _watching(module: Any, note: Any) -> Iterator[None]:
    with module.register_forward_hook(lambda _, __, output: note(output)):
        yield
