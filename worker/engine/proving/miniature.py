"""A model with the options of a real one, small enough to run in milliseconds.

Only counts and widths shrink. The size of a head stays, since rotary settings are stated in terms of it.
"""

import contextlib
import copy
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from tensorherd.errors import UnsupportedModel
from tensorherd.v1.model_pb2 import Method
from tensorherd.worker.engine.model.architectures import build
from tensorherd.worker.engine.model.stacks import main_stack

VOCABULARY = 307
MAX_PARAMETERS = 150_000_000
ROPE_SWITCH = 11

_AT_MOST = {
    VOCABULARY: r"(unpadded_|src_|tgt_|decoder_)?vocab_size(_per_layer_input)?|ngram_vocab_size_base",
    88: r"(dense_|first_dense_|mlp_only_)?intermediate_size(_mlp)?"
    r"|(en|de)coder_ffn_dim|ffn_dim|ffn_hidden_size|n_inner|d_?ff|dim_ff",
    40: r"(moe|shared|shared_experts?|moe_shared_expert)_intermediate_size|expert_ffn_hidden_size|(kv|q|o)_lora_rank",
    8: r"num_experts|num_local_experts|n_routed_experts|moe_num_experts|zero_expert_num"
    r"|(mamba_)?chunk_size|index_topk|indexer_budget",
    # Thresholds of length, so that the proof's prompts cross them.
    6: r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size|floor_scale|log_scaling_n_floor",
    2: r"num_experts_per_tok(en)?|moe_k|moe_top_?k|n_group|num_expert_group",
    1: r"topk_group",
}
_NARROWER = {
    16: r"linear_(key_|value_)?head_dim|(ssm_)?state_size|mamba_d_state|hidden_size_per_layer_input",
    4: r"linear_num_(value_)?heads",
    2: r"linear_num_key_heads|o_groups",
    1: r"(mamba_)?n_groups",
}
_WITH_HEADS = (
    r"(swa_)?num_(attention_)?heads|n_heads?|(num_)?((en|de)coder_)?attention_heads|num_(en|de)coder_attention_heads"
)
_WITH_HIDDEN = r"mamba_n(um)?_heads|mamba_d_ssm"
_DEPTHS = r"num_(hidden_|(en|de)coder_)?layers|(en|de)coder_layers|n_layers?|num_blocks|depth"
_TOKEN = r".*_token_(id|index)"


def renumbering(config: PreTrainedConfig) -> Callable[[int], int]:
    """From the model's token ids to a miniature's. Those that the config names stay distinct."""
    found = (v for own in _nested(config.to_dict()) for k, v in own.items() if re.fullmatch(_TOKEN, k))
    special = sorted(
        {each for value in found for each in (value if isinstance(value, list) else [value]) if type(each) is int}
    )
    numbers = {token: 260 + at for at, token in enumerate(each for each in special if each >= 260)}
    plain = [token for token in range(260) if token not in special]
    return lambda token: numbers.get(token, token if token in special else plain[token % len(plain)])


