"""CUDA: cuBLAS for plain products, our kernels in Triton for the rest, and each size of step as CUDA graphs."""

import functools
import logging
from collections.abc import Sequence

import torch

from tensorherd.sizes import PAGE_TOKENS
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.worker.engine.backends.backend import AttentionShape, Matrix, Recorder, Take
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.backends.portable import TorchBackend, TorchMatrix, TorchPages
from tensorherd.worker.engine.formats.quantising import Form
from tensorherd.worker.engine.gpu import attention, elementwise, products
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.recording.fusion import Kernels
from tensorherd.worker.engine.recording.graphs import Graphs
from tensorherd.worker.engine.recording.replay import Replay, Runner
from tensorherd.worker.engine.recording.tape import launch, opaque

log = logging.getLogger(__name__)


class TritonMatrix(TorchMatrix):
    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None, live: torch.Tensor | None = None) -> torch.Tensor:
        if x.shape[-1] != self._inputs:
            raise ValueError(f"expected rows of {self._inputs}, not {list(x.shape)}")
        resident = self._values.device == x.device
        if resident and self._scales is None:
            return super().multiply(x, bias)
        out = torch.empty((*x.shape[:-1], len(self._values)), dtype=self._dtype, device=x.device)
        # A graph cannot hold a copy from the host's pageable memory.
        return (launch if resident else opaque)(self._multiply_into, out, x, bias)

    def weights(self, device: torch.device) -> products.Weights:
        scales = None if self._scales is None else self._scales.to(device)
        return products.Weights(self._form, self._values.to(device), scales)

    def _multiply_into(self, out: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None) -> None:
        if self._scales is None:
            out.copy_(super().multiply(x, bias))
        elif out.numel():
            products.multiply(out, x.to(self._dtype).contiguous(), self.weights(x.device), bias)


class _TritonExperts:
    def __init__(self, weights: Sequence[products.Weights], dtype: torch.dtype) -> None:
        self._weights, self._dtype, first = weights, dtype, weights[0]
        offsets = [[_offset(each.values, first.values), _offset(each.scales, first.scales)] for each in weights]
        self._offsets = torch.tensor(offsets, device=first.values.device)

    def __call__(
        self, x: torch.Tensor, chosen: torch.Tensor, biases: torch.Tensor | None, live: torch.Tensor | None
    ) -> torch.Tensor:
        first = self._weights[0]
        out = torch.empty((*chosen.shape, len(first.values)), dtype=self._dtype, device=x.device)
        operands = (x.to(self._dtype).contiguous(), first, biases, self._offsets, chosen.long().contiguous())
        return launch(products.multiply_routed, out, *operands)


def _offset(tensor: torch.Tensor | None, first: torch.Tensor | None) -> int:
    if tensor is None or first is None:
        return 0
    offset, rest = divmod(tensor.data_ptr() - first.data_ptr(), products.ALIGNMENT * tensor.itemsize)
    assert not rest, "torch aligns what it allocates to 64 bytes or more"
    return offset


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
        caches, pages = (self._keys, self._values), batch.pages(self._window)
        launch(attention.store, *caches, key, value, pages)
        shape = (1, query.shape[2], query.shape[1], value.shape[3])
        out = torch.empty(shape, dtype=self._values.dtype, device=query.device)
        return launch(attention.attend, out, query, *caches, pages, self._window, scale, cap, sinks)


class CudaBackend(TorchBackend):
    """It raises if Triton cannot run here. A shape of attention that fails its check is left to torch."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._kinds: dict[AttentionShape, type[TorchPages]] = {}
        self.kernels = Kernels(elementwise.norm, elementwise.rotate, elementwise.combine, dtype)
        ones = torch.ones(16, dtype=dtype, device=device)
        elementwise.norm(torch.empty_like(ones), ones, ones, 0.0)

    def matrix(self, outputs: int, inputs: int, form: Form, take: Take | None = None) -> TritonMatrix:
        return TritonMatrix(outputs, inputs, form, self.dtype, take or self._take)

    def routed(self, experts: Sequence[Matrix]) -> _TritonExperts | None:
        own = [each.weights(self.device) for each in experts if isinstance(each, TritonMatrix)]
        return _TritonExperts(own, self.dtype) if len(own) == len(experts) else None

    def pages(self, shape: AttentionShape, count: int) -> TorchPages:
        if shape not in self._kinds:
            try:
                for tokens in (PAGE_TOKENS, 5 * PAGE_TOKENS):  # Decoding and prompts have their own tiles.
                    found, expected = (self._try(kind, shape, tokens) for kind in (TritonPages, TorchPages))
                    torch.testing.assert_close(found, expected, rtol=0, atol=max(8 * torch.finfo(self.dtype).eps, 1e-3))
                self._kinds[shape] = TritonPages
            except Exception as error:
                log.warning("attention runs without Triton, and steps without graphs, so more slowly: %s", error)
                self._kinds[shape] = TorchPages
        return self._kinds[shape](shape, count, self.device, self.dtype)

    def recorder(self) -> Recorder | None:
        return None if TorchPages in self._kinds.values() else functools.partial(Replay, runner=self.runner())

    def runner(self) -> Runner:
        return Graphs(self.device, self.kernels)

    def _try(self, kind: type[TorchPages], shape: AttentionShape, tokens: int) -> torch.Tensor:
        batch, chance = Batch(Limits(tokens, 1, 256, 256), self.device), torch.Generator().manual_seed(0)
        batch.fill(Step(token_ids=[0] * tokens, segments=[Segment(count=tokens, pages=[3, 0, 4, 1, 2])]))
        sizes = ((shape.group, shape.key_size), (1, shape.key_size), (1, shape.value_size))
        query, key, value = (
            torch.randn(1, group * shape.kv_heads, tokens, size, generator=chance).to(self.device, self.dtype)
            for group, size in sizes
        )
        return kind(shape, 5, self.device, self.dtype).attend(batch, query, key, value, shape.key_size**-0.5, 0.0, None)
