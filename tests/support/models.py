"""Tiny random models, and transformers as the reference for what any model should say."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM

from tensorherd.worker.engine.formats.quantising import quantise

SMOL, SMOL_360, GPT2 = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2",
)
VOCABULARY = 331
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
TINY = {
    "llama": {},
    "gemma3_text": {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "qwen3_moe": _EXPERTS,
    "qwen3_next": {
        **_EXPERTS,
        "shared_expert_intermediate_size": 32,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": {},
}


def tiny_model(kind, seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **{**_COMMON, **TINY.get(kind, {}), **changes}))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def save_rounded(folder, bits):
    """The tiny Llama, with the weights that quantising gives it."""
    rounded = tiny_model("llama")
    with torch.no_grad():
        for name, weight in ((name, each) for name, each in rounded.named_parameters() if each.ndim == 2):
            weight.copy_(quantise(weight, bits if ".layers." in name else "int8").widened())
    rounded.save_pretrained(folder)


@functools.cache
def hub_folder(name, *others):
    patterns = ["*.json", "*.txt", "spiece.model", "model.safetensors"]
    return snapshot_download(name, allow_patterns=[*patterns, *others], ignore_patterns=[] if others else ["*/*"])


@functools.lru_cache(maxsize=2)
def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@functools.cache
def _greedy(folder, prompt, count, cached):
    model, tokens, logprobs, cache = reference_model(folder), list(prompt), [], None
    for _ in range(count):
        with torch.no_grad():
            options = {"past_key_values": cache} if cached else {}
            out = model(torch.tensor([tokens if cache is None else tokens[-1:]]), **options, use_cache=cached)
        best, cache = out.logits[0, -1].log_softmax(-1).max(-1), out.past_key_values if cached else None
        tokens.append(int(best.indices))
        logprobs.append(float(best.values))
    return tokens[len(prompt) :], logprobs


def greedy(folder, prompt, count, *, cached=True):
    """The tokens and logprobs that transformers gives in float32."""
    return _greedy(str(folder), tuple(prompt), count, cached)


def random_prompts(lengths, seed=0):
    chance = random.Random(seed)
    return [[chance.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def assert_says_what_transformers_says(model, folder, prompts, counts=None, *, cached=True):
    counts = counts or [4 + at % 7 for at in range(len(prompts))]

    def check(prompt, count):
        out = model.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True, logprobs=True)
        return out.token_ids, pytest.approx(out.logprobs, abs=1e-3)

    expected = [greedy(folder, prompt, count, cached=cached) for prompt, count in zip(prompts, counts, strict=True)]
    assert check(prompts[-1], counts[-1]) == expected[-1]
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert list(pool.map(check, prompts, counts)) == expected
