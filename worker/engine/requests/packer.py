"""Packs the rows of several tasks into padded batches, and hands their outputs back."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from tensorherd.errors import TensorherdError
from tensorherd.sizes import PASS_TOKENS
from tensorherd.v1.model_pb2 import Method
from tensorherd.v1.shard_pb2 import PaddedBatch
from tensorherd.wire.status import from_message
from tensorherd.worker.engine.model.relay import Tensors
from tensorherd.worker.engine.requests.tasks import Task, Work

LOOK_AHEAD = 256
MOST_PADDING = 1.3
_NOT_FINITE = "the model's outputs are not finite; check its weights, or its --dtype"
Outcome = tuple[Task, Sequence[int], Tensors | TensorherdError]


class Packer:
    """As many batches are in flight as there are stages. One that fails goes again row by row."""

    def __init__(self, method: Method, padding: int) -> None:
        self._method, self._padding = method, padding
        self._waiting, self._in_flight = deque[Work](), deque[list[Work]]()

    def add(self, task: Task) -> None:
        self._waiting.extend(task.works)

    def remove(self, task: Task) -> None:
        if task.rows_left:
            task.rows_left, self._waiting = 0, deque(work for work in self._waiting if work.task is not task)

    def reset(self) -> None:
        while self._in_flight:
            self._waiting.extendleft(work for work in reversed(self._in_flight.pop()) if work.task.rows_left)

    def next_batch(self, stages: int) -> tuple[PaddedBatch, Tensors] | None:
        if not self._waiting or len(self._in_flight) >= stages:
            return None
        works = [self._waiting.popleft()]
        for work in list(itertools.islice(self._waiting, LOOK_AHEAD)):
            if self._joins(works, work):
                works.append(work)
                self._waiting.remove(work)
        self._in_flight.append(works)
        length = max(work.length for work in works)

        def padded(work: Work, name: str) -> torch.Tensor:
            filler = self._padding if name == "input_ids" else 0
            return torch.nn.functional.pad(work.inputs[name], (0, length - work.length), value=filler)

        inputs = {name: torch.cat([padded(work, name) for work in works]) for name in works[0].inputs}
        return PaddedBatch(pooled=works[0].pooled), inputs

    def complete(self, batch: PaddedBatch, outputs: Tensors) -> Iterator[Outcome]:
        """Take the result of the oldest batch in flight."""
        works, failed = self._in_flight.popleft(), batch.passage.HasField("error")
        if failed and sum(len(work.rows) for work in works) > 1:
            rows = [replace(row, alone=True) for work in works if work.task.rows_left for row in work.split(1)]
            self._waiting.extendleft(reversed(rows))
            return
        for work, end in zip(works, itertools.accumulate(len(work.rows) for work in works), strict=True):
            task = work.task
            if not task.rows_left:
                continue
            if failed:
                yield task, (), from_message(batch.passage.error)
            elif task.is_check and any(each.isnan().any() for each in outputs.values()):
                yield task, (), TensorherdError(_NOT_FINITE)
            else:
                task.rows_left -= len(work.rows) or 1
                own = slice(end - len(work.rows), end) if work.rows else ...
                yield task, work.rows, {} if task.is_check else {name: each[own] for name, each in outputs.items()}

    def _joins(self, works: Sequence[Work], work: Work) -> bool:
        first, everyone = works[0], (*works, work)
        mixes = self._method.rowwise and all(each.rows and not each.alone for each in (first, work))
        if not mixes or first.pooled != work.pooled:
            return False
        size = sum(len(each.rows) for each in everyone) * max(each.length for each in everyone)
        if first.pooled and self._method.pads:
            return size <= min(PASS_TOKENS, MOST_PADDING * sum(len(each.rows) * each.length for each in everyone) + 64)
        return size <= PASS_TOKENS and _row_form(first) == _row_form(work)


def _row_form(work: Work) -> dict[str, tuple[torch.dtype, torch.Size]]:
    return {name: (each.dtype, each.shape[1:]) for name, each in work.inputs.items()}
