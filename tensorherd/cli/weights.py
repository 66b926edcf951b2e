"""Commands for the store."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorherd.cli.display import connect, print_json, printable, table
from tensorherd.cli.flags import Json, flags_of
from tensorherd.cli.names import workers
from tensorherd.specs import PublicationSpec
from tensorherd.units import format_size

if TYPE_CHECKING:
    from tensorherd.client.results import Counts
    from tensorherd.client.upload import Progress

app, commands = typer.Typer(), typer.Typer(no_args_is_help=True, help="Publish, fetch and manage weights in the store.")
app.add_typer(commands, name="weights")
Model = Annotated[str, typer.Argument(help="herd:NAME[@VERSION], org/name[@revision] or share:NAME.")]


@contextmanager
def _bar(label: str) -> Iterator["Progress"]:
    from tensorherd.cli.progress import Bars

    with Bars() as bars:
        yield lambda done, total: bars.set(label, printable(label), done, total)


@commands.command()
@flags_of(PublicationSpec, without=["name"])
def publish(
    name: Annotated[str, typer.Argument(help="The set that gets a new version.")],
    source: Annotated[str, typer.Argument(help="A folder, a file of weights, or the name of a model.")],
    base: Annotated[str | None, typer.Option(help="A model to take a missing config and tokenizer from.")] = None,
    **spec: Any,
) -> None:
    """Store weights as the next version of a set, and print its name."""
    with _bar(name) as progress:
        number = connect().weights.publish(name, source, base=base, progress=progress, **spec)
    print(f"herd:{name}@{number}")


@commands.command()
def pull(
    model: Model,
    folder: Annotated[Path, typer.Argument(help="It is made if it does not exist.")],
    tensor: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this tensor. It may be repeated.")
    ] = None,
    cache: Annotated[bool, typer.Option(help="Read and fill the caches.")] = True,
) -> None:
    """Write a model into FOLDER, as `from_pretrained` opens it."""
    with _bar(model) as progress:
        connect().weights.pull(model, folder, tensor or None, cache=cache, progress=progress)
    print(printable(f"Wrote {folder}."))


@commands.command()
def prefetch(
    model: Model,
    node: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A worker. It may be repeated; by default, all.", autocompletion=workers),
    ] = None,
) -> None:
    """Bring a model to workers' disks, ahead of deploying it."""
    from tensorherd.cli.progress import Bars

    nodes = [name for each in node or () for name in each.split(",")]
    with Bars() as bars:
        connect().weights.prefetch(model, nodes or None, progress=lambda name, *sizes: bars.set(name, name, *sizes))
    print(printable(f"The workers hold {model}."))


@commands.command("list")
def list_(as_json: Json = False) -> None:
    """List the versions, and the origins that have been read."""
    versions = connect().weights.list()
    if as_json:
        print_json([dataclasses.asdict(each) for each in versions])
        return
    rows = [
        (
            each.name,
            each.version[:12],
            format_size(each.size),
            str(each.tensors),
            f"{each.copies_held} of {each.copies}" if each.copies else "origin",
            str(each.keep or "all") if each.copies else "",
            time.strftime("%F %T", time.localtime(each.created_at)),
            ",".join(each.deployments),
        )
        for each in versions
    ]
    headings = ("NAME", "VERSION", "SIZE", "TENSORS", "COPIES", "KEEP", "CREATED", "DEPLOYED AS")
    print(table(headings, rows) if rows else "The store is empty.")
    for each in versions:
        if each.problem:
            print(printable(f"\n{each.name}@{each.version}: {each.problem}"))


@commands.command()
def info(model: Model, as_json: Json = False) -> None:
    """Describe a model's tensors and files, without fetching them."""
    described = connect().weights.info(model)
    if as_json:
        print_json(dataclasses.asdict(described))
        return
    rows = [
        (name, each.dtype, str(list(each.shape)), f"tied to {each.alias}" if each.alias else format_size(each.size))
        for name, each in described.tensors.items()
    ]
    rows += [(name, "file", "", format_size(size)) for name, size in described.files.items()]
    print(printable(f"{described.name}@{described.version}".rstrip("@") + f", {format_size(described.size)}\n"))
    print(table(("NAME", "DTYPE", "SHAPE", "SIZE"), rows))


@commands.command()
def remove(model: Model) -> None:
    """Remove one version, or every version of a name. The workers free its chunks shortly after."""
    for each in connect().weights.remove(model):
        print(printable(f"Removed {each.name}@{each.version}."))


@commands.command()
def collect() -> None:
    """After a restore, let workers free chunks that no version names."""
    connect().allow_collection()
    print("Workers will free the chunks that no version names.")


@commands.command()
def stats(as_json: Json = False) -> None:
    """Show what each worker has fetched and keeps, since it started."""
    counted = connect().weights.stats()
    if as_json:
        print_json({key: value for key, value in counted.to_dict().items() if key != "client"})
        return
    headings = ("NODE", "DISK", "PROMISED", "HIT RATE", "SUCCESS", "LOADS", "MEAN LOAD")
    sources = ("FROM CACHE", "FROM PEERS", "FROM ORIGINS", "PUBLISHED", "SAVED")
    rows = [(name, *_row(counts)) for name, counts in (*counted.nodes.items(), ("(total)", counted.total))]
    print(table((*headings, *sources), rows))


def _row(counts: "Counts") -> Iterator[str]:
    yield f"{format_size(counts['disk_bytes'] or 0)} of {format_size(counts['disk_budget'] or 0)}"
    yield format_size(counts["promised_bytes"] or 0)
    yield from ("-" if counts[key] is None else f"{counts[key]:.0%}" for key in ("hit_rate", "success_rate"))
    yield str(counts["loads"])
    yield "-" if counts["mean_load_seconds"] is None else f"{counts['mean_load_seconds']:.1f} s"
    yield from (format_size(counts[f"{key}_bytes"] or 0) for key in ("cache", "peer", "origin", "published", "saved"))
