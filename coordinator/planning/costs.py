"""What each part of a model takes in one precision on one kind of device."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorherd.coordinator.defaults import batch_for, context_for, goes_by_example
from tensorherd.coordinator.planning.offers import Offer
from tensorherd.sizes import (
    GATHERED_TOKENS,
    PAGE_TOKENS,
    PASS_TOKENS,
    QUANTISED_GROUP,
    WIDENED_VALUES,
    pages_for,
    sampled_rows,
    window_pages,
)
from tensorherd.specs import DeploymentSpec
from tensorherd.v1.model_pb2 import Method, ModelProfile, Unit

Table = NDArray[np.float64]
"""[..., first layer, end layer]. Only the entries with first < end mean anything."""
ByUnit = NDArray[np.float64]
"""[..., each of `units`]"""
TYPICAL_CONTEXT = 192
"""Tokens that a sequence is taken to have cached."""
TYPICAL_ANSWER = 64
"""Tokens over which an encoder's one pass is spread."""
WIDENING_TOKENS = 0.5
"""Our kernels turn levels into weights for the arithmetic of this many more tokens."""
WIDENING_BYTES, TRITON_WIDENING_BYTES = 16, 1
"""What torch's operations read and write instead, for each weight; and what our kernel for CUDA takes as long as.

For one row on an H200, that is 0.6 bytes in int8 and 1.6 in int4.
"""
KERNEL_LAYER_SECONDS, GRAPH_LAYER_SECONDS, TORCH_LAYER_SECONDS = 2e-5, 4e-5, 6e-4
"""What a layer takes besides its products: recorded on a CPU, in a CUDA graph, and through Python."""


def units(profile: ModelProfile) -> list[Unit]:
    return [*profile.layers, profile.embedding, profile.head]


def spans(values: ByUnit) -> Table:
    """The sum over each run of layers, with the embedding for the first stage and the head for the last."""
    totals = np.concatenate([-values[..., -2:-1], values[..., :-2].cumsum(axis=-1)], axis=-1)
    totals[..., -1] += values[..., -1]
    table: Table = totals[..., None, :] - totals[..., :, None]
    return table


@dataclass(frozen=True)
class Sliced:
    """An amount in three parts: what every rank has, what goes by heads, and what goes by parts."""

    whole: NDArray[np.float64]
    by_heads: NDArray[np.float64]
    by_parts: NDArray[np.float64]

    def share(self, heads: float, parts: float) -> NDArray[np.float64]:
        return self._total if heads == parts == 1 else self.whole + heads * self.by_heads + parts * self.by_parts

    def __add__(self, other: "Sliced") -> "Sliced":
        return Sliced(self.whole + other.whole, self.by_heads + other.by_heads, self.by_parts + other.by_parts)

    @functools.cached_property
    def _total(self) -> NDArray[np.float64]:
        return self.whole + self.by_heads + self.by_parts


