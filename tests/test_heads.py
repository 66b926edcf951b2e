"""Tiny models for other tasks than generating text, through real daemons and against their own libraries."""

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from tensorherd import InvalidRequest
from tests.support.models import SMOL, hub_folder, tiny_model

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 331}
BOTH = {"vocab_size": 331, "d_model": 32, "encoder_layers": 2, "decoder_layers": 2}
IDS, PIXELS = torch.tensor([[0, 9, 8, 330, 2]]), torch.linspace(-2, 2, 3 * 32 * 32).view(1, 3, 32, 32)
MODELS = {
    "ResNetForImageClassification": ({"hidden_sizes": [16, 32], "depths": [2, 2]}, {"pixel_values": PIXELS}),
    "CLIPModel": (
        {"text_config": TEXT | {"eos_token_id": 330}, "vision_config": SIZES | {"image_size": 32, "patch_size": 8}},
        {"input_ids": IDS, "pixel_values": PIXELS},
    ),
    "BartForSequenceClassification": (BOTH, {"input_ids": IDS}),
    "MarianMTModel": (
        BOTH | {"pad_token_id": 1, "decoder_start_token_id": 1},
        {"input_ids": IDS, "decoder_input_ids": IDS},
    ),
    "Wav2Vec2ForSequenceClassification": (SIZES | {"conv_dim": [16] * 7}, {"input_values": PIXELS.view(1, -1)}),
    "RobertaForMaskedLM": (TEXT | {"max_position_embeddings": 66}, {"input_ids": IDS}),
}
TOO_LONG = {
    "Wav2Vec2ForSequenceClassification": ({"input_values": torch.zeros(1, 16000 * 60)}, "context holds 1536"),
    "RobertaForMaskedLM": ({"input_ids": [[5] * 65]}, "65 tokens, where the context holds 64"),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.long] * bool(at)) for at, n in enumerate(MODELS)])
def test_forward_returns_what_transformers_does(client, tmp_path, name):
    torch.manual_seed(0)
    (values, inputs), kind = MODELS[name], getattr(transformers, name)
    (reference := kind(kind.config_class(**values)).eval()).save_pretrained(tmp_path)
    if "input_values" in inputs:
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    model = client.deploy(tmp_path, name="head", stages=2)
    found, (key, expected) = model.forward(**inputs), next(iter(reference(**inputs).items()))
    torch.testing.assert_close(found[key], expected, rtol=0, atol=1e-4)
    if name in TOO_LONG:
        with pytest.raises(InvalidRequest, match=TOO_LONG[name][1]):
            model.forward(**TOO_LONG[name][0])


@pytest.mark.long
def test_embed_follows_a_chat_template_a_prompt_and_a_shorter_vector(client, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_folder(SMOL), model_max_length=40)
    base = tiny_model("llama", vocab_size=len(tokenizer)).model
    for each in (tokenizer, base):
        each.save_pretrained(tmp_path / "base")
    modules = [Transformer(str(tmp_path / "base")), Pooling(base.config.hidden_size, "lasttoken"), Normalize()]
    own = SentenceTransformer(modules=modules, prompts={"q": "Query: "}, default_prompt_name="q", truncate_dim=8)
    own.save(str(tmp_path / "own"))
    texts, model = ["A cat sat.", " Hello there \n", "word " * 100], client.deploy(tmp_path / "own")
    torch.testing.assert_close(model.embed(texts), own.encode(texts, convert_to_tensor=True).cpu(), rtol=0, atol=1e-4)
    with pytest.raises(InvalidRequest, match="embed takes a list of texts"):
        model.embed([5, 6])
