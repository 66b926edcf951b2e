"""Commands that show the cluster and manage its nodes."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from tensorherd.cli.display import connect, print_json, printable, table
from tensorherd.cli.flags import Json
from tensorherd.units import format_size

if TYPE_CHECKING:
    from tensorherd.client.results import Status

app, nodes = typer.Typer(), typer.Typer(no_args_is_help=True, help="Manage workers.")
app.add_typer(nodes, name="node")


@app.command()
def status(
    as_json: Json = False, watch: Annotated[bool, typer.Option("--watch", help="Show it again every second.")] = False
) -> None:
    """Show the workers and the deployments."""
    client = connect()
    while True:
        now = client.status()
        if as_json:
            print_json(now.to_dict())
        else:
            if watch and sys.stdout.isatty():
                print("\x1b[H\x1b[2J", end="")
            print(describe(now), flush=True)
        if not watch:
            return
        time.sleep(1)


@nodes.command()
def remove(name: str) -> None:
    """Take a worker out of the cluster for good, which frees its name. Its shards are placed elsewhere."""
    connect().remove_node(name)
    print(f"Removed {name}.")


def describe(now: "Status") -> str:
    node_headings = (
        "NODE",
        "STATE",
        "ADDRESS",
        "DEVICE",
        "PLANNED",
        "BUDGET",
        "SPEED",
        "LOAD",
        "ROLES",
        "ZONE",
        "LABELS",
    )
    shard_headings = ("DEPLOYMENT", "STATE", "REQUESTS", "KV USED", "NODE", "DEVICE", "LAYERS", "SHARD", "MEMORY")
    parts = [
        table(node_headings, list(_node_rows(now))) if now.nodes else "No workers to show.",
        table(shard_headings, list(_shard_rows(now))) if now.deployments else "Nothing is deployed.",
        *(printable(f"{each.name}: {each.reason}") for each in now.deployments if each.reason),
    ]
    return "\n\n".join(parts)


def _node_rows(now: "Status") -> Iterator[tuple[str, ...]]:
    for node in now.nodes:
        devices = [
            (
                device.name,
                format_size(node.planned_bytes[device.name]),
                format_size(device.memory_bytes),
                f"{device.bandwidth / 1e9:.0f} GB/s, {device.flops / 1e9:.0f} GFLOP/s",
            )
            for device in node.devices
        ]
        labels = ",".join(f"{key}={value}" for key, value in sorted(node.labels.items()))
        for device in devices or [("-", "-", "-", "-")]:
            yield (
                node.name,
                node.state,
                node.address,
                *device,
                f"{node.load:.0%}",
                ",".join(node.roles),
                node.zone,
                labels,
            )


def _shard_rows(now: "Status") -> Iterator[tuple[str, ...]]:
    for deployment in now.deployments:
        if not deployment.replicas:
            yield deployment.name, deployment.state, *[""] * 7
        for replica in deployment.replicas:
            usage = replica.usage
            use = (str(usage.running + usage.waiting), f"{usage.kv_pages_used / max(usage.kv_pages, 1):.0%}")
            for stage, shard in enumerate(replica.shards):
                lead = ("",) * 4 if stage else (deployment.name, deployment.state, *use)
                layers = f"{shard.layers[0]}-{shard.layers[1] - 1}"
                yield *lead, shard.node, shard.device, layers, shard.state, format_size(shard.memory_bytes)
