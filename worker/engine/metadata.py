"""A model's config and tokenizer, opened without running any code from its repository."""

import codecs
import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers import __version__ as transformers_version

from tensorherd.errors import BadData, UnsupportedModel
from tensorherd.weights.checkpoint import VOCABULARIES, parse_json
from tensorherd.weights.source import Source


@contextlib.contextmanager
def _copied(source: Source, names: Iterable[str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tensorherd-") as folder:
        for name in names:
            (Path(folder) / name).write_bytes(source.read_file(name).removeprefix(codecs.BOM_UTF8))
        yield Path(folder)


def read_config(source: Source) -> PreTrainedConfig:
    if "config.json" not in source.files:
        raise UnsupportedModel("it has no config.json")
    with _copied(source, ["config.json"]) as folder:
        plain = parse_json((folder / "config.json").read_bytes(), "config.json")
        kind = str(plain.get("model_type"))
        if kind not in CONFIG_MAPPING:
            remote = ", and code from a model's repository is never run" if "auto_map" in plain else ""
            raise UnsupportedModel(f"transformers {transformers_version} has no model type {kind[:80]!r}{remote}")
        if quantisation := plain.get("quantization_config"):
            method = quantisation.get("quant_method", "unnamed") if isinstance(quantisation, dict) else "unnamed"
            raise UnsupportedModel(f"it is quantised ({method}); use the original weights")
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise UnsupportedModel(f"{kind} is not a causal language model")
    return config


def read_generation_config(source: Source) -> dict[str, Any]:
    """Older models keep these values in config.json."""
    name = "generation_config.json" if "generation_config.json" in source.files else "config.json"
    return {key: value for key, value in parse_json(source.read_file(name), name).items() if value is not None}


def read_tokenizer(source: Source) -> Any:
    """None if the model has none."""
    if VOCABULARIES.isdisjoint(source.files):
        return None
    with _copied(source, source.files) as folder:
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise BadData(f"the model's tokenizer cannot be opened: {error}") from None
