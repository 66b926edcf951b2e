"""Arguments that name something in the cluster, which the shell completes by asking it."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorherd.errors import TensorherdError

if TYPE_CHECKING:
    from tensorherd.client.blocking import Client

PATIENCE_SECONDS = 1


def completing(listed: Callable[["Client"], Iterable[Any]]) -> Callable[[], list[str]]:
    def names() -> list[str]:
        from tensorherd.client.blocking import Client

        with contextlib.suppress(TensorherdError), Client(timeout=PATIENCE_SECONDS) as client:
            return list(dict.fromkeys(each.name for each in listed(client)))
        return []

    return names


deployments = completing(lambda client: client.status().deployments)
workers = completing(lambda client: client.status().nodes)
DeploymentName = Annotated[str, typer.Argument(help="A deployment.", autocompletion=deployments)]
WorkerName = Annotated[str, typer.Argument(help="A worker.", autocompletion=workers)]
JobName = Annotated[str, typer.Argument(help="A job.", autocompletion=completing(lambda client: client.status().jobs))]
TokenName = Annotated[str, typer.Argument(help="A token's name.", autocompletion=completing(lambda c: c.tokens()))]
