"""The command that shows a plan."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorherd.cli.display import connect, layers_cell, print_json, printable, table
from tensorherd.cli.flags import Json, flags_of
from tensorherd.specs import DeploymentSpec
from tensorherd.units import format_size

if TYPE_CHECKING:
    from tensorherd.client.results import Plan
    from tensorherd.v1.plan_pb2 import PlannedReplica

app = typer.Typer()
_HEADINGS = ("NODE", "DEVICE", "LAYERS", "DTYPE", "WEIGHTS", "KV", "MEMORY", "OF FREE", "ON DISK", "A TOKEN", "LINK")


@app.command()
@flags_of(DeploymentSpec, without=["model"])
def plan(
    model: Annotated[str, typer.Argument(help=DeploymentSpec.model_fields["model"].description)],
    cluster: Annotated[Path | None, typer.Option(help="Plan for the hosts that this YAML file describes.")] = None,
    as_json: Json = False,
    **spec: Any,
) -> None:
    """Show where `deploy` would place a model, and why.

    It predicts the speed, says why each other device is left out, and changes nothing.
    """
    made = (cluster and _without_cluster(model, cluster, spec)) or connect().plan(model, cluster=cluster, **spec)
    if as_json:
        print_json(made.to_dict())
    else:
        print("\n\n".join(_paragraphs(made)))


def _without_cluster(model: str, file: Path, options: dict[str, Any]) -> "Plan | None":
    """None if the description or the model needs the real cluster."""
    from tensorherd.client.deploying import spec_of
    from tensorherd.client.planning import read_description
    from tensorherd.client.results import Plan
    from tensorherd.coordinator.planning.described import described_state
    from tensorherd.coordinator.planning.explain import Explanation
    from tensorherd.coordinator.state import ClusterState
    from tensorherd.profiling import profile_here
    from tensorherd.settings import CoordinatorSettings
    from tensorherd.weights.names import HERD, SHARE

    spec, described = spec_of(model, options), read_description(file)
    if described.extend or spec.model.startswith((HERD, SHARE)):
        return None
    state = described_state(described, ClusterState(CoordinatorSettings.parse({})), 0)
    return Plan(Explanation(state, profile_here(spec.model), spec, 0).reply())


def _paragraphs(made: "Plan") -> Iterator[str]:
    yield f"{made.name}, planned for {made.goal}, with a context of {made.max_context} tokens."
    yield from map(printable, made.notes)
    for number, replica in enumerate(made.replicas, 1):
        shape = f"{replica.stages} stage{'s' * (replica.stages > 1)}"
        shape += f" of {replica.tensor_parallel} tensor ranks" * (replica.tensor_parallel > 1)
        yield (
            f"Replica {number}: {shape}, and a KV cache of {replica.kv_tokens} tokens.\n"
            f"Predicted: {_speed(replica.tokens_per_second)} tokens/s for one stream, "
            f"and {_speed(replica.batch_tokens_per_second)} for {replica.streams} together."
        )
        rows = [_HEADINGS, *_rows(replica)]
        filled = [column for column in zip(*rows, strict=True) if any(column[1:])]
        headings, *cells = zip(*filled, strict=True)
        yield table(headings, cells)
    besides = format_size(made.replicas[0].shards[0].process_bytes)
    yield f"Each shard's process may take up to {besides} of its host's memory besides."
    if made.left_out:
        yield table(("LEFT OUT", "DEVICE", "WHY"), [(each.node, each.device, each.reason) for each in made.left_out])


def _speed(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _rows(replica: "PlannedReplica") -> Iterator[tuple[str, ...]]:
    several = len({tower for shard in replica.shards for tower in shard.towers}) > 1
    for shard in replica.shards:
        sizes = (shard.weights_bytes, shard.kv_bytes, shard.memory_bytes, shard.free_bytes)
        times = (
            f"{each * 1000:.1f} ms" * (each > 0 and not shard.rank) for each in (shard.seconds, shard.link_seconds)
        )
        layers = layers_cell(
            shard.layers, f"{shard.share:.0%}" if shard.share < 1 else ", ".join(shard.towers) * several
        )
        paged = format_size(shard.paged_bytes) * bool(shard.paged_bytes)
        yield shard.node, shard.device, layers, shard.dtype, *map(format_size, sizes), paged, *times
