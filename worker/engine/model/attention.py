"""Our attention, plugged into transformers, and the context through which it finds the batch.

Several models drop extra arguments on the way to attention, so the batch cannot travel as one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from tensorherd.collectives.group import Group
from tensorherd.errors import UnsupportedModel
from tensorherd.sizes import UNBOUNDED
from tensorherd.worker.engine.backends.backend import AttentionShape, Pages
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.model.caches import is_cache

IMPLEMENTATION = "tensorherd"
FARTHEST = UNBOUNDED
"""The position at which masks are probed."""


class Through(Protocol):
    def through(self, index: int, call: Callable[[], Any], arguments: Mapping[str, Any]) -> Any:
        """What a layer returns in this pass. `call` runs it."""


@dataclass
class Run:
    """One pass of a model."""

    relay: Through
    batch: Batch | None = None
    """Without it, the model runs as it does in transformers."""
    pages: dict[int, list[Pages]] | None = None
    """For each layer, one for each call of attention. Without them, a flat pass only takes notes."""
    group: Group | None = None
    """The stage's tensor ranks."""
    recording: bool = False
    """The pass must serve every later batch of its size."""
    last_only: bool = False
    """Only the last token's logits are wanted."""
    products: Callable[[Any, torch.Tensor], torch.Tensor] | None = None
    """Takes the place of each linear module's product."""
    cache: Any = None
    """The one that the model has handed to its layers."""
    layer: int = 0
    calls: int = 0
    shapes: dict[int, list[AttentionShape]] = field(default_factory=lambda: defaultdict(list))
    kv_heads: dict[torch.nn.Module, int] = field(default_factory=dict)

    def note_cache(self, arguments: Iterable[Any]) -> None:
        if self.cache is None:
            self.cache = next(filter(is_cache, arguments), None)


current_run: ContextVar[Run] = ContextVar("current_run")


class MaskRule:
    """Stands where a mask would. Some models state their window nowhere else."""

    def __init__(self, mask_function: Callable[..., torch.Tensor], **_: Any) -> None:
        self._sees = mask_function
        self._window: int | None = None

    def window(self) -> int:
        if self._window is None:
            seen = int(self._row(FARTHEST).sum())
            for query in (0, 1, 5, seen - 1, seen, seen + 1, 2 * seen + 3, FARTHEST) if seen < FARTHEST else (0, 1, 5):
                distance = query - torch.arange(query + 3)
                if not torch.equal(self._row(query), (distance >= 0) & (distance < seen)):
                    raise UnsupportedModel("its mask is neither causal nor a sliding window")
            self._window = seen if seen < FARTHEST else 0
        return self._window

    def _row(self, query: int) -> torch.Tensor:
        zero = torch.zeros((), dtype=torch.int64)
        return self._sees(zero, zero, torch.tensor(query), torch.arange(query + 3))


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """query [1, heads, tokens, size]; key and value [1, kv heads, tokens, size]; returns [1, tokens, heads, size]."""
    run = current_run.get()
    assert run.batch
    if run.pages is None:
        strangers = [name for name, each in others.items() if torch.is_tensor(each) and name != "position_ids"]
        if strangers or torch.is_tensor(attention_mask):
            raise UnsupportedModel(f"its attention takes {strangers[0] if strangers else 'a mask of its own'}")
        regular = query.shape[0] == 1 and query.shape[2] == key.shape[2] == value.shape[2] == run.batch.size
        regular &= query.shape[1] % key.shape[1] == 0 and key.shape[1] == value.shape[1]
        if not regular or query.shape[3] != key.shape[3] or not query.dtype == key.dtype == value.dtype:
            raise UnsupportedModel("its attention does not take one query, key and value for each token")
        window = attention_mask.window() if isinstance(attention_mask, MaskRule) else sliding_window or 0
        run.shapes[run.layer].append(
            AttentionShape(key.shape[1], key.shape[3], value.shape[3], window, query.shape[1] // key.shape[1])
        )
        run.kv_heads[module] = key.shape[1]
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None
    pages = run.pages[run.layer][run.calls]
    run.calls += 1
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    sinks = None if s_aux is None else s_aux.float().contiguous()
    return pages.attend(run.batch, query, key, value, scale, float(softcap or 0), sinks), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, MaskRule)
