"""Runs a stage's layers on many sequences as one flat batch, with a paged cache."""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensorherd.collectives.group import Group
from tensorherd.v1.shard_pb2 import Step
from tensorherd.worker.engine.backends.backend import Backend
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.model.attention import Run, current_run
from tensorherd.worker.engine.model.relay import Left, Relay, Tensors
from tensorherd.worker.engine.model.survey import Survey, resized
from tensorherd.worker.engine.recording.tape import Unrecordable
from tensorherd.worker.engine.ticks import compiling

log = logging.getLogger(__name__)


class Flat:
    def __init__(self, survey: Survey, layers: range, backend: Backend, limits: Limits) -> None:
        self._survey, self._model, self._layers = survey, survey.model, layers
        self._limits, self._batch = limits, Batch(limits, backend.device)
        self._pages = {
            at: [backend.pages(each, limits.pool(windowed=bool(each.window))) for each in survey.attention[at]]
            for at in layers
        }
        self._mask = torch.ones(1, limits.step_tokens, dtype=torch.int64, device=backend.device)
        self._inputs = {
            name: torch.zeros(math.prod(each.shape_for(limits.step_tokens)), dtype=each.dtype, device=backend.device)
            for name, each in survey.carried.items()
            if layers.start in each.layers
        }
        self._record, self._replays = backend.recorder(), dict[int, Callable[[], Any]]()

    @property
    def is_recorded(self) -> bool:
        return self._record is not None

    @property
    def step_sizes(self) -> list[int]:
        return sorted({self._padded(tokens) for tokens in range(1, self._limits.step_tokens + 1)})

    def warm_up(self, size: int) -> None:
        """Record steps of one size before a caller has to wait for that."""
        self._batch.fill(Step())
        self._replay(size)

    def run(self, step: Step, incoming: Mapping[str, torch.Tensor], group: Group | None) -> Tensors:
        batch, carried = self._batch, self._survey.carried
        batch.fill(step)
        replay = self._replay(self._padded(batch.tokens))
        batch.size = self._padded(batch.tokens) if replay else batch.tokens
        for name, buffer in self._input_views().items():
            buffer.narrow(carried[name].token_axis, 0, batch.tokens).copy_(incoming[name], non_blocking=True)
        outputs: Tensors = self._within_run(replay or self._forward, group)
        if "logits" in outputs:
            return {"logits": outputs["logits"][: batch.samples]}
        return {name: each.narrow(carried[name].token_axis, 0, batch.tokens) for name, each in outputs.items()}

    def _padded(self, tokens: int) -> int:
        """Products and attention skip the padding, so a few sizes serve every step."""
        return min(1 << (tokens - 1).bit_length(), self._limits.step_tokens)

    def _replay(self, size: int) -> Callable[[], Any] | None:
        if self._record and size not in self._replays:
            self._batch.size = size
            inputs = [self._batch.placed.memory, *self._inputs.values()]
            try:
                with compiling():
                    record = functools.partial(self._record, self._forward, inputs)
                    self._replays[size] = self._within_run(record, recording=True)
            except Unrecordable as reason:
                level = logging.DEBUG if self._mask.is_cpu else logging.WARNING  # The proof tries much that fails.
                log.log(level, "steps run through Python, so more slowly, because of %s", reason)
                self._record, self._replays = None, {}
        return self._replays.get(size)

    def _within_run(self, function: Callable[[], Any], group: Group | None = None, *, recording: bool = False) -> Any:
        with self._model.running(Run(self._relay(), self._batch, self._pages, group, recording)):
            return function()

    def _relay(self) -> Relay:
        model, resize = self._model, functools.partial(resized, tokens=self._batch.size)
        return Relay(self._layers, model.count, model.last_use, model.device, resize)

    def _input_views(self) -> Tensors:
        shapes = {name: self._survey.carried[name].shape_for(self._batch.size) for name in self._inputs}
        return {name: self._inputs[name][: math.prod(shape)].view(shape) for name, shape in shapes.items()}

    def _forward(self) -> Tensors:
        run = current_run.get()
        relay = run.relay
        assert isinstance(relay, Relay)
        relay.outlines, relay.tensors = dict(self._survey.outlines), self._input_views()
        try:
            return {"logits": self._model.flat_forward(run, self._mask[:, : self._batch.size])}
        except Left:
            return {name: each for name, each in relay.carried().items() if name in self._survey.carried}
