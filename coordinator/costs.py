"""The memory and time that each possible stage of a model would take on a device."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensorherd.coordinator.state import context_for
from tensorherd.specs import GATHERED_TOKENS, PAGE_TOKENS, DeploymentSpec
from tensorherd.v1.model_pb2 import ModelProfile, Unit

TYPICAL_BATCH = 8
"""Tokens in the step that is timed: few enough that bandwidth counts, and enough that arithmetic does."""
Table = NDArray[np.float64]
"""[first layer, end layer]. Only the entries with first < end mean anything."""


@dataclass(frozen=True)
class Offer:
    """A device that a plan may use."""

    node_id: str
    node_name: str
    device: str
    free_bytes: int
    bandwidth: float
    flops: float

    def __str__(self) -> str:
        return self.node_name if self.device == "cpu" else f"{self.node_name}'s {self.device}"


def spans(layers: ArrayLike, first: float = 0, last: float = 0) -> Table:
    """The sum over each run of layers, with what the first stage and the last have besides."""
    totals = np.concatenate([[0.0], np.cumsum(layers, dtype=np.float64)])
    table: Table = totals[None, :] - totals[:, None]
    table[0, :] += first
    table[:, -1] += last
    return table


class Costs:
    """For one precision on one kind of device."""

    def __init__(self, profile: ModelProfile, spec: DeploymentSpec, on_cpu: bool) -> None:
        stored = profile.dtype if profile.dtype in ("bfloat16", "float16") else "float32"
        self.dtype = spec.dtype if spec.dtype != "auto" else "float32" if on_cpu else stored
        width, packed = (4 if self.dtype == "float32" else 2), on_cpu and self.dtype == "float32"

        def size(unit: Unit) -> float:
            return unit.packed_bytes if packed else unit.parameters * width

        def active_size(unit: Unit) -> float:
            return size(unit) * unit.active_parameters / max(unit.parameters, 1)

        self.weights = spans([size(each) for each in profile.layers], size(profile.embedding), size(profile.head))
        self.weights += size(profile.shared)
        self.weights[0, -1] -= size(profile.head) * profile.tied
        self.kv_a_token = spans([each.kv_values * width for each in profile.layers])
        # Logits exist twice while they are sampled. Without our kernels, attention copies one layer's keys and values.
        activations = spec.step_tokens * profile.activation_values * 4
        if not packed:
            gathered = max(GATHERED_TOKENS, context_for(spec, profile))
            activations += 2 * gathered * max(each.kv_values for each in profile.layers) * width
        logits = 2 * min(spec.max_batch, spec.step_tokens) * profile.vocabulary * 4
        self.working = activations + spans([each.state_bytes * spec.max_batch for each in profile.layers], 0, logits)
        self._read = spans([active_size(each) for each in profile.layers], 0, active_size(profile.head))
        self._products = spans([each.active_parameters for each in profile.layers], 0, profile.head.active_parameters)

    def memory(self, kv_tokens: int) -> Table:
        return self.weights + self.working + self.kv_a_token * (-(-kv_tokens // PAGE_TOKENS) * PAGE_TOKENS)

    def seconds(self, offer: Offer) -> Table:
        return self._read / offer.bandwidth + 2 * TYPICAL_BATCH * self._products / offer.flops
