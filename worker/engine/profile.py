"""Describes a model to the planner, from its config and headers, once it is proved."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers import __version__ as transformers_version

from tensorherd.errors import TensorherdError, UnsupportedModel
from tensorherd.v1.model_pb2 import ModelProfile, PinnedModel, Splitting, Unit
from tensorherd.weights.source import Source
from tensorherd.worker.engine.attention import FARTHEST
from tensorherd.worker.engine.backend_cpu import packed_dtype, padded_value_size
from tensorherd.worker.engine.hollow import HollowModel
from tensorherd.worker.engine.loading import is_quantisable
from tensorherd.worker.engine.metadata import read_config
from tensorherd.worker.engine.proof import prove
from tensorherd.worker.engine.recipes import Recipes
from tensorherd.worker.engine.splitting import splits

log = logging.getLogger(__name__)


Chunks = Callable[[Sequence[str]], Sequence[int]]
"""Gives `Unit.chunks` for some stored tensors."""


def profile(pinned: PinnedModel, source: Source, chunks: Chunks = lambda _: ()) -> ModelProfile:
    try:
        config = read_config(source)
        model = HollowModel(config, torch.device("cpu"), torch.float32)
        described = describe(config, model, Recipes(model, source), prove(config, model), chunks)
    except UnsupportedModel as error:
        raise UnsupportedModel(f"{pinned.origin} is refused: {error}") from None
    except TensorherdError:
        raise
    except Exception as error:
        log.debug("the proof of %s failed", pinned.origin, exc_info=True)
        cause = f"{type(error).__name__}: {error}"
        raise UnsupportedModel(f"{pinned.origin} is refused: it cannot be proved to run correctly ({cause})") from None
    described.model.CopyFrom(pinned)
    return described


def describe(
    config: PreTrainedConfig, model: HollowModel, recipes: Recipes, splitting: Splitting, chunks: Chunks
) -> ModelProfile:
    sliced = splits(model, gathered=splitting.gathered)

    def unit(key: int | str) -> Unit:
        names = model.units[key]
        total = Unit(stored_bytes=recipes.stored_bytes(names), chunks=chunks(recipes.stored_names(names)))
        for name in names:
            count, owner = model.expected[name].numel(), model.module.get_submodule(name.rpartition(".")[0])
            kept = packed_dtype(recipes.stored_dtype(name)) if name in model.slots else "float32"
            total.parameters += count
            total.packed_bytes += count * getattr(torch, kept).itemsize
            total.quantizable_parameters += count * is_quantisable(model, name)
            if not isinstance(owner, torch.nn.Embedding):
                total.active_parameters += round(count * getattr(owner, "active_share", 1))
            if (split := sliced.get(name)) is None:
                total.whole_parameters += count
                continue
            total.head_parameters += count * bool(split.heads)
            if split.exchange:
                total.exchanges += 1
                total.exchanged_values += split.slot.inputs if key == "embedding" else split.slot.outputs
        if isinstance(key, int):
            needs = model.needs[key]
            total.kv_values = sum(a.kv_heads * (a.key_size + padded_value_size(a.value_size)) for a in needs.attention)
            total.state_bytes, total.kv_split = needs.state_bytes, total.head_parameters > 0
        return total

    [embedding], [head] = model.units["embedding"], model.units["head"]
    dtypes = Counter[str]()
    for name in model.slots:
        dtypes[recipes.stored_dtype(name)] += model.expected[name].numel()
    inner = [name for name in model.slots if name not in (embedding, head, *model.units["shared"])]
    widest = max(max(model.expected[name].shape[-2:]) for name in inner)
    return ModelProfile(
        layers=[unit(index) for index in range(len(model.layers))],
        embedding=unit("embedding"),
        head=unit("head"),
        shared=unit("shared"),
        tied=recipes.provider[embedding] == recipes.provider[head],
        max_context=_longest_context(config),
        vocabulary=len(model.expected[head]),
        activation_values=4 * widest + 8 * model.expected[embedding].shape[1],
        dtype=dtypes.most_common(1)[0][0],
        proved_with=transformers_version,
        splitting=splitting,
        carried_values=max(sum(math.prod(each.shape_for(1)) for each in n.cut.tensors.values()) for n in model.needs),
        largest_matrix=max(model.slots[name].outputs * model.slots[name].inputs for name in inner),
        staging_bytes=recipes.staging_bytes(),
    )


def _longest_context(config: PreTrainedConfig) -> int:
    """Past its original context, longrope turns every token of a batch by the longest sequence's rule."""
    limits = [FARTHEST, getattr(config, "max_position_embeddings", None)]
    rope: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
    return min(limit for limit in limits if isinstance(limit, int) and limit > 0)
