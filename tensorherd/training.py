"""What a user asks of a job, of checkpoints, and of a parameter server."""

import re
import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from tensorherd.fields import CommaSeparated, Declared, Duration, Lowercase, Name, Pairs, Size, Text
from tensorherd.specs import DeploymentSpec, Names, Spec

JOB_FILES, ARCHIVE = "job-files", "workdir.tar"
"""The set in the store whose versions are the jobs' working directories, and its one tensor."""
MAX_NOTE_BYTES = 4096
"""Of the JSON that holds a checkpoint's step and metadata."""
HOST_RESTARTS, PROCESS_BYTES = 10, 2**29
_NO_NUL = r"^[^\x00]*$"


def _variables(given: Any) -> Any:
    """Commas are a part of a value."""
    listed = [given] if isinstance(given, str) else given
    if isinstance(listed, list) and not all(isinstance(each, str) and "=" in each for each in listed):
        raise ValueError("expected NAME=VALUE")
    return dict(each.split("=", 1) for each in listed) if isinstance(listed, list) else listed


class JobSpec(Spec):
    command: list[Annotated[str, Field(max_length=2**16, pattern=_NO_NUL)]] = Field(
        min_length=1, max_length=1024, description="The program and its arguments, run without a shell."
    )
    name: Name = Field(default_factory=lambda: f"job-{secrets.token_hex(3)}", description="By default, a random one.")
    nodes: int = Field(1, ge=1, le=1024, description="The workers to run on. `2:4` also sets `min_nodes`.")
    min_nodes: int | None = Field(
        None, ge=1, le=1024, description="It runs on so few if there are no more. By default, `nodes`."
    )
    procs_per_node: int = Field(1, ge=1, le=256, description="Processes on each.")
    gpus: int = Field(0, ge=0, le=64, description="GPUs on each, for the job alone.")
    cpus: int | None = Field(
        None, ge=1, le=1024, description="Of each worker's threads. By default, one a process, as far as it has them."
    )
    memory: Size | None = Field(
        None, description="What is set aside on each, but not enforced. By default, 512MiB a process."
    )
    workdir: str | None = Field(
        None, description="The folder to run in, sent without what git ignores. By default, this one."
    )
    env: Annotated[
        dict[
            Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Annotated[str, Field(max_length=2**14, pattern=_NO_NUL)]
        ],
        BeforeValidator(_variables),
    ] = Field(default_factory=dict, max_length=256, repr=False, description="NAME=VALUE.")
    max_restarts: int | None = Field(
        None, ge=0, le=10**6, description="After any failure. By default, 10 after a lost host, and none after an exit."
    )
    priority: int = Field(
        0, ge=-1000, le=1000, description="The highest goes first. It grows by one in ten minutes of waiting."
    )
    placement: Annotated[str, Lowercase] = Field(
        "locality",
        description="Chooses the workers: first-fit, best-fit, load, locality, or any policy for deployments.",
    )
    on: Names = Field(default_factory=list, max_length=1024, description="Use only these workers.")
    zones: Annotated[list[Text], CommaSeparated] = Field(
        default_factory=list, max_length=1024, description="Use only workers in these zones."
    )
    labels: Annotated[dict[Name, Text], Pairs] = Field(
        default_factory=dict, max_length=64, description="KEY=VALUE. Use only workers with all of these."
    )
    writes: Names = Field(
        default_factory=list,
        max_length=64,
        description="Sets in the store that it may add to, though no job of its name made them.",
    )

    @property
    def least(self) -> int:
        return self.min_nodes or self.nodes

    @property
    def memory_bytes(self) -> int:
        return self.procs_per_node * PROCESS_BYTES if self.memory is None else self.memory

    @model_validator(mode="before")
    @classmethod
    def _range_of_nodes(cls, values: Any) -> Any:
        found = isinstance(values, dict) and re.fullmatch(r"\s*(\d+)\s*[:-]\s*(\d+)\s*", str(values.get("nodes")))
        return values | {"min_nodes": found[1], "nodes": found[2]} if found else values

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.least > self.nodes:
            raise ValueError(f"min_nodes ({self.least}) is more than nodes ({self.nodes})")
        if sum(map(len, (*self.command, *self.env, *self.env.values()))) > 2**17:
            raise ValueError("the command and its variables take more than 128 KiB")
        return self


class Cadence(Declared):
    """When `maybe_save` saves."""

    every_steps: int | None = Field(None, ge=0)
    every_seconds: Duration | None = None


class Optimizer(Declared):
    """The keywords of the class in torch.optim."""

    name: Annotated[Literal["sgd", "adam", "adamw"], Lowercase]
    lr: float = Field(1e-3, ge=0)
    weight_decay: float | None = Field(None, ge=0)
    momentum: float | None = Field(None, ge=0)
    dampening: float | None = None
    nesterov: bool | None = None
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] | None = None
    eps: float | None = Field(None, ge=0)
    amsgrad: bool | None = None

    @model_validator(mode="after")
    def _keywords_fit(self) -> Self:
        foreign = ("betas", "eps", "amsgrad") if self.name == "sgd" else ("momentum", "dampening", "nesterov")
        if given := [key for key in foreign if getattr(self, key) is not None]:
            raise ValueError(f"{self.name} takes no {given[0]}")
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs momentum, and no dampening")
        return self


class ServerSpec(Spec):
    name: Annotated[Name, Field(max_length=50)]
    shards: int = Field(1, ge=1, le=256)
    optimizer: Optimizer
    mode: Annotated[Literal["async", "sync", "bounded"], Lowercase] = "async"
    workers: int | None = Field(None, ge=1, le=4096)
    staleness: int | None = Field(None, ge=0, le=10**6)
    snapshot_every: int = Field(100, ge=1, le=10**9)

    @property
    def snapshots(self) -> str:
        """The set in the store."""
        return f"{self.name}-parameters"

    @model_validator(mode="after")
    def _mode_has_its_numbers(self) -> Self:
        if (self.mode == "async") != (self.workers is None) or (self.mode == "bounded") == (self.staleness is None):
            raise ValueError(
                "the mode sync needs workers, bounded needs workers and staleness, and async takes neither"
            )
        return self


class Declaration(Declared):
    """The file that `apply` takes."""

    deployments: list[DeploymentSpec] = Field(default_factory=list, max_length=256)
    jobs: list[JobSpec] = Field(default_factory=list, max_length=256)

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        if not (self.deployments or self.jobs):
            raise ValueError("it declares no deployments and no jobs")
        if any("name" not in job.model_fields_set for job in self.jobs):
            raise ValueError("a job in a file needs a name")
        for kind, specs in (("deployments", self.deployments), ("jobs", self.jobs)):
            names = [spec.name for spec in specs]
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise ValueError(f"two {kind} are named {twice}")
        return self
