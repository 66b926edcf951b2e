"""Commands that deploy and call models."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorherd.cli.display import connect, printable
from tensorherd.cli.flags import flags_of
from tensorherd.cli.names import DeploymentName
from tensorherd.errors import InvalidRequest
from tensorherd.specs import DeploymentSpec

if TYPE_CHECKING:
    from tensorherd.client.blocking import Model

app = typer.Typer()


@app.command()
@flags_of(DeploymentSpec, without=["model"])
def deploy(
    model: Annotated[str, typer.Argument(help=DeploymentSpec.model_fields["model"].description)], **spec: Any
) -> None:
    """Place a model on the workers, and wait until it is ready."""
    with _showing("deployment") as progress:
        deployed = connect().deploy(model, **progress, **spec)
    print(f"{deployed.name} is ready. Try: tensorherd chat {deployed.name}")


@app.command()
@flags_of(DeploymentSpec, without=["name"])
def update(name: DeploymentName, **changes: Any) -> None:
    """Change a deployment, with no failed request.

    Only the options that are given change. The value `default` restores one.
    """
    client = connect()
    with _showing("update") as progress:
        client.update(
            name, **progress, **{key: None if value == "default" else value for key, value in changes.items()}
        )
    versions = {replica.version for replica in client.status().deployment(name).replicas}
    print(printable(f"{name} runs {', '.join(sorted(versions))}."))


@app.command()
def apply(
    file: Annotated[Path, typer.Option("--file", "-f", help="YAML with lists of `deployments` and `jobs`.")],
) -> None:
    """Deploy or update what a file declares. An option that it leaves out goes back to its default."""
    client = connect()
    with _showing("change under way") as progress:
        outcomes = client.apply(file, **progress)
    print("\n".join(f"{name} is {outcome}." for name, outcome in outcomes.items()))


@contextlib.contextmanager
def _showing(work: str) -> Iterator[dict[str, Any]]:
    from tensorherd.cli.progress import DeployProgress

    bars = DeployProgress()
    try:
        with bars:
            yield {"progress": bars.show, "upload_progress": bars.show_upload}
    except KeyboardInterrupt:
        if bars.accepted:
            print(f"The {work} goes on; see `tensorherd status`.", file=sys.stderr)
        raise


@app.command()
def undeploy(name: DeploymentName) -> None:
    """Stop a deployment, and free its memory."""
    connect().undeploy(name)
    print(f"Undeployed {name}.")


@app.command()
def chat(
    name: DeploymentName,
    prompt: Annotated[
        str | None, typer.Argument(help="By default standard input, or a conversation at a terminal.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="A picture to send with the first message.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text as it is, without a chat template.")] = False,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. By default, the model's.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from the likeliest tokens that add up to this.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
) -> None:
    """Talk to a deployed model."""
    if raw and (system or image):
        raise InvalidRequest("--system and --image need a chat template, which --raw leaves out")
    model = connect().model(name)
    options = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    pictures: list[dict[str, Any]] = [{"type": "image", "image": file} for file in image or ()]
    for said in _turns(prompt):
        messages.append({"role": "user", "content": [*pictures, {"type": "text", "text": said}] if pictures else said})
        pictures = []
        messages.append({"role": "assistant", "content": _answer(model, said if raw else messages, options)})


def _turns(prompt: str | None) -> Iterator[str]:
    if prompt is not None or not sys.stdin.isatty():
        text = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if prompt is None else prompt
        if not text.strip():
            raise InvalidRequest("the prompt is empty")
        yield text
        return
    import readline  # noqa: F401 - gives `input` line editing and history

    print("Ctrl-D ends the conversation.")
    while True:
        try:
            if line := input("> ").strip():
                yield line
        except EOFError:
            print()
            return


def _answer(model: "Model", prompt: Any, options: dict[str, Any]) -> str:
    pieces = []
    for piece in model.stream(prompt, **options):
        pieces.append(piece.text)
        print(printable(piece.text) if sys.stdout.isatty() else piece.text, end="", flush=True)
    print()
    return "".join(pieces)
