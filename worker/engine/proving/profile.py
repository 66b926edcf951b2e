"""Describes a model to the planner, from its config and headers, once it is proved."""

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedConfig
from transformers import __version__ as transformers_version

from tensorherd.errors import BadData, TensorherdError, UnsupportedModel
from tensorherd.sizes import DEFAULT_CONTEXT, UNBOUNDED
from tensorherd.v1.model_pb2 import Method, ModelProfile, PinnedModel, Splitting, Unit
from tensorherd.weights.source import Source
from tensorherd.worker.engine.backends.cpu import packed_dtype, padded_value_size
from tensorherd.worker.engine.formats.quantising import Form
from tensorherd.worker.engine.loading import is_quantisable
from tensorherd.worker.engine.metadata import read_config
from tensorherd.worker.engine.model.architectures import class_of, generates, possible_classes
from tensorherd.worker.engine.model.examples import TEXT, Examples
from tensorherd.worker.engine.model.hollow import HollowModel
from tensorherd.worker.engine.model.rope import switch_of
from tensorherd.worker.engine.model.stacks import tower
from tensorherd.worker.engine.model.survey import Survey
from tensorherd.worker.engine.pooling import MODULES, Pooling
from tensorherd.worker.engine.proving.proof import cause, prove
from tensorherd.worker.engine.recipes import Recipes
from tensorherd.worker.engine.splitting import Split, splits

Chunks = Callable[[Sequence[str]], Sequence[int]]
"""Gives `Unit.chunks` for some stored tensors."""


def profile(
    pinned: PinnedModel, source: Source, chunks: Chunks = lambda _: (), like: Method | None = None
) -> ModelProfile:
    """`like` is the method of a deployment that is planned already, whose layers must keep their numbers."""
    try:
        described = _first_proved(source, chunks, like)
        if like and (described.method.decoding, described.method.cutting) != (like.decoding, like.cutting):
            raise UnsupportedModel(f"transformers {transformers_version} runs it in another way than was planned")
    except TensorherdError as error:
        if not isinstance(error, UnsupportedModel):
            raise
        raise UnsupportedModel(f"{pinned.origin} is refused: {error}") from None
    except Exception as error:
        raise UnsupportedModel(
            f"{pinned.origin} is refused: it cannot be proved to run correctly ({cause(error)})"
        ) from None
    described.model.CopyFrom(pinned)
    return described


def _first_proved(source: Source, chunks: Chunks, like: Method | None) -> ModelProfile:
    """A model for several modalities that is not proved with images may still be with text."""
    config, errors, no_images = read_config(source), list[Exception](), ""
    Pooling(source, generates=False)
    for architecture in [class_of(config, like)] if like else possible_classes(config, embeds=MODULES in source.files):
        takes = inspect.signature(architecture.forward).parameters
        sees = generates(architecture) and "pixel_values" in takes and not config.is_encoder_decoder
        choices = [True, False] if sees else [False]
        for images in [like.images] if like else choices:
            try:
                if images and Examples(source).processor is None:
                    raise UnsupportedModel("it has no processor_config.json or preprocessor_config.json")
                survey, splitting = prove(config, architecture, source, images=images)
                survey.model.method.no_images = no_images
                return _describe(config, survey, Recipes(survey.model, source), splitting, chunks)
            except (UnsupportedModel, BadData) as error:
                if images and not like:
                    no_images = str(error)
                else:
                    errors.append(error)
    raise errors[0]


