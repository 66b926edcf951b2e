"""A model with the options of a real one, small enough to run in milliseconds.

Only counts and widths shrink. The size of a head stays, since rotary settings are stated in terms of it.
"""

import math
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from tensorherd.errors import UnsupportedModel

VOCABULARY = 307
MAX_PARAMETERS = 60_000_000

_AT_MOST = {
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    88: "intermediate_size ffn_dim ffn_hidden_size n_inner dff intermediate_size_mlp dense_intermediate_size",
    40: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank",
    16: "linear_key_head_dim linear_value_head_dim",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    # Thresholds of length, so that the proof's prompts cross them.
    6: "sliding_window sliding_window_size window_size attention_chunk_size floor_scale",
    4: "linear_num_value_heads",
    2: "num_experts_per_tok moe_k moe_topk n_group linear_num_key_heads",
    1: "topk_group",
}
_WITH_HIDDEN_SIZE = ("word_embed_proj_dim", "mamba_n_heads", "mamba_num_heads", "mamba_d_ssm")


def shrink(config: PreTrainedConfig, depth: int) -> PreTrainedConfig:
    """Keep the first `depth` layers."""
    values, layers = config.to_dict(), config.num_hidden_layers

    def change(name: str, value: int) -> None:
        if type(values.get(name := config.attribute_map.get(name, name))) is int:
            values[name] = value

    for most, names in _AT_MOST.items():
        for name in names.split():
            if type(value := values.get(config.attribute_map.get(name, name))) is int:
                change(name, min(value, most))
    for name, value in values.items():
        if isinstance(value, list) and len(value) == layers and "token" not in name:
            values[name] = value[:depth]
        elif name.endswith("_token_id") and value is not None:
            values[name] = 0
    change("num_hidden_layers", depth)
    if heads := getattr(config, "num_attention_heads", None):
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        few_kv_heads = min(kv_heads, 2)
        few_heads = few_kv_heads * min(heads // kv_heads, 2)
        change("num_key_value_heads", few_kv_heads)
        change("num_attention_heads", few_heads)
        for name in ("hidden_size", *_WITH_HIDDEN_SIZE):
            if type(value := getattr(config, name, None)) is int:
                change(name, math.ceil(value * few_heads / heads))
    small: PreTrainedConfig = type(config).from_dict(values)
    return small


def random_model(config: PreTrainedConfig, seed: int = 0) -> Any:
    """Every weight is random and of a size that matters, also those that transformers starts at 0 or 1."""
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
    if size > MAX_PARAMETERS:
        raise UnsupportedModel(f"no miniature of it is small enough to test ({size:,} parameters)")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
        for parameter in model.parameters():
            spread = 0.1 if parameter.ndim < 2 else min(parameter.shape[-1] ** -0.5, 0.1)
            parameter.add_(spread * torch.randn_like(parameter))
    return model
