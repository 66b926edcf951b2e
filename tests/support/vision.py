"""A tiny vision-language model with a real tokenizer and processor."""

import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

from tests.support.models import SMOL, hub_folder

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
)


def photograph(name="china.jpg"):
    """One of the two that scikit-learn ships."""
    return Image.fromarray(load_sample_image(name))


def save_llava(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        hub_folder(SMOL), extra_special_tokens={"image_token": "<image>"}
    )
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 56}, crop_size=56)
    patches = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    processor = transformers.LlavaProcessor(pictures, tokenizer, chat_template=TEMPLATE, **patches)
    sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 56, "patch_size": 14, **sizes},
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), **sizes},
        image_token_index=tokenizer.image_token_id,
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor
