"""Weights of 8 or 4 bits. A weight is (level - zero) * scale, with a zero and a scale for each group of a row's inputs.

The two share a word: the scale is a float32 without its lowest byte, which holds the zero, in sixteenths for 4 bits.
"""

import math
from dataclasses import dataclass

import torch

from tensorherd.sizes import QUANTISED_GROUP
from tensorherd.wire.codecs import Bytes
from tensorherd.wire.tensors import from_bytes, to_bytes

FORMAT = 1
"""Of converted rows in the cache, and of the method that makes them."""
_TOP = {"int8": 255, "int4": 15}
_ZERO_STEP = {"int8": 1, "int4": 1 / 16, "float8": 1}
_REFITS = 2


@dataclass(frozen=True)
class Form:
    """How a matrix is kept."""

    name: str
    """A float's dtype, or int8, int4 or float8."""
    group: int = 0
    """The inputs that share a scale, if it is quantised."""

    def from_column(self, first: int) -> "Form":
        """Of a slice of the inputs, whose groups may have to be smaller."""
        return Form(self.name, self.group and math.gcd(self.group, first))


@dataclass(frozen=True)
class Quantised:
    form: Form
    levels: torch.Tensor
    """uint8 [..., inputs]"""
    scales: torch.Tensor
    """int32 [..., groups]"""

    def __getitem__(self, rows: int | slice) -> "Quantised":
        return Quantised(self.form, self.levels[rows], self.scales[rows])

    def widened(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        inputs, group = self.levels.shape[-1], self.form.group
        scale, addend = _factors(self.scales, self.form.name)
        levels = torch.nn.functional.pad(self.levels, (0, -inputs % group)).unflatten(-1, (-1, group))
        if self.form.name == "float8":
            levels = levels.view(torch.float8_e4m3fn).float()
        return torch.addcmul(addend[..., None], levels, scale[..., None]).flatten(-2)[..., :inputs].to(dtype)

    def columns(self, kept: range) -> "Quantised":
        form = self.form.from_column(kept.start)
        groups = torch.arange(kept.start, kept.stop, form.group) // self.form.group
        return Quantised(form, self.levels[:, kept.start : kept.stop], self.scales[:, groups])

    def to_bytes(self) -> bytes:
        levels = paired(self.levels) if self.form.name == "int4" else self.levels
        return b"".join((to_bytes(self.scales), to_bytes(levels)))

    @classmethod
    def from_bytes(cls, data: Bytes, form: Form, rows: int, inputs: int) -> "Quantised":
        view, split = memoryview(data), 4 * rows * -(-inputs // form.group)
        levels, scales = from_bytes(view[split:], "uint8", (rows, -1)), from_bytes(view[:split], "int32", (rows, -1))
        return cls(form, unpaired(levels, inputs) if form.name == "int4" else levels, scales)


def paired(levels: torch.Tensor) -> torch.Tensor:
    """Levels of 4 bits, two in a byte."""
    even = torch.nn.functional.pad(levels, (0, levels.shape[-1] % 2))
    return even[..., 0::2] | even[..., 1::2] << 4


def unpaired(pairs: torch.Tensor, inputs: int) -> torch.Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)[..., :inputs]


def scale_words(scale: torch.Tensor, zero: torch.Tensor, name: str) -> torch.Tensor:
    """Exact for a scale of 16 bits, and to within one part in 65,536 for a float32."""
    return (scale.contiguous().view(torch.int32) + 128) & -256 | (zero / _ZERO_STEP[name]).int()


def _factors(words: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    scale = (words & -256).view(torch.float32)
    return scale, (words & 255) * -_ZERO_STEP[name] * scale


def quantise(weight: torch.Tensor, name: str) -> Quantised:
    """weight [rows, inputs]. Each group's range starts as its least and most, and at 4 bits is then fitted."""
    inputs, top = weight.shape[1], _TOP[name]
    groups = torch.nn.functional.pad(weight.float(), (0, -inputs % QUANTISED_GROUP)).unflatten(1, (-1, QUANTISED_GROUP))

    def rounded(scale: torch.Tensor, addend: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scale = scale.clamp(min=1e-30)
        zero = (addend / scale / -_ZERO_STEP[name]).round().clamp(0, 255).int()
        words = scale.view(torch.int32) & -256 | zero
        scale, addend = _factors(words, name)
        return (groups - addend).div_(scale).round_().clamp_(0, top), words

    least, most = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    levels, words = rounded((most - least) / top, least)
    for _ in range(_REFITS if name == "int4" else 0):  # Least squares, given the levels.
        mean = levels.mean(-1, keepdim=True)
        levels -= mean
        spread, (scale, _) = levels.square().sum(-1, keepdim=True), _factors(words, name)
        scale = torch.where(spread > 0, (levels * groups).sum(-1, keepdim=True) / spread, scale)
        levels, words = rounded(scale, groups.mean(-1, keepdim=True) - scale * mean)
    return Quantised(Form(name, QUANTISED_GROUP), levels.byte().flatten(1)[:, :inputs], words[..., 0])
