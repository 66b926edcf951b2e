import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from tensorherd.worker.engine.recording.programs import Programs
from tensorherd.worker.engine.recording.replay import Replay
from tensorherd.worker.engine.recording.tape import Kind, Unrecordable, opaque
from tests.support.gpu import PLACE, needs_triton, triton_backend


@pytest.fixture(params=["cpu", pytest.param("triton", marks=needs_triton)])
def replayed(request):
    def check(function, *shapes):
        """Record `function`, check it on fresh inputs, and return the kinds of operation that remain."""
        inputs = [torch.randn(shape) for shape in shapes]
        with torch.no_grad():
            replay = Replay(lambda: function(*inputs), inputs, runner)
            for _ in range(2):
                for each in inputs:
                    each.normal_(std=3)
                torch.testing.assert_close(replay(), function(*inputs), rtol=1e-5, atol=1e-5)
        return [operation.kind for operation in replay.operations]

    runner = Programs() if request.param == "cpu" else triton_backend().runner()
    with torch.device("cpu") if request.param == "cpu" else PLACE:
        yield check


@pytest.mark.parametrize("kind", [LlamaRMSNorm, Gemma3RMSNorm])
def test_a_norm_becomes_one_kernel(replayed, kind):
    norm = kind(20)
    norm.weight.data.normal_()
    assert replayed(norm, (1, 5, 20)) == [Kind.NATIVE]
    assert replayed(lambda x: norm(x.transpose(1, 2)), (1, 5, 3, 20)) == [Kind.NATIVE]
    assert Kind.TORCH in replayed(lambda x: norm(x[..., :20]), (1, 5, 30))


def test_rotation_and_gating_become_kernels(replayed):
    def rotated(query, key, cos, sin):
        return apply_rotary_pos_emb(query.transpose(1, 2), key[..., 2:], cos, sin)

    assert replayed(rotated, (1, 5, 3, 12), (1, 2, 5, 14), (1, 5, 12), (1, 5, 12)) == [Kind.NATIVE] * 2
    assert replayed(lambda a, b: torch.nn.functional.silu(a) * b + a, (4, 37), (4, 37)) == [Kind.NATIVE] * 2


def test_layer_norms_gelus_and_the_halves_of_a_fused_gate_become_kernels(replayed):
    norm = torch.nn.LayerNorm(20)
    norm.weight.data.normal_(), norm.bias.data.normal_()
    for function in (norm, ACT2FN["gelu_new"], ACT2FN["gelu_pytorch_tanh"], lambda x: x * x):
        assert replayed(function, (2, 5, 20)) == [Kind.NATIVE]
    assert replayed(lambda x: torch.nn.functional.silu(x[..., :10]) * x[..., 10:], (3, 5, 20)) == [Kind.NATIVE]
    assert Kind.NATIVE not in replayed(lambda x: x[:, :2, :10] * x[:, 2:4, 10:], (3, 5, 20))
    assert Kind.NATIVE not in replayed(ACT2FN["gelu"], (2, 5, 20))


def test_what_only_resembles_a_pattern_is_left_to_torch(replayed):
    assert Kind.NATIVE not in replayed(lambda a, b: a + b, (4, 5), (5,))
    assert Kind.NATIVE not in replayed(lambda a, b: torch.add(a, b, alpha=2), (4, 5), (4, 5))
    assert Kind.NATIVE not in replayed(lambda a, b: a + b.T, (4, 4), (4, 4))


def test_changes_in_place_keep_their_order(replayed):
    def step(x):
        doubled, total = x * 2, torch.zeros(3, 4)
        activated = torch.nn.functional.silu(doubled)
        doubled[1] += 1
        total += activated * doubled
        return total, *doubled.topk(2)

    assert Kind.IN_PLACE in replayed(step, (3, 4))


def test_opaque_python_runs_at_each_step_between_the_rest(replayed):
    def step(x):
        scaled = opaque(lambda out, own: out.copy_(own / float(own.abs().max())), torch.empty(3, 4), x.sin())
        return scaled.exp() + x.cos(), x.tanh()

    assert replayed(step, (3, 4)).count(Kind.OPAQUE) == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x[x > 0],
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.numpy(force=True)[0]),
        torch.zeros(3).add_,
    ],
)
def test_a_step_that_reads_its_data_or_keeps_state_is_not_recorded(replayed, step):
    with pytest.raises(Unrecordable):
        replayed(step, (3,))
