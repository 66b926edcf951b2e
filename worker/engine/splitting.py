"""Tensor parallelism: which slice of each matrix a rank keeps.

A block that the config's own plan pairs by columns and rows works on its slice throughout, and ends in one sum.
Attention is sliced by KV heads, and the rest by parts. Any other matrix is split by its outputs, which are gathered,
and so is every matrix if the proof of the plan fails. Sums go in the order of the ranks, so all get the same bits.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorherd.sizes import QUANTISED_GROUP
from tensorherd.v1.model_pb2 import Share, Splitting
from tensorherd.worker.engine.model.slots import Exchange, Slot
from tensorherd.worker.engine.model.survey import Survey

LEAST_OUTPUTS = 32
"""A matrix with fewer is not worth an exchange."""


@dataclass(frozen=True)
class Split:
    """`size` outputs or inputs are dealt out, in each of `runs` stretches of that length."""

    slot: Slot
    size: int
    by_inputs: bool = False
    exchange: Exchange | None = None
    heads: int = 0
    """The KV heads that they belong to, if they go by those."""
    runs: int = 1
    spread: int = 1
    """Neighbouring outputs that belong together."""

    def units(self, ranks: int) -> int:
        """Whole groups of quantisation, where there are enough of them."""
        grouped = self.size % QUANTISED_GROUP == 0 and self.size >= QUANTISED_GROUP * ranks
        return self.heads or (self.size // QUANTISED_GROUP if grouped else self.size)


def splits(survey: Survey, *, gathered: bool) -> dict[str, Split]:
    """By the name of the weight. What is not here, every rank holds whole."""
    model = survey.model
    plan = {} if gathered else model.module.config.get_text_config().base_model_tp_plan or {}
    found = {
        name: Split(model.slots[name], model.slots[name].outputs, exchange=Exchange.GATHER_ON_FIRST)
        for name in model.slots.keys() & {model.embedding, model.head}
    }
    for index in range(len(model.layers)):
        names = [name for name in model.units[index] if name in model.slots and model.in_layers(name)]
        found |= _of_layer(survey, {name: _style(plan, name) for name in names})
    return found


def _style(plan: dict[str, str], name: str) -> str:
    path = re.sub(r"\.\d+\.", ".*.", name.removesuffix(".weight"), count=1)
    return next((style for pattern, style in plan.items() if f".{path}".endswith(f".{pattern}")), "")


def _of_layer(survey: Survey, styles: dict[str, str]) -> Iterator[tuple[str, Split]]:
    model = survey.model
    paired = {_block(name) for name, style in styles.items() if style == "rowwise"}
    for name, style in styles.items():
        slot, block = model.slots[name], model.module.get_submodule(_block(name))
        heads = survey.kv_heads.get(block, 0)
        if model.expected[name].ndim == 3:
            if not getattr(block, "has_post_expert_norm", False):
                yield name, _of_experts(block, slot, is_down=name.endswith("down_proj"))
        elif _block(name) not in paired:
            if slot.outputs >= LEAST_OUTPUTS:
                yield name, Split(slot, slot.outputs, exchange=Exchange.GATHER)
        elif style == "colwise":
            yield name, Split(slot, slot.outputs, heads=heads)
        elif style == "rowwise":
            yield name, Split(slot, slot.inputs, by_inputs=True, exchange=Exchange.SUM, heads=heads)


def _block(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[0]


def _of_experts(experts: Any, slot: Slot, *, is_down: bool) -> Split:
    if is_down:
        return Split(slot, slot.inputs, by_inputs=True, exchange=Exchange.SUM)
    if not experts.has_gate:
        return Split(slot, slot.outputs)
    if experts.is_concatenated:
        return Split(slot, slot.outputs // 2, runs=2)
    return Split(slot, slot.outputs // 2, spread=2)


def measure(survey: Survey, *, gathered: bool) -> Splitting:
    """How finely the model can be split. Without attention, only the widths bound the ranks."""
    found = splits(survey, gathered=gathered).values()
    heads = min([*survey.kv_heads.values()] or [min(each.size for each in found) // LEAST_OUTPUTS or 1])
    parts = min(each.units(heads) for each in found if not each.heads)
    return Splitting(heads=min(heads, parts), parts=parts, gathered=gathered)


def keep_share(survey: Survey, splitting: Splitting, share: Share) -> None:
    """Narrow a model that has no weights yet to one rank's slices."""
    for split in splits(survey, gathered=splitting.gathered).values():
        slot, units = split.slot, split.units(splitting.heads)
        first, end, total = (
            (share.first_head, share.end_head, splitting.heads)
            if split.heads
            else (share.first_part, share.end_part, splitting.parts)
        )
        start, stop = (units * bound // total * split.size // units * split.spread for bound in (first, end))
        slot.exchange = split.exchange
        if split.by_inputs:
            slot.columns = range(start, stop)
        else:
            slot.rows = tuple(range(start + run * split.size, stop + run * split.size) for run in range(split.runs))
    survey.survey_flat()
