"""Commands that find out what is wrong."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorherd.cli.display import connect, print_json, printable
from tensorherd.cli.flags import Json
from tensorherd.cli.names import deployments
from tensorherd.errors import Incompatible, PermissionDenied, TensorherdError, Unauthenticated, look_up
from tensorherd.settings import COORDINATOR_PORT, state_home

if TYPE_CHECKING:
    from tensorherd.v1.diagnosis_pb2 import Finding

app = typer.Typer()


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check the hosts, and say how to mend what is wrong.

    It tries the ports between all hosts, and compares clocks, versions, disks and drivers. Without a coordinator it
    checks this machine alone. It exits with 1 on a failure, and with 0 on a mere warning.
    """
    from tensorherd.wire.messages import plain

    try:
        findings = connect().doctor()
    except TensorherdError as error:
        findings = _alone(error)
    if as_json:
        print_json(list(map(plain, findings)))
    else:
        for each in findings:
            print(
                printable(
                    f"{each.level:8} {each.check:13} {each.message}" + f"\n{'':23}{each.remedy}" * bool(each.remedy)
                )
            )
    if any(each.level == "failure" for each in findings):
        raise typer.Exit(1)


def _alone(error: TensorherdError) -> list["Finding"]:
    from tensorherd.examination import examine
    from tensorherd.findings import completed, failure, judge_disk, judge_driver
    from tensorherd.units import format_size

    if isinstance(error, Incompatible):
        lost = failure("versions", str(error), "Install one version of tensorherd on every host.")
    elif isinstance(error, Unauthenticated | PermissionDenied):
        lost = failure("reachability", str(error), "Log in with a token of scope operator or admin.")
    else:
        remedy = (
            f"Start the coordinator, and open its port ({COORDINATOR_PORT} by default) to this machine. "
            "If it has moved, run `tensorherd login --coordinator HOST`."
        )
        lost = failure("reachability", str(error), remedy)
    own = examine(next(filter(Path.exists, state_home("worker").parents)), computes=True)
    well = {
        "disks": f"this machine has {format_size(own.disk_free)} free in {own.directory}",
        "drivers": f"this machine has {own.graphics.gpus or 'no'} NVIDIA GPU{'s' * (own.graphics.gpus > 1)}",
    }
    return completed([lost, *judge_disk("this machine", own), *judge_driver("this machine", own.graphics)], well)


@app.command()
def logs(
    name: Annotated[
        str | None, typer.Argument(help="Only those of this deployment, model or worker.", autocompletion=deployments)
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the last lines of the shards that have failed.

    Each worker remembers its latest failures until it stops. For what a job prints, see `tensorherd job logs`.
    """
    from tensorherd.wire.messages import plain

    found = (client := connect()).failures()
    if name:
        status = client.status()
        known = [
            *(each.name for each in found.failures),
            *(each.name for each in status.nodes),
            *(each.name for each in status.deployments),
        ]
        look_up("deployment, worker or failed model", name, dict.fromkeys(known))
    failures = [each for each in found.failures if name in (None, each.name, each.node)]
    if as_json:
        print_json({"failures": list(map(plain, failures)), "silent": list(found.silent)})
        return
    for each in failures:
        when = time.strftime("%F %T", time.localtime(each.time))
        print(printable(f"{when}  {each.node}, {each.shard}: {each.error}"))
        print("".join(f"    {printable(line)}\n" for line in each.lines))
    if not failures:
        print(printable(f"No shard{f' of {name}' * bool(name)} has failed."))
    if found.silent:
        print(f"Not asked, since they do not answer: {', '.join(found.silent)}.")
