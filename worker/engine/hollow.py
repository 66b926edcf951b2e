"""A transformers model without weights: it takes no memory, yet runs, which shows what each layer needs."""

import copy
import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping

from tensorherd.errors import UnsupportedModel
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.worker.engine.attention import IMPLEMENTATION, Run, current_run
from tensorherd.worker.engine.backend import AttentionShape
from tensorherd.worker.engine.batch import Batch, Limits
from tensorherd.worker.engine.kernels.program import TICKS
from tensorherd.worker.engine.transforms import separate_recurrences, take_over_products

_SURVEY_TOKENS = 11
"""A size that no other dimension is likely to have."""


@dataclass(frozen=True)
class Carried:
    """One tensor that a layer hands to the next."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    token_axis: int

    def shape_for(self, tokens: int) -> tuple[int, ...]:
        return (*self.shape[: self.token_axis], tokens, *self.shape[self.token_axis + 1 :])


class Cut:
    """What a layer returns, as named tensors. Whatever does not grow with the tokens is left behind."""

    def __init__(self, output: Any) -> None:
        leaves, self._structure = tree_flatten(output)
        self.tensors = {
            str(index): Carried(tuple(leaf.shape), leaf.dtype, leaf.shape.index(_SURVEY_TOKENS))
            for index, leaf in enumerate(leaves)
            if torch.is_tensor(leaf) and leaf.shape.count(_SURVEY_TOKENS) == 1
        }

    def to_tensors(self, output: Any) -> dict[str, torch.Tensor]:
        leaves, _ = tree_flatten(output)
        return {name: leaves[int(name)] for name in self.tensors}

    def to_output(self, tensors: dict[str, torch.Tensor]) -> Any:
        return tree_unflatten([tensors.get(str(index)) for index in range(self._structure.num_leaves)], self._structure)


@dataclass(frozen=True)
class LayerNeeds:
    attention: tuple[AttentionShape, ...]
    state_bytes: int
    cut: Cut


class HollowModel:
    def __init__(self, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        with torch.device("meta"):
            self.module: Any = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=dtype, attn_implementation=IMPLEMENTATION, trust_remote_code=False
            ).eval()
        self.conversions = get_model_conversion_mapping(self.module)
        self.expected: dict[str, torch.Tensor] = self.module.state_dict(keep_vars=True)
        """What a checkpoint must supply, on the meta device. Tied names share a tensor."""
        self._names = {module: name for name, module in self.module.named_modules()}
        self.layers = _find_layers(self.module)
        self._compute_buffers()
        self.slots = take_over_products(self.module)
        for name, tensor in self.expected.items():
            # If the model reads a matrix behind our back, NaN makes that loud.
            filler = torch.nan if name in self.slots else 0
            self.assign(name, torch.full((), filler, dtype=self.dtype_of(name), device=device).expand(tensor.shape))
        self.module.get_output_embeddings().is_head = True
        self.biases = {
            bias: slot
            for name, slot in self.slots.items()
            if (bias := f"{name.removesuffix('weight')}bias" if name.endswith(".weight") else f"{name}_bias")
            in self.expected
        }
        self._recurrences = [separate_recurrences(layer, self.module.config) for layer in self.layers]
        for index, layer in enumerate(self.layers):
            layer.register_forward_pre_hook(functools.partial(_enter_layer, index))
        self.kv_heads = self.survey()
        """Of each module that attends, before any is split."""

    def in_layers(self, name: str) -> bool:
        return name.startswith(f"{self._names[self.layers]}.")

    @functools.cached_property
    def routers(self) -> set[str]:
        """The matrices beside experts that have an output for each."""
        experts = {
            name.rsplit(".", 2)[0]: len(self.expected[name]) for name in self.slots if self.expected[name].ndim == 3
        }
        return {name for name, slot in self.slots.items() if experts.get(name.rsplit(".", 2)[0]) == slot.outputs}

    def dtype_of(self, name: str) -> torch.dtype:
        """What a tensor is computed in. Some models keep a few in float32 at any precision."""
        tensor = self.expected[name]
        kept = tensor.is_floating_point() and any(part in name for part in self.module._get_dtype_plan(tensor.dtype))
        return torch.float32 if kept else tensor.dtype

    def assign(self, name: str, tensor: torch.Tensor) -> None:
        path, _, leaf = name.rpartition(".")
        wrapped = nn.Parameter(tensor, requires_grad=False) if isinstance(self.expected[name], nn.Parameter) else tensor
        setattr(self.module.get_submodule(path), leaf, wrapped)

    @functools.cached_property
    def units(self) -> dict[int | str, list[str]]:
        """The names of the tensors of each layer, and of "embedding", "head" and "shared"."""
        ends = {"embedding": self.module.get_input_embeddings(), "head": self.module.get_output_embeddings()}
        stack, units = f"{self._names[self.layers]}.", defaultdict[int | str, list[str]](list)
        for name in self.expected:
            end = next((end for end, module in ends.items() if name == f"{self._names[module]}.weight"), "shared")
            units[int(name.removeprefix(stack).partition(".")[0]) if name.startswith(stack) else end].append(name)
        return units

    def forward(self, run: Run, mask: torch.Tensor) -> torch.Tensor:
        """`mask` is [1, batch.size] of ones, which stops transformers from looking for packed sequences."""
        ids, positions = (
            each[None, : run.batch.size].to(self.device) for each in (run.batch.token_ids, run.batch.positions)
        )
        output = self.module(
            input_ids=ids, position_ids=positions, attention_mask=mask, use_cache=False, return_dict=True
        )
        logits: torch.Tensor = output.logits[0]
        return logits

    def _compute_buffers(self) -> None:
        """Rotary frequencies and the like are in no checkpoint. transformers computes them when it initialises."""
        for name, buffer in list(self.module.named_buffers(remove_duplicate=False)):
            if name not in self.expected:
                path, _, leaf = name.rpartition(".")
                setattr(self.module.get_submodule(path), leaf, torch.zeros_like(buffer, device=self.device))
        for module in self.module.modules():
            module._is_hf_initialized = all(buffer.is_meta for buffer in module.buffers(recurse=False))
        self.module.initialize_weights()

    def survey(self) -> dict[nn.Module, int]:
        """Find each layer's `needs`, and return the KV heads of each module that attends."""
        batch = Batch(Limits(_SURVEY_TOKENS, 1, _SURVEY_TOKENS, _SURVEY_TOKENS))
        batch.fill(Step(token_ids=[0] * _SURVEY_TOKENS, segments=[Segment(count=_SURVEY_TOKENS, pages=[0])]))
        run, cuts, recurrences = Run(batch, pages=None), [], self._recurrences
        hooks = [
            each.register_forward_hook(lambda _, __, out: cuts.append((run.layer, Cut(out)))) for each in self.layers
        ]
        token = current_run.set(run)
        try:
            with torch.no_grad():
                self.forward(run, torch.ones(1, _SURVEY_TOKENS, dtype=torch.int64, device=self.device))
        finally:
            current_run.reset(token)
        for hook in hooks:
            hook.remove()
        if [index for index, _ in cuts] != list(range(len(self.layers))):
            raise UnsupportedModel("its layers do not run once each, in order")
        if not run.shapes and not any(recurrences):
            raise UnsupportedModel("its attention does not go through transformers' attention interface")
        self.needs = [
            LayerNeeds(tuple(run.shapes[index]), sum(each.state_bytes for each in recurrences[index]), cut)
            for index, cut in cuts
        ]
        return run.kv_heads


def _enter_layer(index: int, *_: object) -> None:
    run = current_run.get()
    run.layer, run.calls = index, 0
    TICKS[0] += 1


def _find_layers(model: Any) -> nn.ModuleList:
    """The decoder's outermost list of modules that holds the most parameters."""
    stacks = [
        module
        for name, module in model.get_decoder().named_modules()
        if isinstance(module, nn.ModuleList) and not any(part.isdigit() for part in name.split("."))
    ]
    if not stacks:
        raise UnsupportedModel("it has no list of layers")
    return max(stacks, key=lambda stack: sum(each.numel() for each in stack.parameters()))
