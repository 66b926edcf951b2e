"""Commands that show the cluster and manage its nodes."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorherd.cli.display import connect, layers_cell, print_json, printable, table
from tensorherd.cli.flags import Json
from tensorherd.cli.jobs import jobs_table
from tensorherd.cli.names import WorkerName
from tensorherd.units import format_size

if TYPE_CHECKING:
    from tensorherd.client.results import Status
    from tensorherd.v1.cluster_pb2 import ReplicaStatus

app, nodes = typer.Typer(), typer.Typer(no_args_is_help=True, help="Manage workers.")
app.add_typer(nodes, name="node")
_NODE_HEADINGS = "NODE,STATE,ADDRESS,DEVICE,PLANNED,BUDGET,SPEED,LOAD,ROLES,ZONE,LABELS"
_SHARD_HEADINGS = "DEPLOYMENT,STATE,REPLICA,REQUESTS,KV USED,NODE,DEVICE,LAYERS,SHARD,MEMORY"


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


@app.command()
def events(
    follow: Annotated[bool, typer.Option("--follow", help="Go on with new ones as they happen.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each.")] = False,
) -> None:
    """Show what has happened to the cluster, and why."""
    from tensorherd.wire.messages import plain

    for event in connect().events(follow=follow):
        line = f"{time.strftime('%F %T', time.localtime(event.time))}  {event.subject}: {event.message}"
        print(json.dumps(plain(event)) if as_json else printable(line).replace("\n", " "), flush=True)


@app.command()
def backup(file: Annotated[Path, typer.Argument(help="One that does not exist yet.")]) -> None:
    """Write the coordinator's state to a file.

    It holds the CA's key, so keep it as safe as an admin token.
    """
    connect().backup(file)
    print(printable(f"Wrote {file}."))


@nodes.command("list")
def list_nodes(as_json: Json = False) -> None:
    """List the workers and their devices."""
    now = connect().status()
    print_json(now.to_dict()["nodes"]) if as_json else print(_nodes_table(now))


@nodes.command()
def drain(name: WorkerName) -> None:
    """Give a worker no new work, and move what it has.

    It waits until the worker's shards, and any only copy of a chunk, have moved.
    """
    connect().drain_node(name)
    print(f"Drained {name}.")


@nodes.command()
def resume(name: WorkerName) -> None:
    """Let a worker that was drained take work again."""
    connect().resume_node(name)
    print(f"Resumed {name}.")


@nodes.command()
def remove(name: WorkerName) -> None:
    """Take a worker out of the cluster for good.

    Its name is free again, and its shards are placed elsewhere. Drain it first, or its only copies of chunks are lost.
    """
    connect().remove_node(name)
    print(f"Removed {name}.")


def _nodes_table(now: "Status") -> str:
    return table(_NODE_HEADINGS.split(","), list(_node_rows(now))) if now.nodes else "No workers to show."


def describe(now: "Status") -> str:
    parts = [
        _nodes_table(now),
        table(_SHARD_HEADINGS.split(","), list(_shard_rows(now))) if now.deployments else "Nothing is deployed.",
        *(printable(f"{each.name}: {each.reason}") for each in now.deployments if each.reason),
        *([jobs_table(active)] if (active := [each for each in now.jobs if not each.ended_at]) else []),
        *(f"{each.name} is limited by {each.limit}." for each in now.deployments if each.limit),
        *[f"The APIs and the dashboard are at {now.http_url}"] * bool(now.http_url),
        *["The state was restored, so no chunk is freed until `tensorherd weights collect`."] * now.collection_held,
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
                ",".join([*node.roles, *["standby"] * node.standby]),
                node.zone,
                labels,
            )


def _shard_rows(now: "Status") -> Iterator[tuple[str, ...]]:
    for deployment in now.deployments:
        if not deployment.replicas:
            yield deployment.name, deployment.state, *[""] * 8
        for replica in deployment.replicas:
            usage = replica.usage
            use = (str(usage.running + usage.waiting), f"{usage.kv_pages_used / max(usage.kv_pages, 1):.0%}")
            for stage, shard in enumerate((*replica.shards, *replica.incoming)):
                lead = ("",) * 5 if stage else (deployment.name, deployment.state, _replica_name(replica), *use)
                layers = layers_cell(shard.layers, f"rank {shard.rank}" * (shard.ranks > 1))
                yield *lead, shard.node, shard.device, layers, shard.state, format_size(shard.memory_bytes)


def _replica_name(replica: "ReplicaStatus") -> str:
    notes = {
        "retiring": replica.retiring,
        "unhealthy": not replica.healthy,
        replica.breaker: replica.breaker != "closed",
    }
    return ",".join([replica.id, *(note for note, applies in notes.items() if applies)])
