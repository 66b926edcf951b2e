"""Runs a hollow model, to find its layers, what crosses between them, and what each keeps of a sequence."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from tensorherd.errors import UnsupportedModel
from tensorherd.v1.model_pb2 import Method
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.model.attention import Run
from tensorherd.worker.engine.model.caches import held_bytes
from tensorherd.worker.engine.model.examples import Examples
from tensorherd.worker.engine.model.hollow import HollowModel, Unit
from tensorherd.worker.engine.model.outlines import Arguments
from tensorherd.worker.engine.model.passes import Passes, Progress
from tensorherd.worker.engine.model.wiring import END, Wiring

FLAT_TOKENS = 11
"""A size that no other dimension is likely to have."""


@dataclass(frozen=True)
class Carried:
    """One tensor of a flat batch that a layer hands on."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layers: range
    """Those before which it crosses."""

    @property
    def token_axis(self) -> int:
        return self.shape.index(FLAT_TOKENS)

    def shape_for(self, tokens: int) -> list[int]:
        return resized(list(self.shape), tokens)


def resized(shape: list[int], tokens: int) -> list[int]:
    return [tokens if size == FLAT_TOKENS else size for size in shape]


class Survey:
    def __init__(
        self, config: PreTrainedConfig, method: Method, examples: Examples, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model = model = HollowModel(config, method, device, dtype)
        self._wiring = wiring = Wiring(
            {name: getattr(model.owner(name), name.rpartition(".")[2]) for name in model.weights}
        )
        self._grown = Counter[int]()
        self.kv_bytes, self.state_bytes = Counter[int](), Counter[int]()
        """Of each layer in transformers' own cache: for a token, and for a sequence."""
        self.positions = self.carried_values = 0
        """What one example is to a layer, in tokens or patches; and the most that crosses a cut for each."""
        hooks = [model.owner(name).register_forward_hook(functools.partial(self._note, name)) for name in model.slots]
        if not model.is_flat or method.images:
            self._survey_passes(examples)
        if model.is_flat:
            self.survey_flat(wiring)
            if method.cutting == Method.MAIN_STACK and model.layers != model.blocks:
                raise UnsupportedModel("its layers do not run once each, in order")
        for hook in hooks:
            hook.remove()
        model.last_use = wiring.last_use
        model.settle_slots(wiring.read)
        for name in model.weights:
            model.units[self._unit(name)].append(name)

    def survey_flat(self, wiring: Wiring | None = None) -> None:
        """Again after the model has been narrowed to a tensor rank's share."""
        model, wiring = self.model, wiring or Wiring({})
        batch = Batch(Limits(FLAT_TOKENS, 1, FLAT_TOKENS, FLAT_TOKENS), model.device)
        batch.fill(Step(token_ids=[0] * FLAT_TOKENS, segments=[Segment(count=FLAT_TOKENS, pages=[0])]))
        with model.running(run := Run(wiring, batch)):
            wiring.follow(
                lambda: model.flat_forward(run, torch.ones(1, FLAT_TOKENS, dtype=torch.int64, device=model.device))
            )
        if not run.shapes and not any(model.recurrences.values()):
            raise UnsupportedModel("its attention does not go through transformers' attention interface")
        self.attention, self.kv_heads, self.outlines = run.shapes, run.kv_heads, wiring.outlines
        self.window = max((shape.window for shapes in run.shapes.values() for shape in shapes), default=0)
        last_use = model.last_use or wiring.last_use
        self.carried = {
            path: Carried(tuple(shape), dtype, range(int(path.partition("/")[0]) + 1, last_use[path] + 1))
            for path, (shape, dtype) in wiring.shapes.items()
            if last_use[path] >= 0
        }
        if any(each.shape.count(FLAT_TOKENS) != 1 for each in self.carried.values()):
            raise UnsupportedModel("its layers hand on something that does not go token by token")
        self.carried_values = max(self.carried_values, self._crossing(wiring) // FLAT_TOKENS)

    def through(self, index: int, call: Callable[[], Any], arguments: Arguments) -> Any:
        before, output = held_bytes(list(arguments.values())), self._wiring.through(index, call, arguments)
        self._grown[index] = held_bytes(list(arguments.values())) - before
        return output

    def _survey_passes(self, examples: Examples) -> None:
        model, wiring, passes = self.model, self._wiring, Passes(self.model)
        unset = [(module, name) for module in model.names for name, value in vars(module).items() if value is None]
        if model.method.decoding == Method.NONE:
            inputs = {name: tensor[:1] for name, tensor in examples.inputs(model.module).items()}
            wiring.follow(lambda: passes.forward(inputs, self))
            self._measure_example()
            return
        case = examples.cases(model.module, model.method)[0]
        progress = Progress(case.tokens[: case.prompt], case.inputs)
        wiring.follow(lambda: passes.advance(progress, self))
        self._measure_example()
        model.attributes = [(module, name) for module, name in unset if torch.is_tensor(vars(module).get(name))]
        progress.attributes, whole = [getattr(*each) for each in model.attributes], Counter(self._grown)
        self._grown.clear()
        progress.tokens.append(case.tokens[case.prompt])
        wiring.follow(lambda: passes.advance(progress, self))
        self.kv_bytes = Counter({at: max(size, 0) for at, size in self._grown.items()})
        self.state_bytes = Counter({at: max(size - self.kv_bytes[at] * case.prompt, 0) for at, size in whole.items()})

    def _measure_example(self) -> None:
        shapes = [shape for path, (shape, _) in self._wiring.shapes.items() if path.partition("/")[2] in ("0", "0/0")]
        self.positions = max((math.prod(shape[2:] if len(shape) == 4 else shape[:-1]) for shape in shapes), default=1)
        self.carried_values = self._crossing(self._wiring) // max(self.positions, 1)

    def _crossing(self, wiring: Wiring) -> int:
        spans = [
            (int(path.partition("/")[0]), self._wiring.users[path], shape) for path, (shape, _) in wiring.shapes.items()
        ]
        sizes = (
            sum(s.numel() for at, users, s in spans if at < cut <= max(users, default=0))
            for cut in range(self.model.count)
        )
        return max(sizes)

    def _note(self, name: str, _: object, inputs: Any, output: Any) -> None:
        self._wiring.note_product(name, inputs, output)

    def _unit(self, name: str) -> Unit:
        """A weight goes with the one layer that needs it. A bias goes with its matrix."""
        model, users = self.model, self._wiring.users
        found = users[name] | users[name.removesuffix("bias") + "weight"]
        inside = {at for at, prefix in enumerate(self._prefixes) if name.startswith(prefix)}
        found |= inside
        if len(found) != 1:
            return "shared" if model.layers else 0
        [user] = found
        if user == END:
            return "head" if model.layers else 0
        return "embedding" if user == 0 and not inside else user

    @functools.cached_property
    def _prefixes(self) -> list[str]:
        return [f"{self.model.names[layer]}." for layer in self.model.layers]
