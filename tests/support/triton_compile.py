"""Compiles the Triton kernels, with the arguments that their launchers give them, for a GPU that need not be here."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.formats.quantising import Form
from tensorherd.worker.engine.gpu import attention, elementwise, products
from tensorherd.worker.engine.kernels.elementwise import Operator
from tensorherd.worker.engine.limits import Limits

SHARED_BYTES = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}


def compile_instead_of_launching(architecture):
    def launcher(kernel, grid):
        def compiled(*arguments, **options):
            made = kernel.warmup(*arguments, grid=grid, **options)
            assert made.asm["cubin"] and made.metadata.shared <= SHARED_BYTES[architecture], (kernel, made.metadata)

        return compiled

    target, triton.JITFunction.__getitem__ = GPUTarget("cuda", architecture, 32), launcher
    answers = {"get_current_target": lambda: target, "get_current_device": int, "get_current_stream": int}
    triton.runtime.driver.set_active(SimpleNamespace(**answers))


def launch_all(dtype, tokens, size, cap, sinks):
    query, key, cache = (
        torch.zeros(each, dtype=dtype) for each in ((1, 32, tokens, size), (1, 8, tokens, size), (16, 8, size))
    )
    pages = Batch(Limits(tokens, 1, 16, 16)).pages(0)
    attention.store(cache, cache, key, key, pages)
    attention.attend(query.transpose(1, 2), query, cache, cache, pages, int(cap), 0.1, cap, sinks)
    x, chosen = torch.zeros(tokens, 4096, dtype=dtype), torch.zeros(tokens, 1, dtype=torch.int64)
    elementwise.norm(x, x, x[0], 1e-6, x[0])
    elementwise.rotate(query, query, key[:, :1], key[:, :1])
    elementwise.combine(x, Operator.GATED_SILU, x, x)
    levels, scales = torch.zeros(4096, 4096, dtype=torch.uint8), torch.zeros(4096, 128, dtype=torch.int32)
    for form in ("int8", "int4", "float8"):
        products.multiply(x, x, products.Weights(Form(form, 32), levels, scales), None)
    plain = products.Weights(Form("bfloat16"), levels.to(dtype), None)
    products.multiply_routed(x[:, None], x, plain, x, torch.zeros(4, 2, dtype=torch.int64), chosen)


if __name__ == "__main__":
    compile_instead_of_launching(architecture := int(sys.argv[1]))
    for tokens in (1, 4, 64, 1024):
        launch_all(torch.float16 if architecture < 80 else torch.bfloat16, tokens, 128, 0.0, None)
        launch_all(torch.float32, tokens, 256, 30.0, torch.zeros(32))
