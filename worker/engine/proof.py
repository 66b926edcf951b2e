"""Proves that the engine computes what transformers does, on a miniature of a model.

On a path that does not suit them most models give wrong logits and no error, so nothing is guessed from a name.
"""

import functools
import logging
import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from tensorherd.collectives.group import Group
from tensorherd.collectives.meeting import Meeting
from tensorherd.errors import UnsupportedModel
from tensorherd.v1.link_pb2 import Envelope, Parcel
from tensorherd.v1.model_pb2 import Share, Splitting
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.weights.checkpoint import Checkpoint, Layout
from tensorherd.weights.folder import Folder
from tensorherd.wire.compression import Compression
from tensorherd.worker.engine.backend import Backend
from tensorherd.worker.engine.backend_cpu import CpuBackend
from tensorherd.worker.engine.backend_torch import TorchBackend
from tensorherd.worker.engine.batch import Limits
from tensorherd.worker.engine.hollow import HollowModel
from tensorherd.worker.engine.miniature import random_model, shrink
from tensorherd.worker.engine.splitting import measure
from tensorherd.worker.engine.stage import Stage, Tensors

log = logging.getLogger(__name__)

T = TypeVar("T")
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


def _logits(
    stages: Sequence[Stage], sequences: torch.Tensor, group: Group | None = None
) -> list[tuple[int, int, torch.Tensor]]:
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
            tensors = stage.run(step, tensors, group)
        samples += [(slot, done[slot] - 1, row) for slot, row in zip(counts, tensors["logits"].clone(), strict=True)]
    return samples


def in_step(ranks: Sequence[Callable[[Group], T]]) -> list[T]:
    """Run the ranks of a group on threads of this process."""

    def post(sender: int, receivers: Iterable[int], parcel: Parcel) -> None:
        for receiver in receivers:
            meetings[receiver].take(sender, Envelope.FromString(parcel.header), parcel)

    def run(rank: int) -> T:
        try:
            return ranks[rank](Group(meetings[rank], Compression("none")))
        except Exception as error:
            errors.append(error)
            for meeting in meetings:
                meeting.end()
            raise errors[0] from None

    size, errors = len(ranks), list[Exception]()
    meetings = [Meeting(1, rank, size, functools.partial(post, rank), math.inf) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


class _Trial:
    """A miniature that has been saved, and what transformers makes of it."""

    def __init__(self, config: PreTrainedConfig, folder: str) -> None:
        self._config, chance = config, torch.Generator().manual_seed(0)
        self._sequences = torch.randint(1, config.vocab_size, (2, _LIMITS.max_context), generator=chance)
        random_model(config).save_pretrained(folder)
        reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self._expected = reference(input_ids=self._sequences, use_cache=False).logits
        self._source = Checkpoint(Layout(Folder(Path(folder), "the miniature")))

    def cut(self, backend: Backend) -> None:
        stages = [self._stage(range(at, at + 1), backend) for at in range(self._config.num_hidden_layers)]
        self._compare(_logits(stages, self._sequences), "cut and batched")

    def split(self, *, gathered: bool) -> None:
        splitting = measure(HollowModel(self._config, _CPU, torch.float32), gathered=gathered)
        if splitting.heads < 2:
            raise UnsupportedModel("its miniature cannot be split")
        layers, backend = range(self._config.num_hidden_layers), TorchBackend(_CPU, torch.float32)
        stages = [self._stage(layers, backend, (splitting, share)) for share in _two_shares(splitting)]
        ranks = [functools.partial(_logits, [stage], self._sequences) for stage in stages]
        self._compare(in_step(ranks)[0], "split between two ranks")

    def _stage(self, layers: range, backend: Backend, rank: tuple[Splitting, Share] | None = None) -> Stage:
        stage = Stage(self._config, layers, backend, _LIMITS, rank)
        stage.load(self._source)
        return stage

    def _compare(self, samples: list[tuple[int, int, torch.Tensor]], how: str) -> None:
        errors = [(row - self._expected[slot, at]).abs().max() for slot, at, row in samples]
        error = float(torch.stack(errors).max() / self._expected.abs().max())
        if not error <= TOLERANCE:
            raise UnsupportedModel(f"{how}, a miniature of it differs from transformers by {error:.1e}")


def _two_shares(splitting: Splitting) -> list[Share]:
    """Uneven ones."""
    heads, parts = (0, 1, splitting.heads), (0, max(splitting.parts // 3, 1), splitting.parts)
    return [
        Share(
            rank=at, ranks=2, first_head=heads[at], end_head=heads[at + 1], first_part=parts[at], end_part=parts[at + 1]
        )
        for at in range(2)
    ]


def prove(config: PreTrainedConfig, model: HollowModel) -> Splitting:
    """Raise unless a miniature, cut after every layer, matches transformers on each backend.

    Return the best way to split the model between tensor ranks that matches too.
    """
    with tempfile.TemporaryDirectory(prefix="tensorherd-") as folder, torch.no_grad():
        trial = _Trial(_miniature_config(config, model), folder)
        trial.cut(CpuBackend())
        trial.cut(TorchBackend(_CPU, torch.float32))
        for gathered in (False, True):
            try:
                if (splitting := measure(model, gathered=gathered)).heads > 1:
                    trial.split(gathered=gathered)
                return splitting
            except Exception as error:
                log.debug("a way to split the model is not proved", exc_info=True)
                refusal = str(error)
    return Splitting(heads=1, refusal=refusal)
