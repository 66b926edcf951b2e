"""Checks the named tensors of a request against what a model takes."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch

from tensorherd.errors import BadData, InvalidRequest, suggest
from tensorherd.specs import MAX_INPUT_BYTES
from tensorherd.v1.link_pb2 import Tensor
from tensorherd.wire.tensors import decode, decoded_bytes, dtype_name
from tensorherd.worker.engine.model.examples import Examples, vocabulary
from tensorherd.worker.engine.model.media import hear
from tensorherd.worker.engine.model.relay import Tensors

AUDIO = "audio"
_NOT_INPUTS = r"self|.*labels|.*_embeds|encoder_outputs|past_.*|cache.*|state|use_.*|output_.*|return_.*|logits_to_keep"
"""These would take a pass another way than was proved."""
_WHOLE_NUMBERS, _FLOATS = r".*_ids|.*_thw|.*_sizes", r".*_values|.*_features"


class Inputs:
    def __init__(self, module: Any, examples: Examples, max_context: int) -> None:
        self._examples, self._max_context, self.vocabulary = examples, max_context, vocabulary(module)
        self.example = examples.inputs(module)
        takes = inspect.signature(module.forward).parameters.values()
        self._names = [p.name for p in takes if p.kind is not p.VAR_KEYWORD and not re.fullmatch(_NOT_INPUTS, p.name)]
        if "input_features" in self.example or "input_values" in self.example:
            self._names.append(AUDIO)

    def read(self, given: Mapping[str, Tensor]) -> Tensors:
        if stray := next((name for name in sorted(given) if name not in self._names), None):
            raise InvalidRequest(f"the model takes no input named {stray[:80]!r}; {suggest(stray, self._names)}")
        try:
            if (size := sum(map(decoded_bytes, given.values()))) > MAX_INPUT_BYTES:
                raise BadData(f"the inputs decode to {size} bytes, where a request holds {MAX_INPUT_BYTES}")
            tensors = {name: decode(tensor) for name, tensor in given.items()}
        except BadData as error:
            raise InvalidRequest(str(error)) from None
        if AUDIO in tensors:
            if (sound := tensors.pop(AUDIO)).ndim != 1 or not sound.is_floating_point() or not len(sound):
                raise InvalidRequest(f"{AUDIO} is one channel of floats, not {_described(sound)}")
            tensors = hear(self._examples.processor, sound.float().numpy()) | tensors
        return {name: self._checked(name, tensor) for name, tensor in tensors.items()}

    def require(self, tensors: Tensors, *but: str) -> None:
        """The main inputs are there, and each mask has the shape of what it masks."""
        for name, like in self.example.items():
            if name not in (*tensors, *but) and "mask" not in name:
                raise InvalidRequest(f"the model needs the input {name}, such as {_described(like)}")
        for name, ids in (
            ("attention_mask", "input_ids"),
            ("token_type_ids", "input_ids"),
            ("decoder_attention_mask", "decoder_input_ids"),
        ):
            if name in tensors and ids in tensors and tensors[name].shape != tensors[ids].shape:
                raise InvalidRequest(f"{name} is {list(tensors[name].shape)}, but {ids} is {list(tensors[ids].shape)}")

    def _checked(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        like = self.example.get(name)
        if not tensor.numel() or not tensor.ndim or (like is not None and tensor.ndim != like.ndim):
            wanted = (
                "a tensor with a batch dimension"
                if like is None
                else f"{like.ndim} dimensions, as in {list(like.shape)}"
            )
            raise InvalidRequest(f"{name} has the shape {list(tensor.shape)}; it needs {wanted}, and none of size 0")
        if re.fullmatch(_FLOATS, name) and not tensor.is_floating_point():
            raise InvalidRequest(f"{name} must be floats, not {dtype_name(tensor.dtype)}")
        if not re.fullmatch(_WHOLE_NUMBERS, name):
            return tensor
        if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
            raise InvalidRequest(f"{name} must be whole numbers, not {dtype_name(tensor.dtype)}")
        if name.endswith("input_ids") and tensor.shape[-1] > self._max_context:
            raise InvalidRequest(f"{name} has {tensor.shape[-1]} tokens, where the context holds {self._max_context}")
        return tensor.long()


def _described(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
