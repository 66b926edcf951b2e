"""A tiny random model of each causal type, cut after every layer. As a program, it writes the support table."""

import argparse
import dataclasses
import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch

import tensorherd.worker.engine  # noqa: F401 - keeps transformers from fetching kernels

# isort: split
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tensorherd import TensorherdError
from tensorherd.v1.model_pb2 import Method, PinnedModel
from tensorherd.weights.checkpoint import Checkpoint, Layout
from tensorherd.weights.folder import Folder
from tensorherd.worker.engine.backends.choice import choose_backend
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.metadata import read_config
from tensorherd.worker.engine.model.examples import Case, Examples
from tensorherd.worker.engine.proving.profile import profile
from tensorherd.worker.engine.proving.trial import generate
from tensorherd.worker.engine.stage import Stage
from tests.support.models import random_prompts, reference_model

DEPTH, VOCABULARY = 4, 331
SIZES = {
    DEPTH: """num_hidden_layers n_layer n_layers num_layers num_blocks decoder_layers encoder_layers num_decoder_layers
        num_encoder_layers num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads
        linear_num_heads linear_num_value_heads mamba_n_heads mamba_num_heads num_experts num_local_experts
        n_routed_experts moe_num_experts zero_expert_num""",
    VOCABULARY: """vocab_size unpadded_vocab_size vocab_size_per_layer_input ngram_vocab_size_base
        encoder_hash_byte_group_vocab""",
    512: "max_position_embeddings n_positions n_ctx max_seq_len",
    80: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size ffn_dim dff
        mlp_only_intermediate_size decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner dim_ff""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size output_embedding_size
        word_embed_proj_dim lru_width attention_hidden_size ple_embed_dim""",
    32: """moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank
        router_hidden_size mamba_d_head mamba_head_dim mamba_headdim index_n_heads indexer_n_heads""",
    16: """head_dim swa_head_dim global_head_dim v_head_dim d_head dim_head kv_channels index_head_dim indexer_head_dim
        linear_head_dim linear_key_head_dim linear_value_head_dim state_size mamba_d_state ssm_state_size hc_lowrank
        hidden_size_per_layer_input qk_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim chunk_size mamba_chunk_size time_step_rank mamba_dt_rank
        laurel_rank adapter_rank index_topk indexer_budget sliding_window sliding_window_size window_size floor_scale
        attention_window_size attention_chunk_size local_attention keep_window_size log_scaling_n_floor""",
    2: """num_key_value_heads swa_num_key_value_heads num_kv_heads linear_num_key_heads num_experts_per_tok moe_k
        num_experts_per_token moe_topk moe_top_k num_kv_shared_layers o_groups max_window_layers""",
    1: "n_group topk_group n_groups num_expert_group first_k_dense_replace",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
NEVER_UNSET = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
CONVOLVING = {"layer_types": ["conv", "full_attention"] * 2}
EXTRAS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 80, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": CONVOLVING,
    "lfm2_moe": CONVOLVING,
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
"""What a type's defaults leave out, or state in terms of its full size."""
PATHS = {
    "flat": "In flat batches",
    "apart": "One sequence at a time",
    "uncached": "One sequence at a time, without a cache",
    "uncut": "One sequence at a time, on one device",
    "refused": "Refused",
    "unbuilt": "Not tried, since transformers runs no tiny one made from the type's defaults",
    "wrong": "Silently wrong",
}


def tiny_values(default):
    values, depth = {}, getattr(default, "num_hidden_layers", None)
    for name in {field.name for field in dataclasses.fields(default)} & default.to_dict().keys():
        value = getattr(default, name, None) if name in default.sub_configs else default.to_dict()[name]
        if isinstance(value, PreTrainedConfig):
            values[name] = type(value)(**tiny_values(value)).to_dict()
        elif name in SIZE_OF and (value > 0 if type(value) is int else value is None and name in NEVER_UNSET):
            values[name] = SIZE_OF[name]
        elif name.endswith("_token_id") and type(value) is int and value >= VOCABULARY:
            values[name] = 1
        elif name.endswith(("layer_types", "block_type")) and isinstance(value, list) and len(value) == depth:
            values[name] = list(itertools.islice(itertools.cycle(dict.fromkeys(value)), DEPTH))
        elif name == "is_decoder":
            values[name] = True
    if "kv_lora_rank" in values:  # Latent attention has a key for each head, whose size follows from the others.
        values = {name: each for name, each in values.items() if name != "head_dim"} | {"num_key_value_heads": DEPTH}
    return values | EXTRAS.get(default.model_type, {})


def save_tiny(kind, folder):
    config = CONFIG_MAPPING[kind](**tiny_values(CONFIG_MAPPING[kind]()))
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict())).num_parameters() < 3e7
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.is_floating_point()):
            parameter.add_(0.08 * torch.randn_like(parameter))
    model.save_pretrained(folder)


