"""Consecutive layers of a model on one device."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from tensorherd.collectives.group import Group
from tensorherd.v1.model_pb2 import Share, Splitting
from tensorherd.v1.shard_pb2 import Step
from tensorherd.weights.source import Source
from tensorherd.worker.engine.attention import Run, current_run
from tensorherd.worker.engine.backend import Backend
from tensorherd.worker.engine.backend_cpu import CpuBackend
from tensorherd.worker.engine.backend_torch import TorchBackend
from tensorherd.worker.engine.batch import Batch, Limits
from tensorherd.worker.engine.hollow import HollowModel
from tensorherd.worker.engine.loading import Keeping, Loader
from tensorherd.worker.engine.replay import Replay, Workspace
from tensorherd.worker.engine.splitting import keep_share
from tensorherd.worker.engine.tape import Unrecordable

log = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]


def choose_backend(device: str, dtype: str) -> Backend:
    if (device, dtype) == ("cpu", "float32"):
        return CpuBackend()
    return TorchBackend(torch.device(device), getattr(torch, dtype))


class _Left(BaseException):
    """Leaves the model's forward pass after the stage's last layer."""

    def __init__(self, output: Any) -> None:
        self.output = output


class Stage:
    """The whole model, hollow but for `layers`. Earlier layers return what the previous stage sent."""

    def __init__(
        self,
        config: PreTrainedConfig,
        layers: range,
        backend: Backend,
        limits: Limits,
        rank: tuple[Splitting, Share] | None = None,
    ) -> None:
        self._backend, self._limits, self._batch = backend, limits, Batch(limits)
        self._model = model = HollowModel(config, backend.device, backend.dtype)
        if rank:
            keep_share(model, *rank)
        self.is_last = layers.stop == len(model.layers)
        self.vocabulary = len(model.expected[model.units["embedding"][0]])
        ends = ["embedding"] * (layers.start == 0) + ["head"] * self.is_last
        self._names = [name for unit in (*ends, "shared", *layers) for name in model.units[unit]]
        self._pages = {at: [backend.pages(each, limits.pages) for each in model.needs[at].attention] for at in layers}
        self._mask = torch.ones(1, limits.step_tokens, dtype=torch.int64, device=backend.device)
        self._entry = model.needs[layers.start - 1].cut if layers.start else None
        self._exit = model.needs[layers.stop - 1].cut
        self._carried = self._entry.tensors if self._entry else {}
        self._inputs = {
            name: torch.zeros(math.prod(each.shape_for(limits.step_tokens)), dtype=each.dtype, device=backend.device)
            for name, each in self._carried.items()
        }
        self._incoming: Any = None
        self._replays: dict[int, Replay] | None = {} if backend.records else None
        self._workspace = Workspace()
        for layer in model.layers[: layers.start]:
            layer.forward = lambda *_, **__: self._incoming
        if not self.is_last:
            model.layers[layers.stop - 1].register_forward_hook(_leave)

    @property
    def is_recorded(self) -> bool:
        return self._replays is not None

    def load(
        self, source: Source, keeping: Keeping | None = None, show: Callable[[int, int], None] = lambda *_: None
    ) -> None:
        Loader(self._model, source, self._backend, keeping or Keeping()).load(self._names, show)

    @property
    def step_sizes(self) -> list[int]:
        """Largest first, since the first to be recorded sizes the workspace."""
        return sorted({self._padded(tokens) for tokens in range(1, self._limits.step_tokens + 1)}, reverse=True)

    def warm_up(self, size: int) -> None:
        """Record steps of one size before a caller has to wait for that."""
        self._batch.fill(Step())
        self._replay(size)

    def run(self, step: Step, incoming: Mapping[str, torch.Tensor], group: Group | None = None) -> Tensors:
        """Return what the next stage needs, or "logits" [samples, vocabulary]. They last until the next step.

        All the tensor ranks run the same step, and only the first gets the logits.
        """
        batch = self._batch
        batch.fill(step)
        replay = self._replay(self._padded(batch.tokens))
        batch.size = self._padded(batch.tokens) if replay else batch.tokens
        for name, buffer in self._input_views().items():
            buffer.narrow(self._carried[name].token_axis, 0, batch.tokens).copy_(incoming[name])
        outputs: Tensors = self._within_run(replay or self._forward, group)
        if self.is_last:
            return {"logits": outputs["logits"][: batch.samples]}
        return {
            name: each.narrow(self._exit.tensors[name].token_axis, 0, batch.tokens) for name, each in outputs.items()
        }

    def _padded(self, tokens: int) -> int:
        """Products and attention skip the padding, so a few sizes serve every step."""
        return min(1 << (tokens - 1).bit_length(), self._limits.step_tokens)

    def _replay(self, size: int) -> Replay | None:
        if self._replays is not None and size not in self._replays:
            self._batch.size = size
            inputs = [*self._batch.buffers, *self._inputs.values()]
            try:
                self._replays[size] = self._within_run(lambda: Replay(self._forward, inputs, self._workspace))
            except Unrecordable as reason:
                log.debug("steps cannot be recorded, because of %s", reason)
                self._replays = None
        return None if self._replays is None else self._replays[size]

    def _within_run(self, function: Callable[[], Any], group: Group | None = None) -> Any:
        token = current_run.set(Run(self._batch, self._pages, group))
        try:
            with torch.no_grad():
                return function()
        finally:
            current_run.reset(token)

    def _input_views(self) -> Tensors:
        shapes = {name: each.shape_for(self._batch.size) for name, each in self._carried.items()}
        return {name: self._inputs[name][: math.prod(shape)].view(shape) for name, shape in shapes.items()}

    def _forward(self) -> Tensors:
        self._incoming = self._entry and self._entry.to_output(self._input_views())
        try:
            return {"logits": self._model.forward(current_run.get(), self._mask[:, : self._batch.size])}
        except _Left as left:
            return self._exit.to_tensors(left.output)


def _leave(_module: object, _inputs: object, output: Any) -> None:
    raise _Left(output)