def _unit(key: int | str, survey: Survey, recipes: Recipes, sliced: dict[str, Split], chunks: Chunks) -> Unit:
    model = survey.model
    names = [name for name in model.units[key] if name in recipes.provider]
    total = Unit(stored_bytes=recipes.stored_bytes(names), chunks=chunks(recipes.stored_names(names)))
    for name in names:
        count, owner = model.expected[name].numel(), model.owner(name)
        form = recipes.stored_form(name) if name in model.slots else Form("float32")
        total.parameters += count
        if form.group:
            total.compressed_parameters += count
            total.compressed_bytes += math.ceil(count * ((0.5 if form.name == "int4" else 1) + 4 / form.group))
        else:
            total.packed_bytes += count * getattr(torch, packed_dtype(form.name)).itemsize
            if is_quantisable(model, name):
                total.quantizable_parameters += count
        if not isinstance(owner, torch.nn.Embedding):
            total.active_parameters += round(count * getattr(owner, "active_share", 1))
        if (split := sliced.get(name)) is None:
            total.whole_parameters += count
            continue
        if split.heads:
            total.head_parameters += count
        if split.exchange:
            total.exchanges += 1
            total.exchanged_values += split.slot.inputs if name == model.embedding else split.slot.outputs
    if isinstance(key, int):
        layer = model.layers[key] if model.layers else model.module
        total.tower, total.kv_split = tower(model.names[layer], model.method), total.head_parameters > 0
        for shape in survey.attention[key] if model.is_flat else ():
            values = shape.kv_heads * (shape.key_size + padded_value_size(shape.value_size))
            total.kv_values += values
            if shape.window:
                total.window_values += values
        total.kv_values += survey.kv_bytes[key] // 4
        total.state_bytes = survey.state_bytes[key] + sum(each.state_bytes for each in model.recurrences.get(layer, ()))
    return total


def _describe(
    config: PreTrainedConfig, survey: Survey, recipes: Recipes, splitting: Splitting, chunks: Chunks
) -> ModelProfile:
    model, method, dtypes = survey.model, survey.model.method, Counter[str]()
    sliced = {} if splitting.refusal else splits(survey, gathered=splitting.gathered)
    unit = functools.partial(_unit, survey=survey, recipes=recipes, sliced=sliced, chunks=chunks)
    for name in (name for name in model.weights if name in recipes.provider and not recipes.stored_form(name).group):
        dtypes[recipes.stored_form(name).name] += model.expected[name].numel()
    inner = [model.expected[name].shape[-2:] for name in model.slots if model.in_layers(name)] or [torch.Size([1, 1])]
    text, ends = config.get_text_config(decoder=True), (model.embedding, model.head)
    keeps_scores = method.attention == "eager" or config.is_encoder_decoder
    described = ModelProfile(
        layers=[unit(index) for index in range(model.count)],
        embedding=unit("embedding"),
        head=unit("head"),
        shared=unit("shared"),
        max_context=_longest_context(text, model),
        vocabulary=len(model.expected[model.head]) if model.head and method.decoding != Method.NONE else 0,
        activation_values=4 * max(map(max, inner)) + 8 * getattr(text, "hidden_size", max(map(min, inner))),
        dtype=dtypes.most_common(1)[0][0],
        proved_with=transformers_version,
        splitting=splitting,
        carried_values=survey.carried_values,
        largest_matrix=max(shape.numel() for shape in inner),
        staging_bytes=recipes.staging_bytes(),
        method=method,
        window=survey.window if model.is_flat else 0,
        positions=survey.positions,
        score_values=getattr(text, "num_attention_heads", 1) if keeps_scores else 1,
    )
    if all(ends) and ends[0] in model.units["embedding"] and ends[1] in model.units["head"]:
        alone = described.head.parameters <= 1.02 * model.expected[model.head].numel()
        described.tied = alone and recipes.provider[ends[0]] == recipes.provider[ends[1]]
    if config.is_encoder_decoder and model.module.main_input_name == "input_ids":  # Its state grows with the source.
        for layer in described.layers:
            layer.state_bytes = layer.state_bytes * min(described.max_context, DEFAULT_CONTEXT) // TEXT
    return described


def _longest_context(config: PreTrainedConfig, model: HollowModel) -> int:
    """transformers' own cache goes wrong where long-context rope changes its angles."""
    names = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len")
    limits = [UNBOUNDED, 0 if model.is_flat else switch_of(config), *(getattr(config, name, None) for name in names)]
    for table, name in model.names.items():  # Some number their positions from after the padding's.
        if name.endswith("position_embeddings") and (padding := getattr(table, "padding_idx", None)) is not None:
            limits.append(table.num_embeddings - padding - 1)
    return min(limit for limit in limits if isinstance(limit, int) and limit > 0)
