"""CUDA: torch's products, our paged attention in Triton, and each size of step as a CUDA graph."""

import importlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorherd.sizes import PAGE_TOKENS
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.worker.engine.backends.backend import AttentionShape, Recorder
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.backends.portable import TorchBackend, TorchPages
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.recording.tape import Kind, Unrecordable, record

log = logging.getLogger(__name__)


class TritonPages(TorchPages):
    def attend(
        self,
        batch: Batch,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        cap: float,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        kernels = importlib.import_module(f"{__package__}.triton_attention")  # Triton comes only with torch for CUDA.
        options = (batch.pages(self._window), self._window, scale, cap, sinks)
        out: torch.Tensor = kernels.attend(query, (key, value), (self._keys, self._values), *options)
        return out


class _Graphs:
    """The graphs of one stage never run at once, so they share their memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        # A graph would silently leave out Python that must run at each step, and a tape finds that.
        if any(operation.kind is Kind.OPAQUE for operation in record(step, inputs)[0]):
            raise Unrecordable("Python that depends on the batch")
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                result = step()
        except RuntimeError as error:
            torch.cuda.set_stream(stream)  # torch leaves a failed capture on its own stream.
            log.warning("steps run without CUDA graphs, so more slowly: %s", error)
            raise Unrecordable(str(error)) from None

        def replay() -> Any:
            graph.replay()
            return result

        return replay


class CudaBackend(TorchBackend):
    """Each shape of attention is first checked against torch's operations, which serve wherever Triton cannot."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._kinds: dict[AttentionShape, type[TorchPages]] = {}
        if device.type == "cuda":
            torch.cuda.set_device(device)

    def pages(self, shape: AttentionShape, count: int) -> TorchPages:
        if shape not in self._kinds:
            try:
                found, expected = (self._try(kind, shape) for kind in (TritonPages, TorchPages))
                torch.testing.assert_close(found, expected, rtol=0, atol=max(8 * torch.finfo(self.dtype).eps, 1e-3))
                self._kinds[shape] = TritonPages
            except Exception as error:
                log.warning("attention runs without Triton, and steps without graphs, so more slowly: %s", error)
                self._kinds[shape] = TorchPages
        return self._kinds[shape](shape, count, self.device, self.dtype)

    def recorder(self) -> Recorder | None:
        return None if TorchPages in self._kinds.values() else _Graphs()

    def _try(self, kind: type[TorchPages], shape: AttentionShape) -> torch.Tensor:
        tokens, chance = 5 * PAGE_TOKENS, torch.Generator().manual_seed(0)
        batch = Batch(Limits(tokens, 1, tokens, tokens), self.device)
        batch.fill(Step(token_ids=[0] * tokens, segments=[Segment(count=tokens, pages=[3, 0, 4, 1, 2])]))
        sizes = ((shape.group, shape.key_size), (1, shape.key_size), (1, shape.value_size))
        query, key, value = (
            torch.randn(1, group * shape.kv_heads, tokens, size, generator=chance).to(self.device, self.dtype)
            for group, size in sizes
        )
        return kind(shape, 5, self.device, self.dtype).attend(batch, query, key, value, shape.key_size**-0.5, 0, None)
