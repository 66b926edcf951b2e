"""Matches a checkpoint's tensors to a model's by transformers' own conversion rules."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from tensorherd.errors import BadData, UnsupportedModel
from tensorherd.weights.checkpoint import ADAPTER_CONFIG
from tensorherd.weights.source import Source, read_tensors
from tensorherd.worker.engine.formats.adapters import merged
from tensorherd.worker.engine.formats.compressed import unpacked
from tensorherd.worker.engine.formats.quantising import Form
from tensorherd.worker.engine.formats.stored import Stored, unwrapped
from tensorherd.worker.engine.metadata import read_json
from tensorherd.worker.engine.model.hollow import HollowModel


@dataclass(eq=False)
class Recipe:
    """How some stored tensors become some of the model's: renamed, or fused or split by a converter."""

    targets: list[str]
    converter: Any = None
    stored: dict[str, str | None] = field(default_factory=dict)
    """Each stored name, with the converter's pattern that it matched."""

    def convert(self, model: HollowModel, tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return dict(zip(self.targets, tensors, strict=True))
        converter = copy.deepcopy(self.converter)
        for (name, pattern), tensor in zip(self.stored.items(), tensors, strict=True):
            converter.add_tensor(self.targets[0], name, pattern, tensor)
        try:
            made = converter.convert(self.targets[0], model=model.module, config=model.module.config)
        except Exception as error:
            raise BadData(f"the checkpoint's tensors do not make up {self.targets[0]}: {error}") from None
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def stored_tensors(model: HollowModel, source: Source) -> dict[str, Stored]:
    plain = unwrapped(source)
    found = dict[str, Stored](plain)
    if quantisation := (read_json(source, "config.json") or {}).get("quantization_config"):
        shapes = {
            name.removesuffix(".weight_shape"): each for name, each in plain.items() if name.endswith(".weight_shape")
        }
        data = read_tensors(source, (each.parts[0] for each in shapes.values()))
        inputs = {
            name: int(each.build([part], range(1))[0, -1])
            for (name, each), part in zip(shapes.items(), data, strict=True)
        }
        found = unpacked(plain, quantisation, inputs)
    return merged(found, read_json(source, ADAPTER_CONFIG), model.module.all_tied_weights_keys)


class Recipes:
    """Raises `BadData` unless the checkpoint supplies every tensor, in the right shape."""

    def __init__(self, model: HollowModel, source: Source) -> None:
        self._model, self._source, self.stored = model, source, stored_tensors(model, source)
        self._by_target = {target: recipe for recipe in self._match() for target in recipe.targets}
        # Of names that the model ties, and the checkpoint ties too, only one is read.
        direct = {key: self.stored[next(iter(r.stored))].parts for key, r in self._by_target.items() if not r.converter}
        owners = {parts[0]: id(model.expected[key]) for key, parts in direct.items() if len(parts) == 1}
        for target, parts in direct.items():
            if len(parts) == 1 and owners.get(source.tensors[parts[0]].alias) == id(model.expected[target]):
                del self._by_target[target]
        twins = {id(model.expected[name]): name for name in self._by_target if name in model.expected}
        self.provider: dict[str, str] = {}
        """For each of the model's tensors, itself or the tied one that the checkpoint holds."""
        for name, tensor in model.expected.items():
            if name.endswith(".num_batches_tracked") and name not in self._by_target:
                continue  # Only training reads it.
            if name not in self._by_target and id(tensor) not in twins:
                raise BadData(f"the checkpoint lacks the tensor {name}, which the model needs")
            self.provider[name] = name if name in self._by_target else twins[id(tensor)]
        self._tied = defaultdict[str, list[str]](list)
        for name, provider in self.provider.items():
            if name in model.weights:
                self._tied[provider].append(name)
        for recipe in self.making(model.weights):
            self._check(recipe)

    def stored_form(self, name: str) -> Form:
        """An adapter may have widened only some of what is fused."""
        forms = [self.stored[each].form for each in self._by_target[self.provider[name]].stored]
        return forms[0] if len(set(forms)) == 1 else Form("float32")

    def stored_bytes(self, names: Iterable[str]) -> int:
        return sum(self._source.tensors[name].size for name in self.stored_names(names))

    def stored_names(self, names: Iterable[str]) -> list[str]:
        return [part for recipe in self.making(names) for name in recipe.stored for part in self.stored[name].parts]

    def making(self, names: Iterable[str]) -> list[Recipe]:
        return list(dict.fromkeys(self._by_target[self.provider[name]] for name in names if name in self.provider))

    def is_read_by_rows(self, recipe: Recipe) -> bool:
        """It is a matrix that is stored as it is kept."""
        slots = [self._model.slots.get(name) for name in self._tied[recipe.targets[0]]]
        return recipe.converter is None and all(slot and not slot.transposed for slot in slots)

    def by_expert(self, recipe: Recipe) -> list[Recipe]:
        """One for each expert, if the checkpoint stores them apart."""
        shapes = {name: self._model.expected[name].shape for name in recipe.targets if name in self._model.expected}
        if any(len(shape) != 3 for shape in shapes.values()):
            return []
        stored, count = defaultdict(list), shapes[recipe.targets[0]][0]
        for name, pattern in recipe.stored.items():
            stored[pattern].append(name)
        if any(len(each) != count for each in stored.values()):
            return []
        parts = [
            Recipe(recipe.targets, recipe.converter, {names[expert]: pattern for pattern, names in stored.items()})
            for expert in range(count)
        ]
        with contextlib.suppress(BadData):
            if all(self._outline(parts[0])[name].shape == (1, *shape[1:]) for name, shape in shapes.items()):
                return parts
        return []

    def staging_bytes(self) -> int:
        """A tensor that is read whole exists as it was read, and up to twice more while it is converted."""
        whole = (each for each in self.making(self._model.weights) if not self.is_read_by_rows(each))
        parts = ((self.by_expert(recipe) or [recipe])[0] for recipe in whole)
        sizes = (
            sum(self._source.tensors[p].size for n in each.stored for p in self.stored[n].parts)
            * (3 if each.converter else 1)
            for each in parts
        )
        return max(sizes, default=0)

    def _outline(self, recipe: Recipe, *, scales: bool = False) -> dict[str, torch.Tensor]:
        def hollow(each: Stored) -> torch.Tensor:
            shape = (*each.shape[:-1], -(-each.shape[-1] // each.form.group)) if scales else each.shape
            return torch.empty(
                shape, dtype=getattr(torch, "float32" if each.form.group else each.form.name), device="meta"
            )

        return recipe.convert(self._model, (hollow(self.stored[name]) for name in recipe.stored))

    def _check(self, recipe: Recipe) -> None:
        made, expected = self._outline(recipe), self._model.expected
        form, *others = dict.fromkeys(self.stored[name].form for name in recipe.stored)
        for name in (name for name in recipe.targets if name in expected):
            if name not in made or made[name].shape != expected[name].shape:
                found = list(made[name].shape) if name in made else "nothing"
                raise BadData(f"the config calls for {name} of shape {list(expected[name].shape)}; found {found}")
            if expected[name].is_floating_point() and (made[name].itemsize == 1 or not made[name].is_floating_point()):
                raise BadData(
                    f"{name} is stored as {made[name].dtype}, but the config does not say how it is quantised"
                )
            if any(each.group for each in (form, *others)):
                slot, (*rows, inputs) = self._model.slots.get(name), made[name].shape
                groups = (*rows, -(-inputs // form.group)) if not others else None
                kept = groups and self._outline(recipe, scales=True)[name].shape == groups
                if not kept or (slot and slot.transposed):
                    raise UnsupportedModel(f"{name} is quantised along another dimension than the model multiplies by")

    def _match(self) -> Iterator[Recipe]:
        conversions, expected = self._model.conversions, self._model.expected
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix, recipes = self._model.module.base_model_prefix, dict[str, Recipe]()
        for name in sorted(self.stored, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, prefix, expected)
            if target not in expected and name in expected:
                target, pattern = name, None
            if target in expected and pattern is None:
                recipes.setdefault(target, Recipe([target], stored={name: None}))
            elif target in expected and pattern is not None:
                patterns = by_pattern[pattern].target_patterns
                targets = [target.replace(patterns[0], each) for each in patterns]
                recipes.setdefault(target, Recipe(targets, by_pattern[pattern])).stored[name] = pattern
            elif len(self.stored[name].parts) > 1 and not self.stored[name].form.group:
                raise BadData(f"the adapter changes {name}, which the model does not have")
        return iter(recipes.values())
