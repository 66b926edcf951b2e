"""Makes a command's flags from the fields of a spec or of settings, where they are declared once."""

import inspect
import typing
from collections.abc import Callable, Collection
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from tensorherd.fields import Declared

Command = Callable[..., None]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_FLAG_NAMES = {"nodes": "node", "shards": "shard", "zones": "zone", "labels": "label", "towers": "tower"}
_WITH_COMMAS = ("env",)
"""Their values may hold commas. For other flags, `--flag a,b` means `--flag a --flag b`."""


def flag_name(key: str, declared: type[Declared]) -> str:
    """One that is repeated for each of several values is in the singular."""
    return "--" + (_FLAG_NAMES.get(key, key) if _is_repeated(declared.model_fields[key]) else key).replace("_", "-")


def _is_repeated(field: FieldInfo) -> bool:
    return typing.get_origin(field.annotation) in (list, dict)


def shown_default(field: FieldInfo) -> str:
    """Empty where the description says what happens by default."""
    if field.default_factory or field.is_required() or field.default in (None, ""):
        return ""
    return str(field.default).lower() + "s" * any(getattr(each, "gt", None) == 0 for each in field.metadata)


def flags_of(declared: type[Declared], *, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """The command's `**flags` get those that the user gave, as text for `declared` to parse."""

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        keys = [key for key in declared.ordered_fields() if key not in without]
        added = [_parameter(key, declared) for key in keys]

        def run(**values: Any) -> None:
            given = {key: values.pop(key) for key in keys}
            lists = {
                key: ",".join(value)
                for key, value in given.items()
                if value and isinstance(value, list) and key not in _WITH_COMMAS
            }
            command(**values, **{key: value for key, value in (given | lists).items() if value not in (None, [])})

        run.__name__, run.__doc__ = command.__name__, command.__doc__
        run.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return run

    return decorate


def _parameter(key: str, declared: type[Declared]) -> inspect.Parameter:
    flag, field = flag_name(key, declared), declared.model_fields[key]
    kind: Any = list[str] if _is_repeated(field) else str
    if field.annotation is bool:
        flag, kind = f"{flag}/--no-{flag[2:]}", bool
    default = shown_default(field)
    notes = [
        field.description,
        *[f"Default: {default}."] * bool(default),
        *["It may be repeated."] * _is_repeated(field),
    ]
    choices = _choices(field.annotation)
    option = typer.Option(
        flag,
        help=" ".join(map(str, notes)),
        metavar=None if kind is bool else flag[2:].upper().replace("-", "_"),
        show_default=False,
        autocompletion=(lambda: choices) if choices else None,
    )
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(map(str, typing.get_args(annotation)))
    inner = () if typing.get_origin(annotation) is dict else typing.get_args(annotation)
    return [choice for each in inner for choice in _choices(each)]
