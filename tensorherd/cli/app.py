"""All the commands. Each imports what is heavy only when it runs, so that `--help` and `status` are quick."""

from typing import Annotated

import typer

from tensorherd.cli import access, cluster, daemons, doctor, jobs, models, plans, service, weights
from tensorherd.release import VERSION

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)
for module in (daemons, service, models, plans, cluster, doctor, weights, jobs, access):
    app.add_typer(module.app)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tensorherd {VERSION}")
        raise typer.Exit


@app.callback()
def tensorherd(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Make a few unequal hosts act as one machine for PyTorch models.

    To try it on this machine, run `tensorherd up`. Commands that call a cluster take their token from
    TENSORHERD_TOKEN, or from `tensorherd login`.
    """
