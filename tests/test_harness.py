"""lm-evaluation-harness through the HTTP port, and on transformers directly. `make test-harness` installs it."""

import json

import pytest

from tests.support.models import SMOL, hub_folder

pytestmark = pytest.mark.long
FACTS = [
    ("The capital of France is", ["Paris", "Rome", "a river", "Berlin"], 0),
    ("Two plus two makes", ["five", "four", "twenty-two"], 1),
    ("Water freezes at", ["noon", "a hundred degrees", "zero degrees Celsius"], 2),
    ("The largest planet is", ["Mars", "Jupiter", "the Moon"], 1),
    ("A triangle has", ["three sides", "four sides", "no sides"], 0),
    ("Seventeen times three is", ["41", "51", "61"], 1),
    ("The opposite of cold is", ["hot", "blue", "naïve"], 0),
    ("The capital of Australia is", ["Sydney", "Canberra"], 1),
]


def tasks(file):
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}}, "test_split": "test"}
    common |= {"doc_to_text": "{{question}}", "doc_to_target": " {{choices[answer]}}"}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
    writing = {"output_type": "generate_until", "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8}}
    exact = {"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}
    return [
        common | choosing | {"task": "choose", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
        common
        | {
            "task": "predict",
            "output_type": "loglikelihood",
            "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
        },
        common | writing | {"task": "write", "metric_list": [exact]},
    ]


def test_the_harness_gives_the_scores_that_it_gives_on_transformers(client, cluster, tmp_path, monkeypatch):
    harness = pytest.importorskip("lm_eval")
    rows = (dict(zip(("question", "choices", "answer"), each, strict=True)) for each in FACTS)
    (file := tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    client.deploy(SMOL, name="smol", stages=2)
    monkeypatch.setenv("OPENAI_API_KEY", cluster.token)
    served = {
        "model": "smol",
        "base_url": f"{cluster.url}/v1/completions",
        "tokenizer": hub_folder(SMOL),
        "batch_size": 4,
    }
    ours, theirs = (
        harness.simple_evaluate(kind, given, tasks=tasks(file), device="cpu", bootstrap_iters=0)["results"]
        for kind, given in (("local-completions", served), ("hf", {"pretrained": hub_folder(SMOL), "dtype": "float32"}))
    )
    for name, scores in theirs.items():
        numbers = {key: value for key, value in scores.items() if not isinstance(value, str)}
        assert {key: ours[name][key] for key in numbers} == pytest.approx(numbers, rel=1e-4)
    assert ours["choose"]["acc,none"] and 0 < ours["write"]["exact_match,none"] < 1
