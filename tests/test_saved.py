"""Checkpoints as people really save them, against the libraries that wrote them."""

import json
import shutil

import peft
import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file

from tensorherd import BadData, UnsupportedModel
from tensorherd.worker.engine.backends.choice import choose_backend
from tests.support.architectures import assert_matches_transformers, profiled
from tests.support.models import random_prompts, tiny_model


@pytest.mark.parametrize("wrap", ["module.{}", "_orig_mod.{}", "module._orig_mod.{}"])
def test_the_names_of_wrappers_are_seen_through(share, tmp_path, wrap):
    file = shutil.copytree(share / "llama", tmp_path / "m") / "model.safetensors"
    checkpointed = {name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): t for name, t in load_file(file).items()}
    save_file({wrap.format(name): each.clone() for name, each in checkpointed.items()}, file)
    assert_matches_transformers(file.parent, like=tiny_model("llama"))


def adapted(kind, base=None, **options):
    model = peft.get_peft_model(base or tiny_model(kind), peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (
            "llama",
            {
                "target_modules": "all-linear",
                "use_rslora": True,
                "rank_pattern": {"q_proj": 2},
                "alpha_pattern": {"v_proj": 20},
            },
        ),
        (
            "llama",
            {"target_modules": ["q_proj", "down_proj"], "use_dora": True, "modules_to_save": ["lm_head", "norm"]},
        ),
        ("llama", {"target_modules": ["embed_tokens", "o_proj"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    ],
)
def test_an_adapter_beside_its_base_is_merged(tmp_path, kind, options):
    tiny_model(kind).save_pretrained(tmp_path)
    (model := adapted(kind, **options)).save_pretrained(tmp_path)
    assert_matches_transformers(tmp_path, like=model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        pytest.param({"target_modules": ["lm_head"]}, marks=pytest.mark.long),
        pytest.param({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, marks=pytest.mark.long),
        pytest.param(
            {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
            marks=pytest.mark.long,
        ),
    ],
)
def test_an_adapter_changes_tied_weights_as_peft_does(tmp_path, options):
    (base := tiny_model("llama", tie_word_embeddings=True)).save_pretrained(tmp_path)
    (model := adapted("llama", base, **options)).save_pretrained(tmp_path, save_embedding_layers=False)
    assert_matches_transformers(tmp_path, like=model)


def test_an_adapter_alone_finds_its_base_and_a_peft_model_can_be_published(client, share, tmp_path):
    model, [prompt] = (
        adapted("llama", target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"]),
        random_prompts([9]),
    )
    model.peft_config["default"].base_model_name_or_path = str(share / "llama")
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    client.weights.publish("adapted", model)
    for name in (tmp_path, "herd:adapted"):
        found = (deployed := client.deploy(name, name="adapted")).forward(input_ids=[prompt])["logits"]
        torch.testing.assert_close(found, model(torch.tensor([prompt])).logits, rtol=0, atol=1e-4)
        deployed.undeploy()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"peft_type": "IA3"}, UnsupportedModel, "uses IA3"),
        ({"init_lora_weights": "pissa"}, UnsupportedModel, "began as pissa"),
        (None, BadData, "no adapter_config.json"),
    ],
)
def test_an_adapter_is_never_left_out(tmp_path, change, error, message):
    tiny_model("llama").save_pretrained(tmp_path)
    adapted("llama", target_modules=["q_proj"]).save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change)) if change else config.unlink()
    with pytest.raises(error, match=message):
        profiled(tmp_path)


SCHEMES = {
    "int4": {"num_bits": 4, "strategy": "group", "group_size": 32},
    "int4 with zeros": {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False},
    "int8": {"num_bits": 8, "strategy": "channel"},
    "int8 unpacked": {"num_bits": 8, "strategy": "tensor", "symmetric": False},
    "float8": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "float8 in blocks": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [16, 32]},
}


@pytest.mark.parametrize(("scheme", "dtype"), [*((each, "float32") for each in SCHEMES), ("float8", "float16")])
def test_compressed_tensors_stay_small_and_equal_their_librarys_decompression(tmp_path, scheme, dtype):
    model = tiny_model("llama", hidden_size=128, num_attention_heads=4, head_dim=32, intermediate_size=192)
    groups = {"all": {"targets": ["Linear"], "weights": SCHEMES[scheme]}}
    apply_quantization_config(
        model, QuantizationConfig(config_groups=groups, ignore=["lm_head"], quantization_status="frozen")
    )
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data = (0.5 + torch.rand_like(parameter)) * {"int4": 0.05, "int8": 0.003, "floa": 0.002}[
                scheme[:4]
            ]
        elif name.endswith("weight_zero_point") and not SCHEMES[scheme].get("symmetric", True):
            parameter.data = torch.randint_like(parameter, -3, 4)
    compressor = ModelCompressor.from_pretrained_model(
        model, quantization_format="int-quantized" if "unpacked" in scheme else None
    )
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    assert_matches_transformers(
        tmp_path, choose_backend("cpu", dtype), 1e-3 if dtype == "float32" else 0.05, like=model
    )
    layer = profiled(tmp_path).layers[0]
    assert layer.compressed_bytes + layer.packed_bytes < layer.parameters * (0.65 if "int4" in scheme else 1.15)
