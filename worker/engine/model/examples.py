"""Inputs that a model accepts, for its survey, its proof and its first health check."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from tensorherd.errors import UnsupportedModel
from tensorherd.v1.model_pb2 import Method
from tensorherd.weights.source import Source
from tensorherd.worker.engine.metadata import read_processor
from tensorherd.worker.engine.model.media import hear, see
from tensorherd.worker.engine.model.relay import Tensors

PROMPTS, ANSWER = (34, 9), 4
"""Tokens. The first prompt crosses pages and windows, and the second's answer crosses a miniature's rope switch."""
TEXT, PADDING = 12, 3


@dataclass(frozen=True)
class Case:
    """A sequence to generate."""

    tokens: list[int]
    prompt: int
    inputs: Tensors


def vocabulary(module: Any) -> int:
    try:
        return int(
            (module.get_decoder() if module.config.is_encoder_decoder else module).get_input_embeddings().num_embeddings
        )
    except (NotImplementedError, AttributeError):
        return int(getattr(module.config.get_text_config(), "vocab_size", 0))


class Examples:
    """`renumber` turns the real model's token ids into those of its miniature."""

    def __init__(self, source: Source, renumber: Callable[[int], int] = int, seed: int = 0) -> None:
        self._source, self._renumber, self._seed = source, renumber, seed

    @functools.cached_property
    def processor(self) -> Any:
        return read_processor(self._source)

    def inputs(self, module: Any) -> Tensors:
        """Two rows for `forward`. The second row of text ends in padding."""
        takes, chance = inspect.signature(module.forward).parameters, np.random.default_rng(self._seed)
        names = [module.main_input_name] if isinstance(module.main_input_name, str) else module.main_input_name
        if not module.can_generate() and {"input_ids", "pixel_values"} <= takes.keys():
            names = ["input_ids", "pixel_values"]
        inputs = {name: tensor for kind in names for name, tensor in self._of_kind(kind, module, chance).items()}
        if module.config.is_encoder_decoder and type(module).__name__.endswith("ForSequenceClassification"):
            inputs["input_ids"][:, TEXT - PADDING - 1] = module.config.eos_token_id  # It classifies that token.
        elif module.config.is_encoder_decoder and "decoder_input_ids" in takes:
            inputs["decoder_input_ids"] = torch.tensor([self._tokens(module, 5, chance) for _ in range(2)])
        return {name: tensor for name, tensor in inputs.items() if name in takes}

    def cases(self, module: Any, method: Method) -> list[Case]:
        """Those that bring inputs come first."""
        chance = np.random.default_rng(self._seed)
        if module.config.is_encoder_decoder:
            inputs = {name: each for name, each in self.inputs(module).items() if name != "decoder_input_ids"}
            rows = ({name: each[row : row + 1] for name, each in inputs.items()} for row in range(2))
            return [Case(self._tokens(module, 3 - row + ANSWER, chance), 3 - row, own) for row, own in enumerate(rows)]
        cases = [Case(self._tokens(module, size + ANSWER, chance), size, {}) for size in PROMPTS]
        for size in ((56, 84), (112, 56)) if method.images else ():
            content = [{"type": "image", "image": _image(size, chance)}, {"type": "text", "text": "What is it?"}]
            prompt, inputs = see(self.processor, [{"role": "user", "content": content}], add_generation_prompt=True)
            cases.insert(
                0, Case([*map(self._renumber, prompt), *self._tokens(module, ANSWER, chance)], len(prompt), inputs)
            )
        return cases

    def _tokens(self, module: Any, count: int, chance: np.random.Generator) -> list[int]:
        """None that the config gives a meaning to."""
        configs = (module.config, module.config.get_text_config())
        special = [value for each in configs for name, value in vars(each).items() if "_token_i" in name]
        return [
            int(each)
            for each in chance.choice([t for t in range(min(vocabulary(module), 300)) if t not in special], count)
        ]

    def _of_kind(self, name: str, module: Any, chance: np.random.Generator) -> Tensors:
        config = module.config
        if name == "input_ids":
            ids = torch.tensor([self._tokens(module, TEXT, chance) for _ in range(2)])
            mask = (torch.arange(TEXT) < torch.tensor([[TEXT], [TEXT - PADDING]])).long()
            return {name: ids, "attention_mask": mask}
        if name == "pixel_values":
            vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
            size = getattr(vision, "image_size", None) or 64
            shape = (2, getattr(vision, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
            return {name: torch.from_numpy(chance.standard_normal(shape, np.float32))}
        if name in ("input_features", "input_values") and self.processor:
            rows = [hear(self.processor, chance.standard_normal(8000, np.float32)) for _ in range(2)]
            return {key: torch.cat([row[key] for row in rows]) for key in rows[0]}
        raise UnsupportedModel(
            f"there is no example of its input {name} to prove it with; is its preprocessor's config missing?"
        )


def _image(size: tuple[int, int], chance: np.random.Generator) -> Image.Image:
    return Image.fromarray(chance.integers(0, 256, (*size, 3), np.uint8))
