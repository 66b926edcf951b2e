"""A transformers model without weights: it takes no memory, yet runs, which shows what each layer needs."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping

from tensorherd.v1.model_pb2 import Method
from tensorherd.worker.engine.model.architectures import build
from tensorherd.worker.engine.model.attention import IMPLEMENTATION, Run, current_run
from tensorherd.worker.engine.model.recurrence import separate_recurrences
from tensorherd.worker.engine.model.rope import separate_lengths
from tensorherd.worker.engine.model.stacks import candidates
from tensorherd.worker.engine.model.transforms import give_back_product, take_over_products
from tensorherd.worker.engine.ticks import TICKS

Unit = int | str
"""A layer's number, or "embedding", "head" or "shared"."""


def _bias_of(weight: str) -> str:
    return f"{weight.removesuffix('weight')}bias" if weight.endswith(".weight") else f"{weight}_bias"


class HollowModel:
    """A `Survey` completes it."""

    def __init__(self, config: PreTrainedConfig, method: Method, device: torch.device, dtype: torch.dtype) -> None:
        self.method, self.device, self.dtype, self.is_flat = method, device, dtype, method.decoding == Method.FLAT
        with torch.device("meta"):
            self.module = build(
                copy.deepcopy(config), method, dtype, IMPLEMENTATION if self.is_flat else method.attention
            )
        self.conversions = get_model_conversion_mapping(self.module)
        for name in self.module.state_dict().keys() & {*(self.module._keys_to_ignore_on_save or ())}:
            owner, own = self.owner(name), name.rpartition(".")[2]  # It is not saved, since it can be computed.
            table = getattr(owner, own).detach()
            delattr(owner, own)
            owner.register_buffer(own, table, persistent=False)
        self.expected: dict[str, torch.Tensor] = self.module.state_dict(keep_vars=True)
        """What a checkpoint must supply, on the meta device. Tied names share a tensor."""
        self.names = {module: name for name, module in self.module.named_modules()}
        paths = {"", *self.names.values()}
        self.weights = dict.fromkeys(name for name in self.expected if name.rpartition(".")[0] in paths).keys()
        """One name for each, where a module has several."""
        self._compute_buffers()
        self.slots = take_over_products(self.module)
        for name in self.weights:
            self.assign(
                name, torch.zeros((), dtype=self.dtype_of(name), device=device).expand(self.expected[name].shape)
            )
        self.embedding, self.head = (self._end(each) for each in ("get_input_embeddings", "get_output_embeddings"))
        if self.head:
            self.owner(self.head).is_head = True
        self.layers: list[nn.Module] = []
        """In the order in which they were first seen to run."""
        self.blocks = candidates(self.module, method)
        self.recurrences = {
            each: separate_recurrences(each, self.module.config) for each in self.blocks if self.is_flat
        }
        self.rope_switch = separate_lengths(self.module) if self.is_flat else 0
        for block in self.blocks:
            block.forward = functools.update_wrapper(
                functools.partial(self._through, block, block.forward), block.forward
            )
        self.units: dict[Unit, list[str]] = defaultdict(list)
        self.last_use: dict[str, int] = {}
        self.attributes: list[tuple[nn.Module, str]] = []
        """Where the model keeps something of a sequence on itself."""

    @property
    def count(self) -> int:
        """A model that is not cut counts as one layer."""
        return max(len(self.layers), 1)

    @functools.cached_property
    def biases(self) -> dict[str, Any]:
        return {_bias_of(name): slot for name, slot in self.slots.items() if _bias_of(name) in self.expected}

    @functools.cached_property
    def routers(self) -> set[str]:
        """The matrices beside experts that have an output for each."""
        experts = {
            name.rsplit(".", 2)[0]: len(self.expected[name]) for name in self.slots if self.expected[name].ndim == 3
        }
        return {name for name, slot in self.slots.items() if experts.get(name.rsplit(".", 2)[0]) == slot.outputs}

    def owner(self, name: str) -> Any:
        return self.module.get_submodule(name.rpartition(".")[0])

    def in_layers(self, name: str) -> bool:
        """Rather than being a table of embeddings, or the head."""
        return name != self.head and not isinstance(self.owner(name), nn.Embedding)

    def dtype_of(self, name: str) -> torch.dtype:
        """What a tensor is computed in. Some models keep a few in float32 at any precision."""
        tensor = self.expected[name]
        kept = tensor.is_floating_point() and any(part in name for part in self.module._get_dtype_plan(tensor.dtype))
        return torch.float32 if kept else tensor.dtype

    def assign(self, name: str, tensor: torch.Tensor) -> None:
        wrapped = nn.Parameter(tensor, requires_grad=False) if isinstance(self.expected[name], nn.Parameter) else tensor
        setattr(self.owner(name), name.rpartition(".")[2], wrapped)

    def settle_slots(self, read: set[str]) -> None:
        """A matrix that the model reads itself stays its own. If it reads another later, NaN makes that loud."""
        for owner in {self.owner(name) for name in read & self.slots.keys()}:
            give_back_product(owner)
            self.slots = {name: slot for name, slot in self.slots.items() if self.owner(name) is not owner}
        for name in self.slots:
            filler = torch.full((), torch.nan, dtype=self.dtype_of(name), device=self.device)
            self.assign(name, filler.expand(self.expected[name].shape))

    @contextlib.contextmanager
    def running(self, run: Run) -> Iterator[None]:
        """A pass without a batch uses transformers' own attention."""
        switches, token = self.is_flat and run.batch is None, current_run.set(run)
        try:
            if switches:
                self._attend_with(self.method.attention)
            with torch.no_grad():
                yield
        finally:
            if switches:
                self._attend_with(IMPLEMENTATION)
            current_run.reset(token)

    def flat_forward(self, run: Run, mask: torch.Tensor) -> torch.Tensor:
        """`mask` is [1, batch.size] of ones, which stops transformers from looking for packed sequences."""
        assert run.batch
        ids, positions = (
            each[None, : run.batch.size] for each in (run.batch.placed.token_ids, run.batch.placed.positions)
        )
        output = self.module(
            input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False, return_dict=True
        )
        logits: torch.Tensor = output.logits[0]
        return logits

    def _attend_with(self, implementation: str) -> None:
        for config in self._configs:
            config._attn_implementation = implementation

    @functools.cached_property
    def _configs(self) -> list[PreTrainedConfig]:
        found = (getattr(module, "config", None) for module in self.names)
        return list({id(each): each for each in found if isinstance(each, PreTrainedConfig)}.values())

    def _through(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        run = current_run.get()
        if block not in self.layers:
            if self.units:  # It did not run in the survey, so every stage has its weights.
                return forward(*args, **kwargs)
            self.layers.append(block)
        run.layer, run.calls = self.layers.index(block), 0
        run.note_cache((*args, *kwargs.values()))
        TICKS[0] += 1
        arguments = {str(at): each for at, each in enumerate(args)} | kwargs
        return run.relay.through(run.layer, lambda: forward(*args, **kwargs), arguments)

    def _end(self, getter: str) -> str:
        with contextlib.suppress(NotImplementedError, AttributeError):
            name = f"{self.names.get(getattr(self.module, getter)())}.weight"
            return name if name in self.slots else ""
        return ""

    def _compute_buffers(self) -> None:
        """Rotary frequencies and the like are in no checkpoint. transformers computes them when it initialises."""
        for name, buffer in list(self.module.named_buffers(remove_duplicate=False)):
            if name not in self.expected:
                setattr(self.owner(name), name.rpartition(".")[2], torch.zeros_like(buffer, device=self.device))
        for module in self.module.modules():
            module._is_hf_initialized = all(buffer.is_meta for buffer in module.buffers())
        self.module.initialize_weights()
