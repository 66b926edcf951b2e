"""Checkpoints in the format of the compressed-tensors library. Their levels and scales are kept as they are."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensorherd.errors import BadData, UnsupportedModel
from tensorherd.worker.engine.formats.quantising import Form, Quantised, scale_words, unpaired
from tensorherd.worker.engine.formats.stored import Plain, Span, Stored, all_rows

FORMATS = ("dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_KINDS = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "float8"}
_COMPANIONS = ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx")


def schemes(quantisation: Any) -> list[dict[str, Any]]:
    """How the weights of a config's `quantization_config` are rounded. Raises for what cannot be loaded."""
    method = quantisation.get("quant_method", "unnamed") if isinstance(quantisation, dict) else "unnamed"
    if method != "compressed-tensors":
        raise UnsupportedModel(f"it is quantised ({str(method)[:80]}), and only compressed-tensors can be loaded")
    groups = [each for each in (quantisation.get("config_groups") or {}).values() if isinstance(each, dict)]
    formats = [each.get("format") for each in (quantisation, quantisation.get("sparsity_config") or {}, *groups)]
    refused = [f"the format {each}" for each in formats if each not in (None, *FORMATS)]
    if quantisation.get("transform_config"):
        refused.append("transforms")
    found = [each["weights"] for each in groups if each.get("weights")]
    refused += [
        f"{w.get('type')}{w.get('num_bits')}" for w in found if (w.get("type"), w.get("num_bits")) not in _KINDS
    ]
    refused += [
        "weights in the order of activations" for each in found if each.get("actorder") in ("group", "dynamic", True)
    ]
    if refused:
        raise UnsupportedModel(
            f"it is quantised with compressed-tensors, but with {refused[0]}, which cannot be loaded"
        )
    return found


class Packed:
    def __init__(self, name: str, own: Mapping[str, Plain], inputs: int, known: Sequence[Mapping[str, Any]]) -> None:
        self._levels, self._scales = own.get("weight_packed") or own["weight"], own["weight_scale"]
        self._zeros, stored = own.get("weight_zero_point"), self._levels.form.name
        kind = {"int8": "int8", "float8_e4m3fn": "float8"}.get(stored)
        if stored == "int32":
            kind = next((f"int{bits}" for bits in (4, 8) if -(-inputs * bits // 32) == self._levels.shape[1]), None)
        if kind is None:
            raise UnsupportedModel(
                f"{name} is quantised as {stored} {list(self._levels.shape)}, which cannot be loaded"
            )
        self.shape, self.parts = (self._levels.shape[0], inputs), [each.parts[0] for each in own.values()]
        counts = (*self._scales.shape, 1, 1)[:2]
        sizes = [(w.get("block_structure") or (1, w.get("group_size") or 0)) for w in known]
        fitting = (each for each in (*sizes, (1, inputs), self.shape) if min(each) > 0)
        block = next((b for b in fitting if counts == (-(-self.shape[0] // b[0]), -(-inputs // b[1]))), None)
        if block is None:
            raise BadData(f"the scales of {name}, {list(self._scales.shape)}, fit none of the config's groups")
        self._height, self.form = block[0], Form(kind, block[1])

    def spans(self, rows: range) -> list[Span]:
        return [span for each, own in self._pieces(rows) for span in each.spans(own)]

    def build(self, data: Sequence[memoryview], rows: range) -> Quantised:
        pieces, bits = self._pieces(rows), 4 if self.form.name == "int4" else 8
        levels, scales, *zeros = (each.build([part], own) for (each, own), part in zip(pieces, data, strict=True))
        blocks = torch.arange(rows.start, rows.stop) // self._height
        zero = torch.tensor(0 if self.form.name == "float8" else 2 ** (bits - 1))
        if zeros and zeros[0].dtype == torch.int32:  # Packed down the rows, and already unsigned.
            words = zeros[0][blocks // (32 // bits) - pieces[2][1].start]
            zero = words >> (blocks % (32 // bits) * bits)[:, None].int() & (2**bits - 1)
        elif zeros and self.form.name != "float8":
            zero = zero + zeros[0][blocks - pieces[2][1].start].int()
        signed, levels = levels.dtype == torch.int8, levels.view(torch.uint8)
        levels = unpaired(levels, self.shape[1]) if bits == 4 else levels[:, : self.shape[1]]
        words = scale_words(scales[blocks - pieces[1][1].start].float(), zero, self.form.name)
        return Quantised(self.form, levels ^ 128 if signed else levels, words)

    def _pieces(self, rows: range) -> list[tuple[Plain, range]]:
        def covering(each: Plain, height: int) -> tuple[Plain, range]:
            return each, all_rows(each)[rows.start // height : -(-rows.stop // height)]

        pieces = [(self._levels, rows), covering(self._scales, self._height)]
        if zeros := self._zeros:
            across = (8 if self.form.name == "int4" else 4) if zeros.form.name == "int32" else 1
            pieces.append(covering(zeros, self._height * across))
        return pieces


def unpacked(found: Mapping[str, Plain], quantisation: Any, inputs: Mapping[str, int]) -> dict[str, Stored]:
    """`inputs` has the width of each matrix that is packed, which its own shape does not tell."""
    known, result = schemes(quantisation), dict[str, Stored](found)
    frozen = (
        quantisation.get("quantization_status") not in (None, "compressed") or quantisation.get("format") == "dense"
    )
    for module in (name.removesuffix(".weight_scale") for name in found if name.endswith(".weight_scale")):
        own = {leaf: found[f"{module}.{leaf}"] for leaf in ("weight", *_COMPANIONS) if f"{module}.{leaf}" in found}
        if frozen and "weight_packed" not in own and own["weight"].form.name not in ("int8", "float8_e4m3fn"):
            raise UnsupportedModel(
                "it has scales, but was saved without being compressed; save it with save_compressed"
            )
        if "weight_g_idx" in own or not ({"weight", "weight_packed"} & own.keys()):
            raise UnsupportedModel(f"{module} is quantised in a way that cannot be loaded")
        width = inputs[module] if "weight_packed" in own else own["weight"].shape[-1]
        for leaf in own:
            del result[f"{module}.{leaf}"]
        result[f"{module}.weight"] = Packed(module, own, width, known)
    return result
