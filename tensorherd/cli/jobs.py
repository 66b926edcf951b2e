"""Commands for jobs and parameter servers."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorherd.cli.display import connect, print_json, printable, table
from tensorherd.cli.flags import Json, flags_of
from tensorherd.cli.names import JobName
from tensorherd.training import JobSpec

if TYPE_CHECKING:
    from tensorherd.client.blocking import Client
    from tensorherd.v1.job_pb2 import JobStatus

app = typer.Typer()
app.add_typer(jobs := typer.Typer(no_args_is_help=True, help="Run programs on the workers."), name="job")
app.add_typer(
    servers := typer.Typer(no_args_is_help=True, help="List and remove parameter servers."), name="parameters"
)


@jobs.command()
@flags_of(JobSpec, without=["command"])
def submit(
    command: Annotated[list[str], typer.Argument(help="After --, the program and its arguments.")],
    wait: Annotated[bool, typer.Option("--wait", help="Show its output, and exit as it does.")] = False,
    **spec: Any,
) -> None:
    """Run a command on some workers.

    The working directory is sent along, and torchrun's variables are set. With --wait, Ctrl-C cancels the job.
    """
    name = (client := connect()).jobs.submit(command, **spec)
    print(name if not wait else f"Submitted {name}.", file=sys.stderr if wait else sys.stdout, flush=True)
    if not wait:
        return
    try:
        _show_logs(client, name, None, follow=True)
    except KeyboardInterrupt:
        client.jobs.cancel(name)
        raise
    if (status := client.jobs.wait(name)).state != "succeeded":
        print(
            printable(f"error: {name} {'was cancelled' if not status.reason else f'has failed: {status.reason}'}"),
            file=sys.stderr,
        )
        code = status.exit_codes.get(status.failed_rank, 0) if status.HasField("failed_rank") else 0
        raise typer.Exit(128 - code if code < 0 else code or 1)


@jobs.command("list")
def list_jobs(as_json: Json = False) -> None:
    """List the jobs, with the last hundred that have ended."""
    status = connect().status()
    print_json(status.to_dict()["jobs"]) if as_json else print(
        jobs_table(status.jobs) if status.jobs else "There is no job."
    )


@jobs.command()
def logs(
    name: JobName,
    rank: Annotated[int | None, typer.Option(min=0, max=2**20, help="Only its lines, without the number.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
) -> None:
    """Show what a job's processes have printed."""
    _show_logs(connect(), name, rank, follow=follow)


@jobs.command()
def cancel(name: JobName) -> None:
    """Stop a job, and wait until its processes have gone."""
    (client := connect()).jobs.cancel(name)
    state = client.jobs.status(name).state
    print(f"Cancelled {name}." if state == "cancelled" else f"{name} had already {state}.")


@servers.command("list")
def list_servers(as_json: Json = False) -> None:
    """List the parameter servers and their last snapshots."""
    found = connect().status().to_dict()["parameters"]
    rows = [(each["name"], ",".join(each["nodes"]), str(each["snapshot"]), each["problem"]) for each in found]
    print_json(found) if as_json else print(table(("NAME", "NODES", "SNAPSHOT", "PROBLEM"), rows))


@servers.command()
def remove(name: Annotated[str, typer.Argument(help="A parameter server.")]) -> None:
    """Stop a parameter server. Its snapshots stay in the store."""
    connect().remove_parameters(name)
    print(f"Removed {name}.")


def jobs_table(listed: Sequence["JobStatus"]) -> str:
    rows = [
        (each.name, each.state, str(each.priority), ",".join(each.nodes), str(each.restarts), each.reason)
        for each in listed
    ]
    return table(("JOB", "STATE", "PRIORITY", "NODES", "RESTARTS", "REASON"), rows)


def _show_logs(client: "Client", name: str, rank: int | None, *, follow: bool) -> None:
    for line in client.jobs.logs(name, rank=rank, follow=follow):
        text = printable(line.text.rpartition("\r")[2])  # Of a progress bar, only how it ended.
        lead = "" if rank is not None or line.rank < 0 else f"[{line.rank}] "
        print(lead + text, file=sys.stderr if line.rank < 0 else sys.stdout, flush=True)
