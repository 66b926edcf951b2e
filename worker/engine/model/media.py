"""Turns images and sound into a model's inputs, with its own processor."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image, ImageOps

from tensorherd.errors import InvalidRequest
from tensorherd.worker.engine.model.relay import Tensors

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_PIXELS, MAX_IMAGES = 2**26, 32


def decode_images(files: Sequence[bytes]) -> list[Image.Image]:
    if len(files) > MAX_IMAGES:
        raise InvalidRequest(f"there are {len(files)} images, where a request holds {MAX_IMAGES}")
    images, pixels = [], 0
    for number, data in enumerate(files, 1):
        try:
            with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=FORMATS) as image:
                if (pixels := pixels + image.width * image.height) > MAX_PIXELS:
                    raise Image.DecompressionBombError
                images.append(ImageOps.exif_transpose(image).convert("RGB"))
        except Image.DecompressionBombError:
            raise InvalidRequest(f"with image {number}, the request has more than {MAX_PIXELS} pixels") from None
        except Exception:  # Its decoders raise all kinds.
            raise InvalidRequest(f"image {number} is damaged, or is none of {', '.join(FORMATS)}") from None
    return images


def see(processor: Any, messages: list[dict[str, Any]], **options: Any) -> tuple[list[int], Tensors]:
    """The prompt's tokens, and its other inputs. The messages hold decoded images, so nothing is fetched."""
    options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    made = {
        name: each for name, each in processor.apply_chat_template(messages, **options).items() if torch.is_tensor(each)
    }
    made.pop("attention_mask", None)
    return made.pop("input_ids")[0].tolist(), made


def hear(processor: Any, samples: Any) -> Tensors:
    """One channel, at the rate that the model was trained on."""
    extractor = getattr(processor, "feature_extractor", processor)
    if len(samples) > getattr(extractor, "n_samples", len(samples)):
        seconds = extractor.n_samples / extractor.sampling_rate
        raise InvalidRequest(
            f"the model hears {seconds:g} s at a time, at {extractor.sampling_rate} Hz; cut the sound up"
        )
    made = extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt")
    return {name: each for name, each in made.items() if torch.is_tensor(each)}