def _nested(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield values
    for each in values.values():
        yield from _nested(each) if isinstance(each, dict) and all(isinstance(key, str) for key in each) else ()


def _numbers(values: dict[str, Any], pattern: str) -> list[str]:
    return [name for name, value in values.items() if type(value) is int and value > 0 and re.fullmatch(pattern, name)]


def _cap(values: dict[str, Any], limits: dict[int, str]) -> None:
    for most, pattern in limits.items():
        for name in (name for name in values if re.fullmatch(pattern, name)):
            each = values[name] if isinstance(values[name], list) else [values[name]]
            capped = [min(value, most) if type(value) is int else value for value in each]
            values[name] = capped if isinstance(values[name], list) else capped[0]


def _narrow(values: dict[str, Any], hidden: int) -> int:
    """Two KV heads, with at most two heads for each. Return the new hidden size."""
    heads = max((values[name] for name in _numbers(values, _WITH_HEADS)), default=0)
    shared = _numbers(values, r"(swa_)?num_(key_value|kv)_heads|kv_n_heads")
    kv_heads = values[shared[0]] if shared else heads
    few = min(kv_heads, 2) * min(heads // kv_heads, 2) if heads else 0
    values |= {name: min(values[name], 2) for name in shared} | dict.fromkeys(_numbers(values, _WITH_HEADS), few)
    scale = few / heads if heads else min(128 / hidden, 1)
    values |= {name: math.ceil(values[name] * scale) for name in _numbers(values, _WITH_HIDDEN)}
    _cap(values, _NARROWER)
    return math.ceil(hidden * scale)


def shrink(config: PreTrainedConfig, depth: int, *, narrow: bool = True) -> PreTrainedConfig:
    """Keep the first `depth` layers of the main stack, and two of any other."""
    whole, renumber, widths = copy.deepcopy(config.to_dict()), renumbering(config), {}
    text = config.get_text_config(decoder=True)
    owners = [
        (whole, config),
        *((whole[name], getattr(config, name)) for name in config.sub_configs if whole.get(name)),
    ]
    for values, own in owners:
        kept = depth if own.model_type == text.model_type else 2
        for name in _numbers(values, _DEPTHS):
            layers, values[name] = values[name], min(values[name], kept)
            values |= {
                k: v[:kept] for k, v in values.items() if isinstance(v, list) and len(v) == layers and "token" not in k
            }
        if narrow and type(hidden := getattr(own, "hidden_size", None)) is int:
            widths[id(values)] = (hidden, _narrow(values, hidden))
    for values in _nested(whole):
        _cap(values, _AT_MOST)
        pairs = dict([*widths.values(), *filter(None, [widths.get(id(values))])])
        for name in _numbers(values, r".*(hidden_size|emb.*|d_model|lru_width|projection_dim)"):
            values[name] = pairs.get(values[name], values[name])
        for name in (name for name in values if re.fullmatch(_TOKEN, name) and values[name] is not None):
            values[name] = (
                list(map(renumber, values[name])) if isinstance(values[name], list) else renumber(values[name])
            )
        if "original_max_position_embeddings" in values and "longrope" in str(whole):
            values["original_max_position_embeddings"] = ROPE_SWITCH
    small: PreTrainedConfig = type(config).from_dict(whole)
    return small


def _outlined(config: PreTrainedConfig, method: Method) -> Any:
    with torch.device("meta"):
        return build(copy.deepcopy(config), method, torch.float32, "eager")


class LayerKind(NamedTuple):
    """What sets a layer apart."""

    tensors: list[str]
    listed: list[object]
    """What the config lists for it."""


def layer_kinds(config: PreTrainedConfig, method: Method) -> list[LayerKind]:
    """Of each layer of the main stack."""
    try:
        stack = main_stack(_outlined(config, method))
    except UnsupportedModel:
        return [LayerKind([], [])]
    listed = (each for each in config.get_text_config(decoder=True).to_dict().values() if isinstance(each, list))
    lists = [each for each in listed if len(each) == len(stack) and 1 < len(set(map(str, each))) <= 4]
    return [LayerKind(list(layer.state_dict()), [each[at] for each in lists]) for at, layer in enumerate(stack)]


def miniatures(config: PreTrainedConfig, method: Method) -> Iterator[PreTrainedConfig]:
    """The smallest first, each with every kind of layer. transformers may fail to run any of them."""
    kinds = layer_kinds(config, method)
    least = max(3, *(kinds.index(kind) + 1 for kind in kinds))
    for narrow, depth in dict.fromkeys((narrow, depth) for narrow in (True, False) for depth in (least, 10**6)):
        with contextlib.suppress(Exception):
            small = shrink(config, depth, narrow=narrow)
            own = [kind.tensors for kind in layer_kinds(small, method)]
            has_every_kind = all(kind.tensors in own for kind in kinds)
            if has_every_kind and _outlined(small, method).num_parameters() <= MAX_PARAMETERS:
                yield small


def random_model(config: PreTrainedConfig, method: Method, seed: int = 0) -> Any:
    """Every weight is random and of a size that matters, also those that transformers starts at 0 or 1."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = build(copy.deepcopy(config), method, torch.float32, "eager")
        for parameter in (each for each in model.parameters() if each.is_floating_point()):
            spread = 0.1 if parameter.ndim < 2 else min(math.prod(parameter.shape[1:]) ** -0.5, 0.1)
            parameter.add_(spread * torch.randn_like(parameter))
    return model
