"""Matches a checkpoint's tensors to a model's by transformers' own conversion rules, and loads some of them."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from tensorherd.errors import BadData
from tensorherd.weights.source import Source, read_tensors
from tensorherd.wire.tensors import from_bytes
from tensorherd.worker.engine.backend import Backend, Matrix
from tensorherd.worker.engine.hollow import HollowModel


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


class Loader:
    """Raises `BadData` unless the checkpoint supplies every tensor, in the right shape."""

    def __init__(self, model: HollowModel, source: Source) -> None:
        self._model, self._source = model, source
        self.recipes = {target: recipe for recipe in self._match() for target in recipe.targets}
        # Of names that the model ties, and the checkpoint ties too, only one is read.
        stored = {
            name: id(model.expected[key]) for key, r in self.recipes.items() if not r.converter for name in r.stored
        }
        for target, recipe in list(self.recipes.items()):
            alias = source.tensors[next(iter(recipe.stored))].alias
            if recipe.converter is None and stored.get(alias) == id(model.expected[target]):
                del self.recipes[target]
        twins = {id(model.expected[name]): name for name in self.recipes if name in model.expected}
        self.provider: dict[str, str] = {}
        """For each of the model's tensors, itself or the tied one that the checkpoint holds."""
        for name, tensor in model.expected.items():
            if name not in self.recipes and id(tensor) not in twins:
                raise BadData(f"the checkpoint lacks the tensor {name}, which the model needs")
            self.provider[name] = name if name in self.recipes else twins[id(tensor)]
        for recipe in self._recipes_for(model.expected):
            infos = [source.tensors[name] for name in recipe.stored]
            self._convert(recipe, (torch.empty(i.shape, dtype=getattr(torch, i.dtype), device="meta") for i in infos))

    def stored_dtype(self, name: str) -> str:
        return self._source.tensors[next(iter(self.recipes[self.provider[name]].stored))].dtype

    def stored_bytes(self, names: Iterable[str]) -> int:
        return sum(self._source.tensors[name].size for name in self.stored_names(names))

    def stored_names(self, names: Iterable[str]) -> list[str]:
        return [name for recipe in self._recipes_for(names) for name in recipe.stored]

    def load(self, names: list[str], backend: Backend, on_bytes: Callable[[int], None]) -> None:
        """Largest first, so that the one tensor which exists twice while it is packed adds little to the peak."""
        recipes = sorted(self._recipes_for(names), key=lambda recipe: -self.stored_bytes(recipe.targets[:1]))
        users = defaultdict(list)
        for name in names:
            users[self.provider[name]].append(name)
        data = read_tensors(self._source, [name for recipe in recipes for name in recipe.stored], on_bytes)
        for recipe in recipes:
            infos = [self._source.tensors[name] for name in recipe.stored]
            made = self._convert(recipe, (from_bytes(next(data), info.dtype, info.shape) for info in infos))
            while made:
                target, tensor = made.popitem()
                self._install(users[target], tensor, backend)
                del tensor

    def _install(self, names: list[str], tensor: torch.Tensor, backend: Backend) -> None:
        packed: dict[bool, list[Matrix]] = {}
        for name in names:
            if (slot := self._model.slots.get(name)) is None:
                self._model.assign(name, tensor.to(backend.device, self._model.dtype_of(name)).contiguous())
                continue
            if slot.transposed not in packed:
                weights = (tensor.mT if slot.transposed else tensor).unbind() if tensor.ndim == 3 else None
                packed[slot.transposed] = list(
                    map(backend.matrix, weights or [tensor.T if slot.transposed else tensor])
                )
            slot.matrices = packed[slot.transposed]

    def _recipes_for(self, names: Iterable[str]) -> list[Recipe]:
        return list(dict.fromkeys(self.recipes[self.provider[name]] for name in names))

    def _convert(self, recipe: Recipe, tensors: Iterable[torch.Tensor]) -> dict[str, torch.Tensor]:
        made, expected = recipe.convert(self._model, tensors), self._model.expected
        for name in (name for name in recipe.targets if name in expected):
            if name not in made or made[name].shape != expected[name].shape:
                found = list(made[name].shape) if name in made else "nothing"
                raise BadData(f"the config calls for {name} of shape {list(expected[name].shape)}; found {found}")
            if expected[name].is_floating_point() and (made[name].itemsize == 1 or not made[name].is_floating_point()):
                raise BadData(f"{name} is stored as {made[name].dtype}; quantised checkpoints are not supported")
        return made

    def _match(self) -> Iterator[Recipe]:
        conversions, expected = self._model.conversions, self._model.expected
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix, recipes = self._model.module.base_model_prefix, dict[str, Recipe]()
        for name in sorted(self._source.tensors, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, prefix, expected)
            if target not in expected and name in expected:
                target, pattern = name, None
            if target in expected and pattern is None:
                recipes.setdefault(target, Recipe([target], stored={name: None}))
            elif target in expected and pattern is not None:
                patterns = by_pattern[pattern].target_patterns
                targets = [target.replace(patterns[0], each) for each in patterns]
                recipes.setdefault(target, Recipe(targets, by_pattern[pattern])).stored[name] = pattern
        return iter(recipes.values())
