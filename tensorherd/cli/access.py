"""Commands for tokens."""

import sys
import time
from typing import Annotated, get_args

import typer

from tensorherd.cli.display import connect, print_json, save_login, table
from tensorherd.cli.flags import Json
from tensorherd.cli.names import TokenName, deployments
from tensorherd.specs import Scope
from tensorherd.tokens import Token, login_path

app, tokens = typer.Typer(), typer.Typer(no_args_is_help=True, help="Create, list and revoke tokens.")
app.add_typer(tokens, name="token")


@app.command()
def login(
    token: Annotated[
        str | None, typer.Argument(help="A token, or a file with one. By default, it is asked for.")
    ] = None,
    coordinator: Annotated[
        str, typer.Option(metavar="HOST[:PORT]", help="Where it has moved. Without a token, this mends the saved one.")
    ] = "",
) -> None:
    """Check a token, and save it for this user."""
    from tensorherd.client.blocking import Client
    from tensorherd.client.connection import relocated

    if token is None and coordinator and login_path().exists():
        token = str(login_path())
    elif token in (None, "-"):
        token = typer.prompt("Token", hide_input=True) if sys.stdin.isatty() else sys.stdin.readline().lstrip("\ufeff")
    given = relocated(Token.given(token or ""), coordinator)
    info = Client(given.encode()).identify()
    save_login(given)
    print(f"Logged in as {info.name}, with scope {info.scope}.")


@tokens.command()
def create(
    name: Annotated[str, typer.Argument(help="By which it is listed and revoked.")],
    scope: Annotated[
        str, typer.Option(help="infer, monitor, operator, admin or join.", autocompletion=lambda: get_args(Scope))
    ],
    ttl: Annotated[
        str | None, typer.Option(help="Such as 24h. By default a day to join, and no end otherwise.")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="It may call only these deployments.", autocompletion=deployments),
    ] = None,
    max_requests: Annotated[int | None, typer.Option(help="The most that it may have under way.")] = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    print(connect().create_token(name, scope, ttl, models=",".join(model or ()), max_requests=max_requests))


@app.command()
def ca() -> None:
    """Print the cluster's CA in PEM, for HTTPS clients and grpcurl."""
    print(connect().authority(), end="")


@tokens.command("list")
def list_(as_json: Json = False) -> None:
    """List the tokens and what they have used."""
    from tensorherd.wire.messages import plain

    def when(seconds: float) -> str:
        return time.strftime("%F %T", time.localtime(seconds)) if seconds else "never"

    infos = connect().tokens()
    states = [
        "revoked" if each.revoked else "expired" if 0 < each.expires_at <= time.time() else "valid" for each in infos
    ]
    if as_json:
        print_json([plain(info) | {"state": state} for info, state in zip(infos, states, strict=True)])
        return
    rows = [
        (
            *(each.name, each.scope, state, when(each.created_at), when(each.expires_at)),
            ",".join([*each.models, *[f"{each.max_requests} at once"] * bool(each.max_requests)]),
            *map(str, (each.usage.requests, each.usage.prompt_tokens, each.usage.answer_tokens)),
        )
        for each, state in zip(infos, states, strict=True)
    ]
    print(
        table(("NAME", "SCOPE", "STATE", "CREATED", "EXPIRES", "LIMITS", "REQUESTS", "TOKENS IN", "TOKENS OUT"), rows)
    )


@tokens.command()
def revoke(name: TokenName) -> None:
    """Refuse a token from now on, also in calls under way."""
    connect().revoke_token(name)
    print(f"Revoked {name}.")
