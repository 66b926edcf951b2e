"""A model's config and tokenizer, opened without running any code from its repository."""

import codecs
import contextlib
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoFeatureExtractor,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
)
from transformers import __version__ as transformers_version

from tensorherd.errors import BadData, UnsupportedModel
from tensorherd.jsontext import MAX_VALUES, check_values, containers
from tensorherd.weights.checkpoint import VOCABULARIES, parse_json
from tensorherd.weights.source import Source
from tensorherd.worker.engine.formats.compressed import schemes

MAX_LAYERS, MAX_LABELS, MAX_VOCABULARY_VALUES = 2**12, 2**20, 2**23
_COUNTS = {
    r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depths?": MAX_LAYERS,
    r"num_labels|extra_ids|(num|n)_(\w+_)?experts": MAX_LABELS,
}
"""Of what transformers makes one by one."""


def _check_counts(values: dict[str, Any], name: str) -> None:
    for key, value in (item for _, each in containers(values) if isinstance(each, dict) for item in each.items()):
        count = sum(each for each in (value if isinstance(value, list) else [value]) if type(each) is int and each > 0)
        for pattern, most in _COUNTS.items():
            if count > most and re.fullmatch(pattern, key[:100]):
                raise BadData(f"{name} sets {key[:100]} to more than {most}")


@contextlib.contextmanager
def _copied(source: Source, names: Iterable[str]) -> Iterator[Path]:
    """For transformers, which reads whatever it is given."""
    with tempfile.TemporaryDirectory(prefix="tensorherd-") as folder:
        for name in (name for name in names if "/" not in name):
            data = source.read_file(name).removeprefix(codecs.BOM_UTF8)
            if name.endswith("config.json") and data:
                _check_counts(parse_json(data, name), name)
            elif name.endswith(".json"):
                check_values(data, name, most=MAX_VOCABULARY_VALUES if name in VOCABULARIES else MAX_VALUES)
            (Path(folder) / name).write_bytes(data)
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
        if quantisation := plain.pop("quantization_config", None):
            schemes(quantisation)
        (folder / "config.json").write_text(json.dumps(plain))
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if "auto_map" in plain and any(not hasattr(transformers, str(name)) for name in config.architectures or ()):
        raise UnsupportedModel("it needs code from its repository, which is never run")
    return config


def read_json(source: Source, name: str) -> dict[str, Any] | None:
    return parse_json(source.read_file(name), name) if name in source.files else None


def read_processor(source: Source) -> Any:
    """What prepares its images or sound. None if the model has none."""
    if {"preprocessor_config.json", "processor_config.json"}.isdisjoint(source.files):
        return None
    with _copied(source, source.files) as folder:
        try:
            hears = "sampling_rate" in (read_json(source, "preprocessor_config.json") or {})
            kind: Any = AutoFeatureExtractor if hears and VOCABULARIES.isdisjoint(source.files) else AutoProcessor
            return kind.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise UnsupportedModel(f"its processor cannot be opened: {' '.join(str(error).split())[:300]}") from None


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
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic of the tokenizers library is no Exception.
            raise BadData(f"the model's tokenizer cannot be opened: {str(error)[:300]}") from None
