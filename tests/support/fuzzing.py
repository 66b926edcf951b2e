"""Fuzzes the parsers with atheris: `python -m tests.support.fuzzing FOLDER SECONDS [PARSER...]`."""

import os
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorherd"], enable_loader_override=False):
    from tests.support.parsers import PARSERS


def fuzz(name, corpus, seconds):
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(PARSERS[name].seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=1536", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([name, str(corpus), f"-artifact_prefix={corpus}-", *limits], PARSERS[name])
    atheris.Fuzz()


if __name__ == "__main__":
    folder, seconds, *names = sys.argv[1:]
    failed = []
    for name in names or PARSERS:
        print(f"== {name}", flush=True)
        if not (child := os.fork()):  # libFuzzer ends the process that it runs in.
            fuzz(name, Path(folder) / name, int(seconds))
        failed += [name] * bool(os.waitpid(child, 0)[1])
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
