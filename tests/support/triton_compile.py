"""Compiles the Triton kernels, with the arguments that `attend` gives them, for a GPU that need not be here."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tensorherd.worker.engine.backends import triton_attention
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.limits import Limits

SHARED_BYTES = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}


class Compiling:
    def __init__(self, kernel, architecture):
        self._kernel, self._architecture = kernel, architecture

    def __getitem__(self, _):
        return self._compile

    def _compile(self, *arguments):
        pairs = list(zip(self._kernel.params, arguments, strict=True))
        constants = {each.name: value for each, value in pairs if each.is_constexpr or value is None}
        types = {each.name: "constexpr" if each.name in constants else mangle_type(value) for each, value in pairs}
        made = triton.compile(ASTSource(self._kernel, types, constants), GPUTarget("cuda", self._architecture, 32))
        assert made.asm["cubin"] and made.metadata.shared <= SHARED_BYTES[self._architecture], made.metadata.shared


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    for name in ("store", "attend_part", "join_parts"):
        setattr(triton_attention, name, Compiling(getattr(triton_attention, name), architecture))
    narrow = torch.float16 if architecture < 80 else torch.bfloat16
    for dtype, size, cap, sinks in ((narrow, 128, 0.0, None), (torch.float32, 256, 30.0, torch.zeros(32))):
        query, key, cache = (
            torch.zeros(each, dtype=dtype) for each in ((1, 32, 4, size), (1, 8, 4, size), (16, 8, size))
        )
        pages = Batch(Limits(4, 1, 16, 16)).pages(0)
        triton_attention.attend(query, (key, key), (cache, cache), pages, 0, 0.1, cap, sinks)
