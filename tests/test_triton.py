"""The GPU's kernels, against float64 and transformers. Paged attention is in test_kernels.py, with the CPU's."""

import os
import subprocess
import sys

import pytest
import torch

from tensorherd.worker.engine.backends.backend import AttentionShape
from tensorherd.worker.engine.formats.quantising import Form, Quantised, scale_words
from tensorherd.worker.engine.recording.tape import Kind
from tests.support.architectures import assert_matches_transformers
from tests.support.gpu import HAS_GPU, PLACE, needs_gpu, needs_triton, triton_backend
from tests.support.models import TINY

pytestmark = needs_triton
NARROW = torch.bfloat16 if HAS_GPU else torch.float16  # The interpreter has no products in bfloat16.
FORMS = [Form("int8", 32), Form("int4", 32), Form("int4", 6), Form("int8", 1100), Form("float8", 128), Form("float32")]


def random_matrix(backend, form, outputs, inputs):
    """And the weights that it stands for."""
    weight = rows = torch.randn(outputs, inputs).to(backend.dtype)
    if form.group:
        top, shape = 16 if form.name == "int4" else 256, (outputs, -(-inputs // form.group))
        levels, zeros = torch.randint(top, weight.shape, dtype=torch.uint8), torch.randint(top, shape)
        if form.name == "float8":
            levels, zeros = (100 * weight.float()).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8), 0 * zeros
        rows = Quantised(form, levels, scale_words(2 * torch.rand(shape) / top, zeros, form.name))
        weight = rows.widened()
    (matrix := backend.matrix(outputs, inputs, form)).fill(0, rows)
    assert type(matrix).__name__ == "TritonMatrix"
    return matrix, weight.double()


def assert_near(found, expected):
    tolerance = max(2 * torch.finfo(found.dtype).eps, 1e-5)
    assert (found.cpu().double() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize(("dtype", "inputs"), [(torch.float32, 131), (NARROW, 1088)])
def test_products_match_float64(form, dtype, inputs):
    torch.manual_seed(inputs)
    (matrix, weight), bias = random_matrix(triton_backend(dtype), form, 70, inputs), torch.randn(70).to(dtype)
    for rows in (1, 3, 17, 150):
        x = torch.randn(1, rows, inputs).to(dtype)
        assert_near(matrix.multiply(x.to(PLACE), bias.to(PLACE)), x.double() @ weight.T + bias)
    assert matrix.multiply(x[:, :0].to(PLACE), None).shape == (1, 0, 70)


@pytest.mark.parametrize("form", [Form("float32"), Form("int4", 32)], ids=str)
@pytest.mark.parametrize("shared", [True, False])
def test_each_row_is_multiplied_by_its_own_experts_and_a_choice_of_none_gives_zeros(form, shared):
    torch.manual_seed(0)
    backend, biases = triton_backend(NARROW), torch.randn(5, 40).to(NARROW)
    matrices, weights = zip(*(random_matrix(backend, form, 40, 96) for _ in biases), strict=True)
    routed, weights = backend.routed(matrices), torch.stack([*weights, 0 * weights[0]])
    for tokens in (1, 2, 30, 200):
        chosen, x = torch.randint(6, (tokens, 3)), torch.randn(tokens, *(3,) * (not shared), 96).to(NARROW)
        rows = x[:, None].expand(-1, 3, -1) if shared else x
        expected = (weights[chosen] @ rows.double()[..., None])[..., 0] + torch.cat([biases, 0 * biases[:1]])[chosen]
        assert_near(routed(x.to(PLACE), chosen.to(PLACE), biases.to(PLACE), None), expected)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_attention_passes_the_check_that_a_gpu_makes_before_using_it(size):
    assert type(triton_backend(NARROW).pages(AttentionShape(2, size, 96, 20, 7), 1)).__name__ == "TritonPages"


def test_a_kernel_that_is_wrong_on_this_gpu_is_not_used(share, monkeypatch, caplog):
    from tensorherd.worker.engine.gpu import products

    monkeypatch.setattr(products, "_launch", lambda out, *_: out.zero_())
    assert type(triton_backend().matrix(8, 64, Form("int4", 32))).__name__ == "TorchMatrix"
    assert_matches_transformers(share / "qwen3_moe", triton_backend(), 1e-3, length=6)
    assert caplog.text.count("failed its trial") == 3


@pytest.mark.parametrize("kind", TINY)
def test_a_cut_model_matches_transformers_on_recorded_steps(share, kind, caplog):
    stages = assert_matches_transformers(share / kind, triton_backend(), 1e-3)
    assert all(stage.flat.is_recorded for stage in stages) and "slowly" not in caplog.text


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [pytest.param(torch.bfloat16, 0.25, marks=needs_gpu), (torch.float16, 0.03)]
)
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_sixteen_bits_are_close_and_leave_torch_little_but_the_products(share, kind, dtype, tolerance):
    [_, last] = assert_matches_transformers(share / kind, triton_backend(dtype), tolerance)
    left = [str(each.function) for each in last.flat._replays[1].operations if each.kind is not Kind.NATIVE]
    assert not {"aten.rsqrt.default", "aten.neg.default", "aten.silu.default", "aten.gelu.default"} & {*left}


@pytest.mark.parametrize("architecture", ["75", "80", "90"])
def test_the_kernels_compile_for_gpus_and_fit_their_shared_memory(architecture):
    plain = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-m", "tests.support.triton_compile", architecture], env=plain, check=True)
