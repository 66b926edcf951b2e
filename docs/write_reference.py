"""Writes reference.md from the fields of the settings and specs. `make reference` runs it."""

from pathlib import Path

from tensorherd.cli.flags import flag_name, shown_default
from tensorherd.settings import CoordinatorSettings, DaemonSettings, WorkerSettings
from tensorherd.specs import DeploymentSpec
from tensorherd.training import JobSpec

INTRODUCTION = """# Reference

Written by `make reference` from the fields' own declarations.

A daemon's setting is a flag, a key of its `--config` file, and a variable (`failure_timeout` is
`TENSORHERD_FAILURE_TIMEOUT`). Flags win, then variables. Sizes are written as `2GiB`, `2 GB` or `512m`, where `GB` is
decimal and the others are binary. Durations are written as `500ms`, `30s` or `1h30m`; a bare number is seconds.
"""
SECTIONS = [
    ("Coordinator", CoordinatorSettings, "`tensorherd coordinator`"),
    ("Worker", WorkerSettings, "`tensorherd worker`"),
    ("Both daemons", DaemonSettings, ""),
    (
        "Deployment",
        DeploymentSpec,
        "The flags of `deploy`, `update` and `plan`, their methods' keywords, and the keys for `apply`.",
    ),
    ("Job", JobSpec, "The flags of `job submit`, the keywords of `client.jobs.submit`, and the keys for `apply`."),
]


def page() -> str:
    parts = [INTRODUCTION]
    for title, declared, lead in SECTIONS:
        lines = [
            f"## {title}\n",
            *[f"{lead}\n"] * bool(lead),
            "| Key | Flag | Default | Meaning |",
            "|---|---|---|---|",
        ]
        for key in declared.__annotations__:
            field, flag = (
                declared.model_fields[key],
                "" if key in ("model", "command") else f"`{flag_name(key, declared)}`",
            )
            lines.append(f"| `{key}` | {flag} | {shown_default(field)} | {field.description} |")
        parts.append("\n".join(lines) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page())