class Costs:
    def __init__(self, profile: ModelProfile, spec: DeploymentSpec, dtype: str, kind: str) -> None:
        self.profile, self.spec, self.dtype = profile, spec, dtype
        self.width, self._packed = (4 if dtype == "float32" else 2), kind == "cpu" and dtype == "float32"
        self._widening = TRITON_WIDENING_BYTES if kind == "cuda" else WIDENING_BYTES
        self.sent_width = {"exact": self.width, "bf16": 2, "int8": 1 + 2 / QUANTISED_GROUP}[spec.activations]
        count = np.maximum(self._each("parameters"), 1)
        whole, heads = self._each("whole_parameters") / count, self._each("head_parameters") / count
        self.slices = Sliced(whole, heads, 1 - whole - heads)
        """The shares of each unit's weights."""
        self.is_layer = np.arange(len(count)) < len(profile.layers)
        compressed, stored = self._each("compressed_parameters"), self._each("compressed_bytes")
        dense = self._each("parameters") - compressed
        plain = self._each("packed_bytes") / np.maximum(dense, 1) if self._packed else np.full(len(count), self.width)
        bits = np.where(self.is_layer & (spec.quantize == "int4"), 4, 8) + 32 / QUANTISED_GROUP
        matrices, narrow = self._each("quantizable_parameters"), bits / 8 if spec.quantize else plain
        self._bytes = matrices * narrow + (dense - matrices) * plain + stored
        self._quantised = (matrices * bool(spec.quantize) + compressed) / count
        self._decoding, self._windowed = profile.method.decoding, self._each("window_values") * self.width
        generates = self._decoding != Method.NONE
        self._decodes = np.array([generates and unit.tower in ("", "decoder") for unit in units(profile)])
        self._active = self._each("active_parameters")
        self._kv = self._each("kv_values") * self.width
        self._kv_split = self._each("kv_split")
        self.exchanges, self.exchanged_bytes = self._each("exchanges"), self._each("exchanged_values") * self.width
        recorded = KERNEL_LAYER_SECONDS if self._packed else GRAPH_LAYER_SECONDS if kind == "cuda" else None
        self.layer_seconds = self.is_layer * (
            recorded if recorded and self._decoding == Method.FLAT else TORCH_LAYER_SECONDS
        )
        self.weights = self._tables(self._bytes, tied=profile.tied)
        self.weights.whole[:] += profile.shared.packed_bytes if self._packed else profile.shared.parameters * self.width
        self.pageable = self._tables((matrices * narrow + stored) * self.is_layer)
        self.window = 2 * profile.largest_matrix * float((self._bytes / count)[:-2].max())
        """What streaming holds of the weights that it pages."""
        self.memory = functools.cache(self._memory)
        self.work = functools.cache(self._work)

    def kv(self, tokens: int) -> Sliced:
        size = self._kv_bytes(tokens)
        return Sliced(spans(size * (1 - self._kv_split)), spans(size * self._kv_split), spans(0 * size))

    def layer_bytes(self, kv_tokens: int) -> float:
        """The weights and cache of the layers alone."""
        return float(self._bytes[:-2].sum() + self._kv_bytes(kv_tokens).sum())

    def working(self, split: bool) -> Table:
        """Logits exist twice while they are sampled, and once more while they are gathered."""
        spec, profile = self.spec, self.profile
        activations = spec.step_tokens * profile.activation_values * 4
        if profile.positions:
            activations = max(activations, self._pass_bytes())
        if not self._packed:  # Without our kernels, attention copies one layer's keys and values.
            activations += 2 * max(GATHERED_TOKENS, context_for(spec, profile)) * int(self._kv.max())
            if self._quantised.any():
                activations += WIDENED_VALUES * WIDENING_BYTES
        others = self._each("state_bytes") * batch_for(spec, profile)
        others[-1] = (2 + split) * sampled_rows(batch_for(spec, profile), spec.step_tokens) * profile.vocabulary * 4
        return spans(others) + max(activations, profile.staging_bytes)

    def _kv_bytes(self, tokens: int) -> ByUnit:
        spec, context = self.spec, context_for(self.spec, self.profile)
        _, pool = window_pages(self.profile.window, tokens, context, spec.max_batch, spec.step_tokens)
        return PAGE_TOKENS * ((self._kv - self._windowed) * pages_for(tokens) + self._windowed * pool)

    def _pass_bytes(self) -> int:
        """Of a chunk, a padded batch or a whole prompt that is no flat batch, with the scores of its attention."""
        profile, context = self.profile, context_for(self.spec, self.profile)
        longest = max(profile.positions, context)
        rows = self.spec.step_tokens if self._decoding == Method.CHUNKED and not profile.method.images else longest
        if self._decoding == Method.NONE:
            rows = max(rows, PASS_TOKENS)
        return 4 * rows * (profile.activation_values + 2 * profile.score_values * longest)

    def _memory(self, kv_tokens: int, split: bool) -> Sliced:
        total = self.weights + self.kv(kv_tokens)
        return Sliced(total.whole + self.working(split), total.by_heads, total.by_parts)

    def _work(self, batch: float) -> tuple[ByUnit, ByUnit, ByUnit]:
        """For a step of `batch` tokens: the bytes of weights that are read, the operations, and the bytes of cache."""
        count = np.maximum(self._each("parameters"), 1)
        touched = 1 - (1 - np.minimum(self._active / count, 1)) ** batch
        read, operations = self._bytes * touched, 2 * batch * self._active
        if self._packed:
            operations += 2 * WIDENING_TOKENS * self._quantised * count * touched
        else:
            read += self._widening * self._quantised * count * touched
        if self._decoding != Method.FLAT or not self._decodes.all():
            if self._decoding != Method.FLAT:  # Each sequence reads the weights for itself.
                read = self._bytes * np.minimum(self._active / count, 1) * batch
            once = 1 if self._decoding == Method.NONE else 1 / TYPICAL_ANSWER
            encodes_text = self._decoding == Method.NONE and not goes_by_example(self.profile)
            positions = TYPICAL_CONTEXT if encodes_text else self.profile.positions
            read = np.where(self._decodes, read, self._bytes * once)
            operations = np.where(self._decodes, operations, operations * positions * once)
        return read, operations, batch * self._kv * min(TYPICAL_CONTEXT, context_for(self.spec, self.profile))

    def _each(self, name: str) -> ByUnit:
        return np.array([getattr(unit, name) for unit in units(self.profile)], np.float64)

    def _tables(self, sizes: ByUnit, *, tied: bool = False) -> Sliced:
        parts = sizes * np.array([self.slices.whole, self.slices.by_heads, self.slices.by_parts])
        tables = spans(parts)
        tables[:, 0, -1] -= parts[:, -1] * tied
        return Sliced(*tables)


class Kinds:
    """The costs of one deployment on any device."""

    def __init__(self, profile: ModelProfile, spec: DeploymentSpec) -> None:
        self.profile, self.spec = profile, spec
        self._costs = functools.cache(functools.partial(Costs, profile, spec))
        self._barred = functools.cache(
            lambda names: spans(np.array([u.tower in names for u in units(profile)], float)) > 0
        )

    def towers_against(self, offer: Offer) -> frozenset[str]:
        """Those whose constraints rule the device out."""
        place = (offer.node_name, offer.zone, offer.labels, offer.kind)
        return frozenset(name for name, tower in self.spec.towers.items() if not tower.allows(*place))

    def barred(self, offer: Offer) -> NDArray[np.bool_]:
        """Whether a run of layers has one that the device may not hold."""
        barred: NDArray[np.bool_] = self._barred(self.towers_against(offer))
        return barred

    def of(self, offer: Offer) -> Costs:
        dtype = str(self.spec.dtype)
        if dtype == "auto":  # A model that was trained in bfloat16 may overflow float16.
            stored = self.profile.dtype
            native = stored in ("bfloat16", "float16") and (not offer.dtypes or stored in offer.dtypes)
            dtype = stored if native and offer.kind != "cpu" else "float32"
        return self._costs(dtype, offer.kind)
