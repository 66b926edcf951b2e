"""Any device and precision, through torch's own operations: MPS, and 16-bit arithmetic on a CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch.nn import functional

from tensorherd.sizes import GATHERED_TOKENS, PAGE_TOKENS, WIDENED_VALUES
from tensorherd.worker.engine.backends.backend import AttentionShape, Matrix, Recorder, Routed, Take
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.formats.quantising import Form, Quantised, paired, unpaired

MAX_PAIRS = 2**19
"""Of queries and keys in one product, which bounds the scores that exist at once."""


class TorchMatrix:
    """Its tensors may lie on the host, and are then copied to the device for each product."""

    def __init__(self, outputs: int, inputs: int, form: Form, dtype: torch.dtype, take: Take) -> None:
        self.inputs, self.form, self._dtype = inputs, form, dtype
        width = -(-inputs // 2) if form.name == "int4" else inputs
        self._values = take((outputs, width), torch.uint8 if form.group else dtype)
        self._scales = take((outputs, -(-inputs // form.group)), torch.int32) if form.group else None

    def fill(self, first: int, rows: torch.Tensor | Quantised) -> None:
        if isinstance(rows, Quantised):
            assert self._scales is not None
            self._scales[first : first + len(rows.scales)] = rows.scales
            rows = paired(rows.levels) if self.form.name == "int4" else rows.levels
        self._values[first : first + len(rows)] = rows

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None, live: torch.Tensor | None = None) -> torch.Tensor:
        x, bias = x.to(self._dtype), bias if bias is None else bias.to(self._dtype)
        if self._scales is None:
            return functional.linear(x, self._values.to(x.device), bias)
        step = max(WIDENED_VALUES // self.inputs, 1)
        blocks = (self._widened(slice(at, at + step), x.device) for at in range(0, len(self._values), step))
        out = torch.cat([functional.linear(x, block) for block in blocks], dim=-1)
        return out if bias is None else out + bias

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return self._widened(indices.to(self._values.device), indices.device)

    def _widened(self, rows: slice | torch.Tensor, device: torch.device) -> torch.Tensor:
        values = self._values[rows].to(device)
        if self._scales is None:
            return values
        levels = unpaired(values, self.inputs) if self.form.name == "int4" else values
        return Quantised(self.form, levels, self._scales[rows].to(device)).widened(self._dtype)


@dataclass(frozen=True)
class _Group:
    """Sequences that attend in one padded product."""

    tokens: torch.Tensor
    """[sequences, queries]: their places in the batch."""
    slots: torch.Tensor
    """[sequences, keys]: their places in the cache. Padding repeats a real key, since a stale one may be NaN."""
    visible: torch.Tensor
    """[sequences, 1, 1, queries, keys]"""


def _token_groups(batch: Batch) -> Iterator[torch.Tensor]:
    """A prompt chunk goes alone, in slices. Single tokens go together, sorted by length so that they pad little."""
    singles, row = [], 0
    for segment in batch.segments:
        end = segment.start + segment.count
        if segment.count == 1:
            singles.append((end, row))
        else:
            yield from torch.arange(row, row + segment.count)[None].split(max(MAX_PAIRS // end, 1), dim=1)
        row += segment.count
    singles.sort(reverse=True)
    while singles:
        count = max(GATHERED_TOKENS // singles[0][0], 1)
        yield torch.tensor([[row] for _, row in singles[:count]])
        del singles[:count]


def _slots(batch: Batch, window: int, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    pages = batch.host.table_for(window)[batch.host.segment_of[tokens], positions // PAGE_TOKENS]
    return pages * PAGE_TOKENS + positions % PAGE_TOKENS


def _layout(batch: Batch, window: int, device: torch.device) -> tuple[torch.Tensor, list[_Group]]:
    """Where the new keys go, and who attends to what."""
    groups = []
    for tokens in _token_groups(batch):
        queries = batch.host.positions[tokens]
        first = (queries[:, :1] + 1 - window).clamp(min=0) if window else torch.zeros_like(queries[:, :1])
        keys = first + torch.arange(int((queries[:, -1:] - first).max()) + 1)
        distance = queries[:, :, None] - keys[:, None, :]
        visible = (distance >= 0) & (distance < window) if window else distance >= 0
        slots = _slots(batch, window, tokens[:, :1], torch.minimum(keys, queries[:, -1:]))
        groups.append(_Group(tokens.to(device), slots.to(device), visible[:, None, None].to(device)))
    return _slots(batch, window, torch.arange(batch.tokens), batch.host.positions[: batch.tokens]).to(device), groups


class TorchPages:
    def __init__(self, shape: AttentionShape, count: int, device: torch.device, dtype: torch.dtype) -> None:
        self._window = shape.window
        self._keys = torch.empty(count * PAGE_TOKENS, shape.kv_heads, shape.key_size, device=device, dtype=dtype)
        self._values = torch.empty(count * PAGE_TOKENS, shape.kv_heads, shape.value_size, device=device, dtype=dtype)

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
        if self._window not in batch.derived:
            batch.derived[self._window] = _layout(batch, self._window, query.device)
        new_slots, groups = cast(tuple[torch.Tensor, list[_Group]], batch.derived[self._window])
        self._keys[new_slots] = key[0].transpose(0, 1).to(self._keys.dtype)
        self._values[new_slots] = value[0].transpose(0, 1).to(self._values.dtype)
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1)).to(self._keys.dtype)
        out: torch.Tensor = queries.new_empty(*queries.shape[:3], value.shape[3])
        for group in groups:
            # s sequences, q queries, k keys, h KV heads, g heads that share one, d the size of a head.
            scores = torch.einsum("sqhgd,skhd->shgqk", queries[group.tokens], self._keys[group.slots]).float() * scale
            if cap:
                scores = torch.tanh(scores / cap) * cap
            scores = scores.masked_fill_(~group.visible, -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks.view(*scores.shape[1:3], 1, 1).expand(*scores.shape[:4], 1)], dim=-1)
            weights = scores.softmax(dim=-1)[..., : group.slots.shape[1]].to(out.dtype)
            out[group.tokens] = torch.einsum("shgqk,skhd->sqhgd", weights, self._values[group.slots])
        return out.flatten(1, 2)[None]


class TorchBackend:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def matrix(self, outputs: int, inputs: int, form: Form, take: Take | None = None) -> TorchMatrix:
        return TorchMatrix(outputs, inputs, form, self.dtype, take or self._take)

    def routed(self, experts: Sequence[Matrix]) -> Routed | None:
        return None

    def pages(self, shape: AttentionShape, count: int) -> TorchPages:
        return TorchPages(shape, count, self.device, self.dtype)

    def recorder(self) -> Recorder | None:
        return None

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)
