"""What generation_config.json forces and forbids, against transformers' `generate`."""

import pytest
import torch
import transformers

from tensorherd.v1.shard_pb2 import SamplerSetup
from tensorherd.worker.engine.requests.rules import rules_for
from tensorherd.worker.engine.sampler import Sampler
from tests.support.models import tiny_model

WHISPER = {
    "decoder_start_token_id": 300,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 301, "<|hi|>": 302},
    "task_to_id": {"transcribe": 310, "translate": 311},
    "no_timestamps_token_id": 320,
}


def continued(logits_of, tokens, count, rules):
    sampler = Sampler(SamplerSetup(prompt=tokens, rules=rules))
    for _ in range(count):
        tokens = [*tokens, sampler.sample(logits_of(torch.tensor([tokens]))[0, -1].detach().numpy(), len(tokens))]
    return tokens


def test_repeats_bad_words_and_early_ends_are_forbidden():
    model, prompt = tiny_model("gpt2"), [5, 9, 5, 7]
    free = continued(lambda ids: model(ids).logits, prompt, 12, [])
    for config in (
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"bad_words_ids": [free[4:6]]},
        {"bad_words_ids": [free[4:5]]},
        {"min_length": 7, "eos_token_id": free[4]},
        {"min_new_tokens": 2, "eos_token_id": free[4]},
    ):
        config = {"eos_token_id": 0} | config
        [expected] = model.generate(torch.tensor([prompt]), max_new_tokens=12, **config).tolist()
        rules = rules_for(config, len(prompt), [config["eos_token_id"]], own_start=False)
        assert continued(lambda ids: model(ids).logits, prompt, len(expected) - 4, rules) == expected != free


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"language": "Hindi"},
        {"task": "translate"},
        {"forced_decoder_ids": [[1, None], [2, 310]]},
        {"language": "<|hi|>", "task": "translate", "forced_decoder_ids": [[1, None], [2, 310]]},
    ],
)
def test_a_transcript_starts_with_its_language_and_task(changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 331, "d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 10}
    ids = {"pad_token_id": 1, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 300}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **ids)).eval()
    model.generation_config, sound = transformers.GenerationConfig(**WHISPER, **changes), torch.randn(1, 80, 20)
    [expected] = model.generate(sound, max_new_tokens=1, return_dict_in_generate=True).sequences.tolist()
    rules = rules_for(WHISPER | changes, 1, [1], own_start=True)
    assert (
        continued(lambda ids: model(sound, decoder_input_ids=ids).logits, [300], len(expected) - 1, rules) == expected
    )
