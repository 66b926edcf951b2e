import json
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from tensorherd import BadData, UnsupportedModel
from tensorherd.v1.model_pb2 import Method
from tensorherd.v1.shard_pb2 import Segment, Step
from tensorherd.weights.checkpoint import Checkpoint, Layout
from tensorherd.weights.folder import Folder
from tensorherd.worker.engine.backends import cpu
from tensorherd.worker.engine.backends.choice import choose_backend
from tensorherd.worker.engine.backends.paging import Pager
from tensorherd.worker.engine.limits import Limits
from tensorherd.worker.engine.loading import Keeping
from tensorherd.worker.engine.metadata import read_config
from tensorherd.worker.engine.model import delta_rule
from tensorherd.worker.engine.model.examples import Case, Examples
from tensorherd.worker.engine.proving.trial import generate
from tensorherd.worker.engine.stage import Stage
from tests.support.architectures import assert_matches_transformers, profiled, stages_of
from tests.support.gpu import needs_gpu
from tests.support.models import TINY, VOCABULARY, random_prompts, tiny_model


@pytest.mark.parametrize("kind", TINY)
def test_a_cut_model_matches_transformers_on_recorded_steps(share, kind):
    assert all(stage.flat.is_recorded for stage in assert_matches_transformers(share / kind))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.25), ("float16", 0.03)])
def test_sixteen_bit_arithmetic_is_close(share, dtype, tolerance):
    assert_matches_transformers(share / "gemma3_text", choose_backend("cpu", dtype), tolerance)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_sixteen_bit_weights_in_several_files_stay_narrow_and_exact(tmp_path, stored):
    model = tiny_model("gemma3_text").to(stored)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    (tmp_path / "stray.safetensors").write_bytes(b"not named by the index")
    assert_matches_transformers(tmp_path)
    described = profiled(tmp_path)
    assert described.tied
    assert described.head.packed_bytes == VOCABULARY * 72 * 2 + 72 * 4
    parts = [*described.layers, described.embedding, described.shared]
    assert sum(unit.parameters for unit in parts) == model.num_parameters() - 72


def test_a_step_that_cannot_be_recorded_still_runs(tmp_path):
    tiny_model("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0}).save_pretrained(tmp_path)
    assert not any(stage.flat.is_recorded for stage in assert_matches_transformers(tmp_path))


def test_long_context_rope_turns_each_sequence_of_a_batch_by_its_own_length(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 12, "long_factor": [4.0] * 12}
    model = tiny_model("phi3", hidden_size=144, original_max_position_embeddings=32, rope_parameters=rope)
    model.save_pretrained(tmp_path)
    cases = [Case(tokens, len(tokens) - 6, {}) for tokens in random_prompts([20, 36, 50])]
    stages = stages_of(tmp_path, described := profiled(tmp_path), (0, 2, 4))
    for case, found in zip(cases, generate(stages, cases), strict=True):
        expected = [
            model(torch.tensor([case.tokens[:end]])).logits[0, -1] for end in range(case.prompt, len(case.tokens))
        ]
        torch.testing.assert_close(found, torch.stack(expected).detach(), rtol=0, atol=1e-4)
    assert (described.max_context, stages[0].flat.is_recorded) == (4096, True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_sliding_window_holds_only_its_windows_pages(share, dtype):
    [stage, _] = assert_matches_transformers(
        share / "gemma3_text", choose_backend("cpu", dtype), 1e-4 if dtype == "float32" else 0.03, length=400
    )
    assert (stage.limits.pool(windowed=True), stage.limits.pool(windowed=False)) == (10, 50)


def test_the_profile_counts_experts_and_recurrent_state(share):
    recurrent, attending = profiled(share / "qwen3_next").layers[:2]
    assert (recurrent.kv_values, attending.kv_values, attending.state_bytes) == (0, 2 * (24 + 32), 0)
    assert recurrent.state_bytes >= 4 * 4 * 8 * 12
    assert attending.parameters - attending.active_parameters == 4 * 3 * 40 * 72


def test_recurrent_layers_run_our_kernels_and_multiply_once_for_all_sequences(share, monkeypatch):
    stages, calls = stages_of(share / "qwen3_next", profiled(share / "qwen3_next"), (0, 4)), Counter()
    for owner, name in ((delta_rule, "_scan"), (delta_rule, "_slide"), (cpu.PackedMatrix, "multiply")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, real=real, name=name: calls.update([name]) or real(*args))
    for start in range(2):
        calls.clear()
        segments = [Segment(slot=at, start=start, count=1, pages=[at]) for at in range(3)]
        stages[0].run(Step(token_ids=[5, 6, 7], segments=segments), {})
    assert calls == {"_scan": 2 * 3, "_slide": 2 * 3, "multiply": 2 * 3}


def test_the_proof_catches_an_engine_that_ignores_the_window(share, monkeypatch):
    monkeypatch.setattr(cpu.KernelPages, "_window", property(lambda _: 0, lambda *_: None), raising=False)
    method = profiled(share / "gemma3_text").method
    assert method.decoding != Method.FLAT and "differs from transformers" in method.not_flat


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "made_up", "auto_map": {}}, "code from a model's repository is never run"),
        ({"architectures": ["MyLlama"], "auto_map": {}}, "needs code from its repository"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantised \(awq\)"),
        ({"quantization_config": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}}, "nvfp4"),
        ({"is_causal": False}, "neither causal nor a sliding window"),
    ],
)
def test_a_model_that_is_not_proved_is_refused_with_the_reason(share, tmp_path, changes, reason):
    config = shutil.copytree(share / "llama", tmp_path / "m") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(UnsupportedModel, match=reason):
        profiled(config.parent)


