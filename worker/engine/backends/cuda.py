"""CUDA: cuBLAS for plain products, our kernels in Triton for the rest, and each size of step as CUDA graphs."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

from tensorherd.worker.engine.backends import trials
from tensorherd.worker.engine.backends.backend import AttentionShape, Matrix, Recorder, Take
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.backends.portable import TorchBackend, TorchMatrix, TorchPages
from tensorherd.worker.engine.formats.quantising import Form
from tensorherd.worker.engine.gpu import attention, elementwise, products
from tensorherd.worker.engine.recording.fusion import Kernels
from tensorherd.worker.engine.recording.graphs import Graphs
from tensorherd.worker.engine.recording.replay import Replay, Runner
from tensorherd.worker.engine.recording.tape import launch, opaque

log = logging.getLogger(__name__)
M = TypeVar("M", bound=TorchMatrix)
Pairs = Iterable[tuple[torch.Tensor, ...]]


class TritonMatrix(TorchMatrix):
    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None, live: torch.Tensor | None = None) -> torch.Tensor:
        if x.shape[-1] != self.inputs:
            raise ValueError(f"expected rows of {self.inputs}, not {list(x.shape)}")
        resident = self._values.device == x.device
        if resident and self._scales is None:
            return super().multiply(x, bias)
        out = torch.empty((*x.shape[:-1], len(self._values)), dtype=self._dtype, device=x.device)
        # A graph cannot hold a copy from the host's pageable memory.
        return (launch if resident else opaque)(self._multiply_into, out, x, bias)

    def weights(self, device: torch.device) -> products.Weights:
        scales = None if self._scales is None else self._scales.to(device)
        return products.Weights(self.form, self._values.to(device), scales)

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
    """It raises if Triton cannot run here. What a kernel fails its trial on is left to torch's operations."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.kernels = Kernels(elementwise.norm, elementwise.rotate, elementwise.combine, dtype)
        self._verdicts, self._has_graphs = dict[tuple[object, ...], bool](), True
        ones = torch.ones(16, dtype=dtype, device=device)
        elementwise.norm(torch.empty_like(ones), ones, ones, 0.0)

    def matrix(self, outputs: int, inputs: int, form: Form, take: Take | None = None) -> TorchMatrix:
        kind = TritonMatrix if not form.group or self._passes(self._try_products, inputs, form) else TorchMatrix
        return kind(outputs, inputs, form, self.dtype, take or self._take)

    def routed(self, experts: Sequence[Matrix]) -> _TritonExperts | None:
        own = [each for each in experts if isinstance(each, TritonMatrix)]
        passes = len(own) == len(experts) and self._passes(self._try_experts, own[0].inputs, own[0].form)
        return _TritonExperts([each.weights(self.device) for each in own], self.dtype) if passes else None

    def pages(self, shape: AttentionShape, count: int) -> TorchPages:
        passes = self._passes(self._try_attention, shape)
        self._has_graphs &= passes
        return (TritonPages if passes else TorchPages)(shape, count, self.device, self.dtype)

    def recorder(self) -> Recorder | None:
        return functools.partial(Replay, runner=self.runner()) if self._has_graphs else None

    def runner(self) -> Runner:
        return Graphs(self.device, self.kernels)

    def _passes(self, trial: Callable[..., Pairs], *sizes: object) -> bool:
        if (key := (trial.__name__, *sizes)) not in self._verdicts:
            try:
                for found, expected in trial(*sizes):
                    tolerance = max(8 * torch.finfo(self.dtype).eps, 1e-3)
                    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
                self._verdicts[key] = True
            except Exception as error:
                log.warning("a kernel failed its trial on %s, so torch does that, more slowly: %s", sizes, error)
                self._verdicts[key] = False
        return self._verdicts[key]

    def _try_attention(self, shape: AttentionShape) -> Pairs:
        both = (kind(shape, trials.PAGES, self.device, self.dtype) for kind in (TritonPages, TorchPages))
        return zip(*(trials.attention(self, each, shape) for each in both), strict=True)

    def _try_products(self, inputs: int, form: Form) -> Pairs:
        both = (self._random_matrix(kind, inputs, form) for kind in (TritonMatrix, TorchMatrix))
        return zip(*(trials.products(self, each, inputs) for each in both), strict=True)

    def _try_experts(self, inputs: int, form: Form) -> Pairs:
        matrices = [self._random_matrix(TritonMatrix, inputs, form, seed) for seed in range(trials.EXPERTS)]
        routed = _TritonExperts([each.weights(self.device) for each in matrices], self.dtype)
        for x, chosen in trials.routings(self, inputs):
            every = torch.stack([each.multiply(x, None) for each in matrices], dim=1)
            yield routed(x, chosen, None, None), every.take_along_dim(chosen[..., None], dim=1)

    def _random_matrix(self, kind: type[M], inputs: int, form: Form, seed: int = 0) -> M:
        trials.fill(matrix := kind(trials.OUTPUTS, inputs, form, self.dtype, self._take), inputs, form, seed)
        return matrix