def stages_of(folder, described, bounds=None, limits=None, backend=None):
    source = Checkpoint(Layout(Folder(folder, "tiny")))
    spans = itertools.pairwise(bounds or range(len(described.layers) + 1))
    given = (read_config(source), described.method, Examples(source))
    limits, backend = limits or Limits(7, 3, 64, 256), backend or choose_backend("cpu", "float32")
    stages = [Stage(*given, range(*span), backend, limits) for span in spans]
    for stage in stages:
        stage.load(source)
    return stages


def profiled(folder):
    return profile(PinnedModel(origin="it"), Checkpoint(Layout(Folder(folder, "tiny"))))


def assert_matches_transformers(folder, backend=None, tolerance=1e-4, *, like=None, length=50):
    """In two stages, with a chunked prompt and three steps of decoding."""
    [tokens], described = random_prompts([length]), profiled(folder)
    stages = stages_of(folder, described, (0, 1, 4), Limits(32, 2, length + 1, 2 * length), backend)
    expected = (like or reference_model(folder))(torch.tensor([tokens])).logits[0, -4:-1].detach()
    [found] = generate(stages, [Case(tokens, length - 3, {})])
    torch.testing.assert_close(found.float().cpu(), expected, rtol=0, atol=tolerance)
    return stages


def verdict(kind, device):
    """With other weights, prompts and chunks than the proof's."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    chance = torch.Generator().manual_seed(1)
    cases = [Case(torch.randint(5, 250, (size + 5,), generator=chance).tolist(), size, {}) for size in (45, 3, 18)]
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        try:
            save_tiny(kind, folder := Path(name))
            reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
            expected = [
                reference(torch.tensor([c.tokens]), use_cache=False).logits[0, c.prompt - 1 : -1] for c in cases
            ]
        except Exception as error:
            return kind, "unbuilt", repr(error)
        try:
            described = profiled(folder)
            backend = choose_backend(device, "float32")
            found = [each.cpu() for each in generate(stages_of(folder, described, backend=backend), cases)]
        except TensorherdError as error:
            return kind, "refused", str(error).removeprefix("it is refused: ")
    errors = [
        (own - each).nan_to_num(0, 9, 9).abs().max() / each.nan_to_num(0, 0, 0).abs().max()
        for own, each in zip(found, expected, strict=True)
    ]
    if not max(errors) < 1e-3 or any(own.isnan().any() for own in found):
        return kind, "wrong", f"{max(errors):.1e}"
    method = described.method
    path = (
        "uncut"
        if method.cutting == Method.NOWHERE
        else {Method.FLAT: "flat", Method.UNCACHED: "uncached"}.get(method.decoding, "apart")
    )
    return kind, path, f"{method.not_flat} {method.no_forward} {described.splitting.refusal * (path == 'flat')}"


def page(found):
    names = defaultdict(list)
    for kind, path, _ in sorted(found):
        names[path].append(f"`{kind}`")
    rows = (f"| {title} | {len(names[path])} | {', '.join(names[path])} |" for path, title in PATHS.items())
    return f"""# Causal model types

Written by `make architectures`, with transformers {transformers.__version__}.
A tiny random model of each type is proved as a deployment is, cut after every layer, and compared with transformers
through chunked prompts and decoding. A real model's own options may put it on
[another path](models.md#how-a-model-runs), which `tensorherd plan` then says.

| Path | Types | |
|---|---|---|
{chr(10).join(rows)}
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--device", default="cpu")
    given, found, start = parser.parse_args(), [], time.monotonic()
    kinds, trial = given.kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, functools.partial(verdict, device=given.device)
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:
        for kind, path, note in pool.imap_unordered(trial, kinds):
            print(f"{time.monotonic() - start:4.0f} s  {kind}: {path} {' '.join(note.split())[:260]}", flush=True)
            found.append((kind, path, note))
    if not given.kinds and given.device == "cpu":
        (Path(__file__).parents[2] / "docs/model-types.md").write_text(page(found))
    return any(path == "wrong" for _, path, _ in found)


if __name__ == "__main__":
    sys.exit(main())
