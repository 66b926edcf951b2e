"""Proves that the engine computes what transformers does, on a miniature of a model.

On a path that does not suit them most models give wrong logits and no error, so nothing is guessed from a name.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from tensorherd.errors import UnsupportedModel
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.weights.checkpoint import Checkpoint, Layout
from tensorherd.weights.folder import Folder
from tensorherd.worker.engine.backend import Backend
from tensorherd.worker.engine.backend_cpu import CpuBackend
from tensorherd.worker.engine.backend_torch import TorchBackend
from tensorherd.worker.engine.batch import Limits
from tensorherd.worker.engine.hollow import HollowModel
from tensorherd.worker.engine.miniature import random_model, shrink
from tensorherd.worker.engine.stage import Stage, Tensors

TOLERANCE = 2e-4
"""Of the largest logit."""
_CPU = torch.device("cpu")
_LIMITS = Limits(step_tokens=32, max_batch=2, max_context=48, kv_tokens=96)
_PAGES = ([4, 1, 3], [0, 5, 2])
_STEPS = ({0: 13, 1: 5}, {0: 14, 1: 4}, {1: 1, 0: 7}, {0: 1, 1: 1}, {0: 1})
"""Tokens of each sequence in each step: chunked prompts that cross pages and windows, mixed with decoding."""


def _kinds(model: HollowModel) -> list[object]:
    """What sets each layer apart: its tensors' names, and the kind of its cache."""
    prefixes = [f".{index}." for index in range(len(model.layers))]
    return [
        (
            tuple(name.partition(prefix)[2] for name in model.units[index]),
            tuple(bool(a.window) for a in needs.attention),
        )
        for index, (prefix, needs) in enumerate(zip(prefixes, model.needs, strict=True))
    ]


def _miniature_config(config: PreTrainedConfig, model: HollowModel) -> PreTrainedConfig:
    """As few layers as show every kind."""
    kinds = _kinds(model)
    depth = min(max(3, *(kinds.index(kind) + 1 for kind in kinds)), len(kinds))
    small = shrink(config, depth)
    if depth < len(kinds) and _kinds(HollowModel(small, _CPU, torch.float32)) != kinds[:depth]:
        return shrink(config, len(kinds))
    return small


def _logits(stages: Sequence[Stage], sequences: torch.Tensor) -> list[tuple[int, int, torch.Tensor]]:
    """Each sample's sequence, position and logits."""
    done, samples = [0, 0], []
    for counts in _STEPS:
        step = Step()
        for slot, count in counts.items():
            step.segments.append(Segment(slot=slot, start=done[slot], count=count, pages=_PAGES[slot], sample=True))
            step.token_ids.extend(sequences[slot, done[slot] : done[slot] + count].tolist())
            done[slot] += count
        tensors: Tensors = {}
        for stage in stages:
            tensors = stage.run(step, tensors)
        samples += [(slot, done[slot] - 1, row) for slot, row in zip(counts, tensors["logits"].clone(), strict=True)]
    return samples


def prove(config: PreTrainedConfig, model: HollowModel) -> None:
    """Save a miniature, load it cut after every layer on each backend, and raise unless it matches transformers."""
    small = _miniature_config(config, model)
    sequences = torch.randint(1, small.vocab_size, (2, _LIMITS.max_context), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory(prefix="tensorherd-") as folder, torch.no_grad():
        random_model(small).save_pretrained(folder)
        reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        expected = reference(input_ids=sequences, use_cache=False).logits
        source = Checkpoint(Layout(Folder(Path(folder), "the miniature")))
        backends: list[Backend] = [CpuBackend(), TorchBackend(_CPU, torch.float32)]
        for backend in backends:
            stages = [
                Stage(small, source, range(at, at + 1), backend, _LIMITS) for at in range(small.num_hidden_layers)
            ]
            for stage in stages:
                stage.load()
            errors = [(row - expected[slot, at]).abs().max() for slot, at, row in _logits(stages, sequences)]
            error = float(torch.stack(errors).max() / expected.abs().max())
            if not error <= TOLERANCE:
                raise UnsupportedModel(f"cut and batched, a miniature of it differs from transformers by {error:.1e}")
