"""Makes one vector of a text's hidden states, as the model's files for sentence-transformers say."""

from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch.nn import functional

from tensorherd.errors import BadData, UnsupportedModel
from tensorherd.jsontext import parse_value
from tensorherd.weights.source import Source
from tensorherd.worker.engine.metadata import read_json

MODULES = "modules.json"
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_PLAIN = {
    "transformer_task": "feature-extraction",
    "method": "forward",
    "method_output_name": "last_hidden_state",
    "format": "flat",
    "processing_kwargs": None,
}
_ACTIVATIONS = {name: getattr(torch.nn, name) for name in ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")}


def _weighted(hidden: torch.Tensor, weights: torch.Tensor, power: float = 1) -> torch.Tensor:
    return (hidden * weights[..., None]).sum(1) / weights.sum(1, keepdim=True) ** power


_MODES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda hidden, _: hidden[:, 0],
    "max": lambda hidden, mask: hidden.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
    "mean": _weighted,
    "mean_sqrt_len_tokens": lambda hidden, mask: _weighted(hidden, mask, 0.5),
    "weightedmean": lambda hidden, mask: _weighted(hidden, mask * mask.cumsum(1)),
    "lasttoken": lambda hidden, mask: hidden[torch.arange(len(mask)), mask.sum(1) - 1],
}


def _is_chat(config: dict[str, Any]) -> bool:
    """Whether a text is put in the chat template. Raises for whatever else would change its hidden states."""
    modalities = config.get("modality_config") or {}
    options = config | modalities.get("message", modalities.get("text", {}))
    for name, plain in _PLAIN.items():
        if (options.get(name) or plain) != plain:
            raise UnsupportedModel(f"its sentence_bert_config.json has the {name} {str(options[name])[:80]}")
    return "message" in modalities


class Pooling:
    """Without those files it is the mean, or the last token's for a model that generates, and is not normalised."""

    def __init__(self, source: Source, *, generates: bool) -> None:
        self._source, self._modes = source, ["lasttoken" if generates else "mean"]
        self.is_declared = MODULES in source.files
        self._steps: list[Callable[[torch.Tensor], torch.Tensor]] = []
        text, general = self._config("sentence_bert_config.json"), self._config("config_sentence_transformers.json")
        self.max_tokens, self.lowers = text.get("max_seq_length"), bool(text.get("do_lower_case"))
        self.prompt = str((general.get("prompts") or {}).get(general.get("default_prompt_name"), ""))
        self._size = general.get("truncate_dim")
        try:
            self.is_chat = _is_chat(text)
            for module in parse_value(source.read_file(MODULES), MODULES) if MODULES in source.files else ():
                self._add(str(module["type"]), str(module["path"]))
        except (ValueError, TypeError, KeyError, AttributeError, safetensors.SafetensorError) as error:
            raise BadData(f"{MODULES} or a module that it lists cannot be read: {error!r}") from None

    def __call__(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """hidden [texts, tokens, size], and mask [texts, tokens] with the padding at the end."""
        hidden = hidden.float().cpu().masked_fill(mask[..., None] == 0, 0)
        vectors = torch.cat([_MODES[mode](hidden, mask) for mode in self._modes], dim=1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors[:, : self._size]

    def _config(self, name: str) -> dict[str, Any]:
        return read_json(self._source, name) or {}

    def _add(self, kind: str, path: str) -> None:
        name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else ""
        config = self._config(f"{path}/config.json")
        if name == "Pooling" and config and (config.get("include_prompt", True) or not self.prompt):
            modes = config.get("pooling_mode") or [
                mode for flag, mode in _FLAGS.items() if config.get(f"pooling_mode_{flag}")
            ]
            self._modes = [modes] if isinstance(modes, str) else modes
            if not self._modes or not _MODES.keys() >= {*self._modes}:
                raise UnsupportedModel(f"its pooling, {self._modes}, is not supported")
        elif name == "Normalize":
            self._steps.append(functional.normalize)
        elif name == "Dense" and f"{path}/model.safetensors" in self._source.files and not config.get("use_residual"):
            tensors = {
                k: v.float()
                for k, v in safetensors.torch.load(self._source.read_file(f"{path}/model.safetensors")).items()
            }
            weight, bias = tensors["linear.weight"], tensors.get("linear.bias")
            activation = _ACTIVATIONS[config["activation_function"].rpartition(".")[2]]()
            self._steps.append(lambda vectors: activation(functional.linear(vectors, weight, bias)))
        elif name != "Transformer" or path:
            raise UnsupportedModel(f"its module {kind[:100]} in {path[:100]!r} is not supported as it is configured")
