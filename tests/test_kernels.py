import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tensorherd.sizes import PAGE_TOKENS
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.worker.engine.backends.backend import AttentionShape
from tensorherd.worker.engine.backends.batch import Batch
from tensorherd.worker.engine.backends.cpu import CpuBackend
from tensorherd.worker.engine.backends.portable import TorchBackend
from tensorherd.worker.engine.formats.quantising import Form, Quantised, quantise, scale_words
from tensorherd.worker.engine.kernels.vectors import WIDE
from tensorherd.worker.engine.limits import Limits
from tests.support.gpu import PLACE, needs_gpu, needs_triton

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
threads = st.integers(1, 5)


@pytest.fixture(autouse=True, scope="module")
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def filled(backend, weight, form):
    """A matrix, and the weights that it stands for."""
    rows = quantise(weight, form) if form.startswith("int") else weight.to(getattr(torch, form))
    matrix = backend.matrix(*weight.shape, rows.form if isinstance(rows, Quantised) else Form(form))
    matrix.fill(0, rows)
    return matrix, rows.widened() if isinstance(rows, Quantised) else rows.float()


@given(
    st.sampled_from(["bfloat16", "float16", "float32", "int8", "int4"]),
    st.integers(1, 40),
    st.integers(1, 130) | st.just(9000),
    st.integers(1, 200),
    st.booleans(),
    threads,
)
def test_products_match_float64_and_do_not_depend_on_the_batch_or_threads(form, rows, inputs, outputs, biased, count):
    torch.manual_seed(rows)
    x, bias = torch.randn(rows, inputs), torch.randn(outputs) if biased else None
    matrix, weight = filled(CpuBackend(), torch.randn(outputs, inputs), form)
    torch.set_num_threads(count)
    out = matrix.multiply(x, bias)
    expected = x.double() @ weight.double().T + (bias if biased else 0)
    # Beside integer weights, an input is rounded to half a step of 16 bits.
    rounding = float(x.abs().max() / 65534 * weight.abs().sum(1).max()) * form.startswith("int")
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=2e-6 * inputs + 1e-5 + rounding)
    assert torch.equal(matrix.rows(torch.arange(outputs)), weight)
    torch.set_num_threads(1)
    assert torch.equal(matrix.multiply(x[-1:], bias), out[-1:])
    padded = matrix.multiply(x, bias, torch.tensor([rows // 2]))
    assert torch.equal(padded, torch.cat([out[: rows // 2], torch.zeros_like(out[rows // 2 :])]))


@settings(max_examples=30)
@given(st.sampled_from(["bfloat16", "int4"]), st.sampled_from([1, 4, 90]), st.integers(1, 70), st.booleans(), threads)
def test_each_row_is_multiplied_by_its_own_experts(form, tokens, outputs, shared, count):
    torch.manual_seed(outputs)
    torch.set_num_threads(count)
    backend, chosen, biases = CpuBackend(), torch.randint(3, (tokens + 1, 2)), torch.randn(3, outputs)
    matrices = [filled(backend, torch.randn(outputs, 37), form)[0] for _ in biases]
    x = torch.randn(tokens + 1, *(2,) * (not shared), 37)
    out = backend.routed(matrices)(x, chosen, biases, torch.tensor([tokens]))
    rows = x[:, None].expand(-1, 2, -1) if shared else x
    for expert, matrix in enumerate(matrices):
        own = chosen[:tokens] == expert
        assert torch.equal(out[:tokens][own], matrix.multiply(rows, biases[expert])[:tokens][own])
    assert not out[tokens].any()


@given(st.sampled_from(["int8", "int4"]), st.integers(1, 300), st.integers(1, 300), st.sampled_from([1, 3, 11]))
def test_groups_of_any_size_multiply_alike_and_an_outlier_or_a_nan_spoils_no_other_row(form, inputs, group, rows):
    torch.manual_seed(group)
    top, shape = 256 if form == "int8" else 16, (21, -(-inputs // group))
    scales = scale_words(torch.rand(shape) / top, torch.randint(top, shape), form)
    weight = Quantised(Form(form, group), torch.randint(top, (21, inputs), dtype=torch.uint8), scales)
    (matrix := CpuBackend().matrix(21, inputs, weight.form)).fill(0, weight)
    x = torch.randn(rows + 2, inputs)
    x[-2, 0], x[-1, -1] = 1e9, torch.nan
    out = matrix.multiply(x, None)
    torch.testing.assert_close(out[:rows], x[:rows] @ weight.widened().T, rtol=0, atol=2e-4 * inputs**0.5)
    assert out[-2].isfinite().all() and out[-1].isnan().all()
    assert torch.equal(matrix.rows(torch.arange(21)), weight.widened())


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=30)
@given(st.sampled_from([("int8", 255), ("int4", 15)]), st.integers(1, 130), st.integers(1, 70), st.floats(-20, 20))
def test_quantised_weights_are_within_a_step_and_survive_the_cache_and_slicing(device, bits, inputs, outputs, power):
    torch.manual_seed(inputs)
    (form, top), weight, x = bits, torch.randn(outputs, inputs) * 2**power, torch.randn(3, inputs)
    matrix, rounded = filled(TorchBackend(torch.device(device), torch.float32), weight, form)
    assert (rounded - weight).abs().max() <= 1.1 * 2 * weight.abs().max() / top
    torch.testing.assert_close(matrix.multiply(x.to(device), None).cpu(), x @ rounded.T, rtol=0, atol=1e-4 * 2**power)
    part = quantise(weight, form).columns(range(inputs // 3, inputs))
    stored = Quantised.from_bytes(part.to_bytes(), part.form, *part.levels.shape)
    assert torch.equal(stored.widened(), rounded[:, inputs // 3 :])


def plain_attention(query, key, value, window, cap, sinks):
    """[heads, tokens, size] each, in float64."""
    key, value = (each.double().repeat_interleave(len(query) // len(key), 0) for each in (key, value))
    scores = query.double() @ key.mT * 0.3
    scores = torch.tanh(scores / cap) * cap if cap else scores
    distance = torch.arange(key.shape[1])[:, None] - torch.arange(key.shape[1])
    weights = scores.masked_fill((distance < 0) | (distance >= (window or 10**6)), -torch.inf).exp()
    return weights / (weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])) @ value


@pytest.mark.parametrize("device", ["kernels", *DEVICES, pytest.param("triton", marks=needs_triton)])
@settings(max_examples=60)
@example(shape=AttentionShape(2, 32, 48, 20), group=3, cap=0, has_sinks=True, steps=[{0: 5}, {0: 70, 2: 19}], count=1)
@example(shape=AttentionShape(1, 64, 64, 0), group=4, cap=0, has_sinks=False, steps=[{2: 77}, {2: 1, 0: 66}], count=2)
@given(
    shape=st.builds(
        AttentionShape, st.integers(1, 3), st.integers(1, 70), st.integers(1, 70), st.sampled_from([0, 1, 7, 20])
    ),
    group=st.integers(1, 10),
    cap=st.sampled_from([0, 2.0, 50.0]),
    has_sinks=st.booleans(),
    steps=st.lists(
        st.dictionaries(st.integers(0, 2), st.sampled_from([1, 1, 5, 19]), min_size=1), min_size=1, max_size=4
    ),
    count=threads,
)
def test_paged_attention_matches_the_definition_for_any_head_shape(device, shape, group, cap, has_sinks, steps, count):
    torch.manual_seed(group)
    torch.set_num_threads(count)
    place = PLACE if device in ("cuda", "triton") else torch.device("cpu")
    backend = CpuBackend() if device == "kernels" else TorchBackend(place, torch.float32)
    heads, tables, done = shape.kv_heads * group, torch.randperm(15).view(3, 5).tolist(), [0, 0, 0]
    sizes = [(heads, shape.key_size), (shape.kv_heads, shape.key_size), (shape.kv_heads, shape.value_size)]
    data = [[torch.randn(number, 80, size) for number, size in sizes] for _ in done]
    sinks = torch.randn(heads) if has_sinks else None
    expected = [plain_attention(*each, shape.window, cap, sinks) for each in data]
    pages = backend.pages(shape, 15)
    if device == "triton":
        from tensorherd.worker.engine.backends.cuda import TritonPages

        pages = TritonPages(shape, 15, place, torch.float32)
    batch = Batch(Limits(128, 3, 5 * PAGE_TOKENS, 15 * PAGE_TOKENS), place)
    for counts in steps:
        spans = {slot: slice(done[slot], done[slot] + each) for slot, each in counts.items()}
        segments = [Segment(start=done[slot], count=each, pages=tables[slot]) for slot, each in counts.items()]
        batch.fill(Step(token_ids=[0] * sum(counts.values()), segments=segments))
        parts = [torch.cat([data[slot][at][:, span] for slot, span in spans.items()], 1)[None] for at in range(3)]
        out = pages.attend(
            batch,
            *(each.to(backend.device) for each in parts),
            0.3,
            cap,
            sinks.to(backend.device) if has_sinks else None,
        )
        wanted = torch.cat([expected[slot][:, span] for slot, span in spans.items()], 1)
        torch.testing.assert_close(out[0].transpose(0, 1).cpu().double(), wanted, rtol=0, atol=2e-5)
        done = [each + counts.get(slot, 0) for slot, each in enumerate(done)]


@pytest.mark.parametrize(
    "segment", [Segment(count=2, pages=[9]), Segment(start=15, count=2, pages=[0]), Segment(count=3, pages=[0])]
)
def test_a_step_that_would_leave_the_cache_is_refused(segment):
    with pytest.raises(ValueError, match="segment"):
        Batch(Limits(8, 2, 32, 32)).fill(Step(token_ids=[1, 2], segments=[segment]))


@pytest.mark.long
@pytest.mark.skipif(not WIDE, reason="those are the kernels that the other tests run here")
def test_the_kernels_for_cpus_without_avx512_pass_too():
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        "test_products or test_groups or (test_paged and not cpu)",
    ]
    done = subprocess.run(command, env=os.environ | narrow, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
