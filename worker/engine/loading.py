"""Fills a stage's tensors. Matrices go block by block, so none exists twice, and a rank reads only its own rows."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from tensorherd.sizes import QUANTISED_GROUP
from tensorherd.weights.source import PARTS_AHEAD, Source, ahead, read_ranges
from tensorherd.wire.codecs import Bytes
from tensorherd.worker.engine.backends.backend import ROW_BLOCK, Backend, Matrix
from tensorherd.worker.engine.backends.paging import Pager
from tensorherd.worker.engine.formats import quantising
from tensorherd.worker.engine.formats.quantising import Form, Quantised
from tensorherd.worker.engine.formats.stored import Span, all_rows
from tensorherd.worker.engine.model.hollow import HollowModel
from tensorherd.worker.engine.model.slots import Slot
from tensorherd.worker.engine.recipes import Recipe, Recipes

BLOCK_VALUES = 2**20


class Conversions(Protocol):
    """A cache of what has been quantised from this model."""

    def get(self, name: str) -> Bytes | None: ...

    def put(self, name: str, data: bytes) -> None: ...


@dataclass(frozen=True)
class Keeping:
    """How a stage keeps its matrices."""

    quantize: str | None = None
    conversions: Conversions | None = None
    pager: Pager | None = None


def is_quantisable(model: HollowModel, name: str) -> bool:
    """A matrix with few outputs, such as a router's, weighs nothing and decides much."""
    return name in model.slots and model.slots[name].outputs >= QUANTISED_GROUP and name not in model.routers


@dataclass(eq=False)
class _Block:
    """Consecutive rows of one matrix as it is kept, and the rows of the whole weight that they are."""

    target: str
    expert: int
    slot: Slot
    matrix: Matrix
    form: Form
    first: int
    runs: list[range]

    @property
    def name(self) -> str:
        return f"{quantising.FORMAT} {self.form} {self.target} {self.expert} {self.runs} {self.slot.columns}"


@dataclass(eq=False)
class _Read:
    """What is read, and done with it."""

    spans: list[Span]
    use: Callable[[list[memoryview]], None]
    blocks: list[_Block] = field(default_factory=list)
    """If these are all that it makes."""

    @property
    def size(self) -> int:
        return sum(stop - start for _, start, stop in self.spans)


