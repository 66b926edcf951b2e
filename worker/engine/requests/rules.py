"""The tokens that a model's generation_config.json forces or forbids."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from tensorherd.v1.shard_pb2 import Rule


def _start(config: Mapping[str, Any]) -> list[list[int]]:
    """The choices for each position after the first."""
    languages, tasks = config.get("lang_to_id", {}), config.get("task_to_id", {})
    language, task = config.get("language"), config.get("task")
    forced = {1: config["forced_bos_token_id"]} if "forced_bos_token_id" in config else {}
    forced |= {} if language or task else dict(config.get("forced_decoder_ids", ()))
    if languages and language:
        code = TO_LANGUAGE_CODE.get(language.lower(), language.lower().strip("<|>"))
        forced[1] = languages[f"<|{code}|>"]
    elif languages:
        forced.setdefault(1, None)
    if tasks and (language or task):
        forced[2] = tasks[task or "transcribe"]
    if (plain := config.get("no_timestamps_token_id")) is not None and plain not in forced.values():
        forced[max(forced, default=0) + 1] = plain
    tokens = (forced.get(at) for at in range(1, max(forced, default=0) + 1))
    return [list(languages.values()) if each is None else [each] for each in tokens]


def rules_for(config: Mapping[str, Any], prompt: int, ends: Sequence[int], *, own_start: bool) -> list[Rule]:
    """With its `own_start`, an answer begins as the config says."""
    start = _start(config) if own_start else []
    rules = [Rule(position=at, only=True, token_ids=choices) for at, choices in enumerate(start, 1)]
    rules.append(Rule(token_ids=config.get("suppress_tokens")))
    rules.append(Rule(position=max(prompt, len(start) + 1), token_ids=config.get("begin_suppress_tokens")))
    shortest = prompt + config["min_new_tokens"] if "min_new_tokens" in config else config.get("min_length")
    if shortest:
        rules.append(Rule(before=shortest, token_ids=ends))
    words = (word for word in config.get("bad_words_ids", ()) if len(word) > 1 or word[0] not in ends)
    rules += [Rule(after=word[:-1], token_ids=word[-1:]) for word in words]
    rules.append(Rule(repeating=config.get("no_repeat_ngram_size", 0)))
    rules.sort(key=lambda rule: rule.only)  # What is forced has the last word.
    return [rule for rule in rules if rule.token_ids or rule.repeating]