@pytest.mark.parametrize(
    ("kind", "name", "replacement", "message"),
    [
        ("llama", "model.layers.2.mlp.up_proj.weight", None, "lacks the tensor model.layers.2.mlp.up_proj.weight"),
        ("llama", "model.norm.weight", torch.ones(5), r"model.norm.weight of shape \[72\]; found \[5\]"),
        ("llama", "model.norm.weight", torch.ones(72, dtype=torch.int8), "quantised"),
        ("qwen3_moe", "model.layers.1.mlp.experts.3.down_proj.weight", None, "experts.down_proj"),
    ],
)
def test_a_checkpoint_that_does_not_match_its_config_is_refused(share, tmp_path, kind, name, replacement, message):
    file = shutil.copytree(share / kind, tmp_path / "m") / "model.safetensors"
    tensors = {key: each.clone() for key, each in load_file(file).items() if key != name}
    save_file(tensors | ({} if replacement is None else {name: replacement}), file)
    with pytest.raises(BadData, match=message):
        profiled(file.parent)


class Conversions(dict):
    put = dict.__setitem__


class Counting:
    def __init__(self, source):
        self._source, self.tensors, self.files, self.bytes = source, source.tensors, [], 0

    def read(self, tensor, start, stop):
        self.bytes += stop - start
        return self._source.read(tensor, start, stop)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def test_converted_weights_are_not_read_again_and_paging_changes_no_bit(share, tmp_path, kind, device):
    source, cache, found = Checkpoint(Layout(Folder(share / kind, "m"))), Conversions(), []
    given = (read_config(source), profiled(share / kind).method, Examples(source), range(4))
    step = Step(token_ids=[5, 6, 7], segments=[Segment(count=3, pages=[0], sample=True)])
    for pager in (None, Pager(tmp_path, 10**5)):
        stage = Stage(*given, choose_backend(device, "float32"), Limits(8, 1, 16, 16))
        stage.load(counted := Counting(source), Keeping("int4", cache, pager))
        found.append((counted.bytes, stage.run(step, {})["logits"].clone()))
    assert found[1][0] < found[0][0] / 20 and torch.equal(found[0][1], found[1][1])