class Loader:
    def __init__(self, model: HollowModel, source: Source, backend: Backend, keeping: Keeping) -> None:
        self._model, self._source, self._backend, self._keeping = model, source, backend, keeping
        self._recipes = Recipes(model, source)

    def load(self, names: Sequence[str], show: Callable[[int, int], None]) -> None:
        """`show` is told the bytes of the checkpoint that are done, and that there are to do."""
        users = defaultdict(list)
        for name in (name for name in names if name in self._recipes.provider):
            users[self._recipes.provider[name]].append(name)
        reads = [read for recipe in self._recipes.making(names) for read in self._reads(recipe, users)]
        done, total = 0, sum(read.size for read in reads)

        def count(size: int) -> None:
            nonlocal done
            show(done := done + size, total)

        if self._keeping.quantize and self._keeping.conversions is not None:
            left = []
            for read, is_done in zip(reads, ahead(self._fill_from_cache, reads, PARTS_AHEAD // 2), strict=True):
                if is_done:
                    count(read.size)
                else:
                    left.append(read)
            reads = left
        data = read_ranges(self._source, (span for read in reads for span in read.spans), count)
        for read in reads:
            read.use(list(itertools.islice(data, len(read.spans))))

    def _reads(self, recipe: Recipe, users: dict[str, list[str]]) -> Iterator[_Read]:
        names, model = [name for target in recipe.targets for name in users[target]], self._model
        only_matrices = all(name in model.slots for name in names)
        blocks = [block for target in recipe.targets for block in self._blocks(target, users[target])]
        if only_matrices and self._recipes.is_read_by_rows(recipe):
            yield from (self._reading_rows(next(iter(recipe.stored)), block) for block in blocks)
            return
        by_expert = defaultdict(list)
        for block in blocks:
            by_expert[block.expert].append(block)
        parts = self._recipes.by_expert(recipe) if only_matrices else []
        for expert, part in enumerate(parts or [recipe]):
            own = by_expert[expert] if parts else blocks
            spans = [span for name in part.stored for span in self._whole(name)]
            use = functools.partial(self._use_whole, part, users, own, expert)
            yield _Read(spans, use, own if only_matrices else [])

    def _blocks(self, target: str, users: list[str]) -> Iterator[_Block]:
        """Makes the matrices. Tied names share theirs."""
        model, made = self._model, dict[object, list[Matrix]]()
        for name in (name for name in users if name in model.slots):
            slot, form = model.slots[name], self._form(name)
            if (key := (slot.transposed, slot.rows, slot.columns)) in made:
                slot.matrices = made[key]
                continue
            experts = len(model.expected[name]) if model.expected[name].ndim == 3 else 1
            slot.matrices = made[key] = [self._matrix(name, slot, form) for _ in range(experts)]
            slot.routed = self._backend.routed(slot.matrices) if experts > 1 else None
            step = max(BLOCK_VALUES // slot.inputs // ROW_BLOCK, 1) * ROW_BLOCK
            for (expert, matrix), first in itertools.product(enumerate(slot.matrices), range(0, slot.width, step)):
                yield _Block(target, expert, slot, matrix, form, first, _runs(slot.rows, first, first + step))

    def _form(self, name: str) -> Form:
        stored = self._recipes.stored_form(name)
        if stored.group or not (self._keeping.quantize and is_quantisable(self._model, name)):
            return stored.from_column(self._model.slots[name].columns.start)
        bits = self._keeping.quantize if self._model.in_layers(name) else "int8"  # The two ends bear 4 bits badly.
        return Form(bits, QUANTISED_GROUP).from_column(self._model.slots[name].columns.start)

    def _matrix(self, name: str, slot: Slot, form: Form) -> Matrix:
        if self._keeping.pager and self._model.in_layers(name):
            return self._keeping.pager.matrix(self._backend, slot.width, len(slot.columns), form)
        return self._backend.matrix(slot.width, len(slot.columns), form)

    def _whole(self, name: str) -> list[Span]:
        return self._recipes.stored[name].spans(all_rows(self._recipes.stored[name]))

    def _reading_rows(self, name: str, block: _Block) -> _Read:
        stored, base = self._recipes.stored[name], block.expert * block.slot.outputs
        runs = [range(base + run.start, base + run.stop) for run in block.runs]

        def use(data: list[memoryview]) -> None:
            each = len(data) // len(runs)
            self._fill(block, [stored.build(data[at * each : (at + 1) * each], run) for at, run in enumerate(runs)])

        return _Read([span for run in runs for span in stored.spans(run)], use, [block])

    def _made(self, recipe: Recipe, data: list[memoryview]) -> dict[str, Any]:
        """Levels and scales go through a converter one after the other."""
        left, built = iter(data), list[Any]()
        for name in recipe.stored:
            stored = self._recipes.stored[name]
            whole = stored.build([next(left) for _ in self._whole(name)], all_rows(stored))
            built.append(whole if isinstance(whole, Quantised) else whole.view(stored.shape))
        if not isinstance(built[0], Quantised):
            common = functools.reduce(torch.promote_types, (each.dtype for each in built))
            return recipe.convert(self._model, (each.to(common) for each in built))
        levels, scales = (
            recipe.convert(self._model, (getattr(e, part) for e in built)) for part in ("levels", "scales")
        )
        return {name: Quantised(built[0].form, levels[name], scales[name]) for name in levels}

    def _use_whole(
        self, recipe: Recipe, users: dict[str, list[str]], blocks: list[_Block], first: int, data: list[memoryview]
    ) -> None:
        """`first` is the expert that the recipe's tensors start with."""
        model, made = self._model, self._made(recipe, data)
        for block in blocks:
            weight = made[block.target]
            weight = weight[block.expert - first] if model.expected[block.target].ndim == 3 else weight
            weight = weight.T if block.slot.transposed else weight
            self._fill(block, [weight[run.start : run.stop] for run in block.runs])
        for target, tensor in made.items():
            for name in (name for name in users[target] if name not in model.slots):
                if isinstance(tensor, Quantised):
                    own = tensor.widened()
                else:
                    own = model.biases[name].own_bias(tensor) if name in model.biases else tensor
                model.assign(name, own.to(self._backend.device, model.dtype_of(name)).contiguous())

    def _fill(self, block: _Block, runs: list[Any]) -> None:
        """Whole rows are quantised, so that a rank's slice has the values that the uncut matrix would."""
        if isinstance(runs[0], Quantised):
            levels, scales = (torch.cat([getattr(each, part) for each in runs]) for part in ("levels", "scales"))
            block.matrix.fill(block.first, Quantised(runs[0].form, levels, scales).columns(block.slot.columns))
            return
        rows, columns = runs[0] if len(runs) == 1 else torch.cat(runs), block.slot.columns
        if not block.form.group:
            block.matrix.fill(block.first, rows[:, columns.start : columns.stop])
            return
        quantised = quantising.quantise(rows, block.form.name).columns(columns)
        block.matrix.fill(block.first, quantised)
        if self._keeping.conversions is not None:
            self._keeping.conversions.put(block.name, quantised.to_bytes())

    def _fill_from_cache(self, read: _Read) -> bool:
        assert self._keeping.conversions is not None
        for block in read.blocks:
            if not block.form.group or (data := self._keeping.conversions.get(block.name)) is None:
                return False
            shape = (sum(map(len, block.runs)), len(block.slot.columns))
            block.matrix.fill(block.first, Quantised.from_bytes(data, block.form, *shape))
        return bool(read.blocks)


def _runs(rows: Sequence[range], first: int, end: int) -> list[range]:
    """Those from `first` to `end` of the rows, when they are laid end to end."""
    starts = itertools.accumulate(map(len, rows), initial=0)
    return [own for run, at in zip(rows, starts, strict=False) if (own := run[max(first - at, 0) : max(end - at, 0)])]
