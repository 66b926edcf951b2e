"""The entry point. Commands import what is heavy only when they run, so that `--help` and `status` are quick."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from tensorherd.cli import access, cluster, daemons, jobs, models, plans, weights
from tensorherd.cli.display import printable
from tensorherd.errors import TensorherdError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for commands in (daemons.app, models.app, plans.app, weights.app, jobs.app, cluster.app, access.app):
    app.add_typer(commands)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tensorherd {version('tensorherd')}")
        raise typer.Exit


@app.callback()
def tensorherd(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Make a few unequal hosts act as one machine for PyTorch models."""


def main() -> None:
    try:
        app(prog_name="tensorherd")
    except TensorherdError as error:
        sys.exit(f"error: {printable(str(error))}")
