"""Which of transformers' classes a checkpoint is for."""

from typing import Any

import torch
import transformers
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from tensorherd.errors import UnsupportedModel
from tensorherd.v1.model_pb2 import Method

_WITHOUT_A_NAME = (
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "IMAGE_CLASSIFICATION",
)


def _mapped(config: PreTrainedConfig, task: str) -> Any:
    mapping = getattr(transformers, f"MODEL_FOR_{task}_MAPPING" if task else "MODEL_MAPPING")
    found = mapping.get(type(config), None)
    return found[0] if isinstance(found, tuple | list) else found


def _named(name: str) -> Any:
    found = getattr(transformers, name, None) if name.isidentifier() else None
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) else None


def possible_classes(config: PreTrainedConfig, *, embeds: bool) -> list[Any]:
    """The likeliest first. A checkpoint of sentence-transformers `embeds`, and needs no head."""
    named, base = _named(str((config.architectures or [""])[0])), _mapped(config, "")
    named = named if named and (named.config_class is None or isinstance(config, named.config_class)) else None
    reads = _mapped(config, "MASKED_LM") and not getattr(config, "is_decoder", False)
    causal = None if config.is_encoder_decoder or reads else _mapped(config, "CAUSAL_LM")
    if embeds:
        classes = [named if named and named.__name__.endswith("EncoderModel") else base]
    elif named is None:
        classes = [*(_mapped(config, task) for task in _WITHOUT_A_NAME[:3]), causal]
        classes += [*(_mapped(config, task) for task in _WITHOUT_A_NAME[3:]), base]
    else:
        classes = [causal, base] if named is base else [named, causal if generates(named) else None]
    if not any(classes):
        raise UnsupportedModel(f"transformers has no model class for the type {config.model_type}")
    return list(dict.fromkeys(filter(None, classes)))


def generates(architecture: Any) -> bool:
    return issubclass(architecture, GenerationMixin)


def class_of(config: PreTrainedConfig, method: Method) -> Any:
    if found := _named(method.architecture) if method.architecture else _mapped(config, "CAUSAL_LM"):
        return found
    raise UnsupportedModel(f"transformers {transformers.__version__} has no class {method.architecture}")


def build(config: PreTrainedConfig, method: Method, dtype: torch.dtype, attention: str) -> Any:
    """A class for text alone takes that part of a config for several modalities."""
    architecture = class_of(config, method)
    if architecture.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    return architecture._from_config(config, dtype=dtype, attn_implementation=attention).eval()
