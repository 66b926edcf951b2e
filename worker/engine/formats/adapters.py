"""Merges a PEFT adapter into the weights that it changes, as they are read."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensorherd.errors import BadData, UnsupportedModel
from tensorherd.weights.checkpoint import ADAPTER_CONFIG
from tensorherd.worker.engine.formats.quantising import Form
from tensorherd.worker.engine.formats.stored import Plain, Span, Stored, all_rows

PREFIX = "base_model.model."
_KEY = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
)
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""Values of `init_lora_weights`. With the others, such as PiSSA, PEFT changes the base as it loads the adapter."""


class Merged:
    """In float32, so that nothing of a small change is rounded away."""

    def __init__(self, base: Plain, own: Mapping[str, Plain], scale: float, *, flipped: bool) -> None:
        self._base, self._scale, self._flipped = base, scale, flipped
        self._others = [own["A"], own["B"], *filter(None, [own.get("magnitude_vector")])]
        self.shape, self.form = base.shape, Form("float32")
        self.parts = [each.parts[0] for each in (base, *self._others)]

    def spans(self, rows: range) -> list[Span]:
        return self._base.spans(rows) + [span for each in self._others for span in each.spans(all_rows(each))]

    def build(self, data: Sequence[memoryview], rows: range) -> torch.Tensor:
        a, b, *lengths = (
            each.build([part], all_rows(each)).float() for each, part in zip(self._others, data[1:], strict=True)
        )
        left, right = (a.T, b.T) if self._flipped else (b, a)
        merged = torch.addmm(
            self._base.build(data, rows).float(), left[rows.start : rows.stop], right, alpha=self._scale
        )
        return (
            torch.nn.functional.normalize(merged) * lengths[0][0, rows.start : rows.stop, None] if lengths else merged
        )


def _for_module(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    return next((value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)


def _name_in(tensors: Mapping[str, Stored], name: str) -> str:
    """A base may be saved without its prefix."""
    short = name.partition(".")[2]
    return short if name not in tensors and short in tensors else name


def merged(found: Mapping[str, Stored], config: Mapping[str, Any] | None, ties: Mapping[str, str]) -> dict[str, Stored]:
    """The adapter's tensors may stand beside the model's, or both may be in the state dict of a PeftModel.

    What an adapter does to one of two tied weights, it does not do to the other.
    """
    result = {name: each for name, each in found.items() if not name.startswith(PREFIX)}
    changes: dict[str, dict[str, Any]] = {}
    for pair in ties.items() if config else ():
        touched = any(PREFIX + name.removesuffix("weight") in key for name in pair for key in found)
        bases = [result[name] for name in (_name_in(result, each) for each in pair) if name in result]
        if touched and bases:
            result = {_name_in(result, name): bases[0] for name in pair} | result
        elif touched and result:
            raise UnsupportedModel(f"its adapter changes {' or '.join(pair)}, which are tied; merge it with PEFT first")
    for name, each in ((name.removeprefix(PREFIX), each) for name, each in found.items()):
        if match := _KEY.fullmatch(name):
            changes.setdefault(match[1], {})[match[2]] = each
        elif name not in result or PREFIX + name in found:
            plain = re.sub(r"\.(base_layer|modules_to_save(\.default)?|original_module)(?=\.)", "", name)
            if ".original_module." not in name or plain not in result:
                result[_name_in(result, plain)] = found.get(PREFIX + name, each)
    if config is None:
        if changes:
            raise BadData(f"it holds a LoRA adapter's tensors, but no {ADAPTER_CONFIG} with their scale")
        return result
    if (kind := config.get("peft_type")) != "LORA" or (kind := next(filter(config.get, _UNSUPPORTED), None)):
        raise UnsupportedModel(f"its adapter uses {str(kind)[:80]}, which cannot be merged; merge it with PEFT first")
    if not changes:
        raise BadData(f"it has an {ADAPTER_CONFIG}, but none of the adapter's tensors")
    for module, own in changes.items():
        name = _name_in(result, f"{module}.weight")
        result[name] = _merge(module, result.get(name), own, config)
    return result


def _merge(module: str, base: Stored | None, own: dict[str, Any], config: Mapping[str, Any]) -> Merged:
    flipped = "embedding_A" in own or bool(config.get("fan_in_fan_out"))
    own = {key.removeprefix("embedding_"): each for key, each in own.items()}
    if not isinstance(base, Plain) or len(base.shape) != 2 or (flipped and "magnitude_vector" in own):
        raise UnsupportedModel(f"its adapter changes {module}, which is not a plain matrix of the model's checkpoint")
    start = config.get("init_lora_weights", True)
    if start not in _LEAVE_THE_BASE and not base.parts[0].startswith(PREFIX):
        raise UnsupportedModel(
            f"its adapter began as {str(start)[:80]}, which changes the base; merge it with PEFT first"
        )
    a, b = (own[key].shape if key in own else (0, 0) for key in "AB")
    if (b[0], a[1]) != (base.shape[::-1] if flipped else base.shape) or a[0] != b[1]:
        raise BadData(f"the adapter's tensors for {module} do not fit its shape {list(base.shape)}")
    alpha = _for_module(config.get("alpha_pattern"), module, config.get("lora_alpha", 8))
    return Merged(base, own, alpha / (math.sqrt(a[0]) if config.get("use_rslora") else a[0]), flipped=flipped)
