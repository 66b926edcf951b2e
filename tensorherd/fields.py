"""The field types of specs and settings, and how their mistakes are reported."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Self, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from tensorherd.errors import InvalidRequest, TensorherdError, suggest
from tensorherd.tokens import redacted
from tensorherd.units import Address, parse_duration, parse_size

MAX_VALUES = 2**15
Place = tuple[int | str, ...]
"""The keys and indexes that lead to a value."""
_NAMING = object()
"""Marks the types of text that users make up, in which `null` is a word like any other."""


class Null(str):
    """A bare `null` or `~` in YAML. It is that text where a name belongs, and elsewhere leaves its key out."""


def field_name(key: str) -> str:
    return key.lower().replace("-", "_")


def place_name(place: Place) -> str:
    """Such as `hosts.0.name`."""
    return field_name(".".join(str(key)[:80] for key in place))


def from_text(parse: Callable[[str], object]) -> BeforeValidator:
    """Parse a value that came as text, and leave any other to pydantic."""
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise ValueError(f"{name[:80]!r} is not a name: use a letter or digit, then up to 62 of those or of . _ -")
    return name


def check_device(name: str) -> str:
    if not re.fullmatch(r"cpu|mps|cuda(:[0-9]{1,4})?", name):
        raise ValueError(f"{name[:80]!r} is not cpu, cuda:N or mps")
    return "cuda:0" if name == "cuda" else name


def pairs(value: Any) -> Any:
    """`a=1,b=2` or a list of `a=1` as a mapping."""
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list):
        return value
    if not all(isinstance(item, str) and "=" in item for item in items):
        raise ValueError("expected KEY=VALUE")
    return _none_lost(items, {key.strip(): text.strip() for key, _, text in (item.partition("=") for item in items)})


def _none_lost(given: Any, made: Any) -> Any:
    """Two keys can become one, as `cuda` and `CUDA:0` do."""
    if isinstance(made, dict) and isinstance(given, dict | list) and len(made) < len(given):
        raise ValueError("a key appears twice")
    return made


Pairs = BeforeValidator(pairs)
Name = Annotated[str, AfterValidator(check_name), _NAMING]
Size = Annotated[int, from_text(parse_size), Field(ge=0, lt=2**62)]
Duration = Annotated[float, from_text(parse_duration), Field(gt=0, le=100 * 365 * 86400)]
Endpoint = Annotated[Address, from_text(Address.parse)]
Lowercase = from_text(lambda text: text.strip().lower())
CommaSeparated = from_text(lambda text: [part.strip() for part in text.split(",") if part.strip()])
DeviceName = Annotated[str, Lowercase, AfterValidator(check_device)]
Text = Annotated[str, Field(max_length=253, pattern=r"^[^\x00-\x1f\x7f]*$"), _NAMING]


class Declared(BaseModel):
    """Fields with defaults and help, from which the flags and the reference are made."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def ordered_fields(cls) -> list[str]:
        """A class's own fields, then those that it inherits."""
        return sorted(cls.model_fields, key=lambda key: key not in cls.__annotations__)

    @classmethod
    def parse(
        cls,
        values: Mapping[str, Any],
        origins: Mapping[str, str] | None = None,
        error: type[TensorherdError] = InvalidRequest,
    ) -> Self:
        """Validate `values`. With `origins` they are as a user wrote them, and it says where, by `place_name`."""

        def mistake(place: Place, cause: str) -> TensorherdError:
            paths = (place_name(place[:length]) for length in range(len(place), -1, -1))
            where = next(filter(None, map((origins or {}).get, paths)), None)
            return error(redacted(": ".join(filter(None, (where, cause)))))

        if _is_too_large(values):
            raise mistake((), f"there are more than {MAX_VALUES} values, counting each comma as one")
        try:
            return cls.model_validate(values if origins is None else _respelled(values, cls, (), mistake))
        except ValidationError as invalid:
            problem = min(invalid.errors(include_url=False), key=lambda each: each["type"] != "extra_forbidden")
        declared, keys = cls._follow(problem["loc"])
        cause = ": ".join(filter(None, (".".join(keys), problem["msg"].removeprefix("Value error, "))))
        if problem["type"] == "extra_forbidden":
            key = str(problem["loc"][-1])
            cause = f"unknown key {key[:100]!r}; {suggest(key, list(declared.model_fields))}"
        raise mistake(problem["loc"], cause)

    @field_validator("*", mode="wrap")
    @classmethod
    def _keys_differ(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        return _none_lost(given, validate(given))

    @classmethod
    def _follow(cls, path: Sequence[int | str]) -> tuple[type["Declared"], list[str]]:
        """The innermost declaration on a path, and the keys that lead along it."""
        declared: type[Declared] = cls
        keys = []
        for key in path:
            if isinstance(key, str) and key in declared.model_fields:
                keys.append(key)
                if not (inner := [each for each in _parts(declared.model_fields[key].annotation) if _declares(each)]):
                    break
                declared = inner[0]
        return declared, keys


def _is_too_large(values: Any) -> bool:
    """pydantic reports every mistake, at some kilobytes each."""
    waiting, count = [values], 0
    while waiting and count <= MAX_VALUES:
        if isinstance(each := waiting.pop(), Mapping | list | tuple):
            waiting += each.values() if isinstance(each, Mapping) else each
            count += len(each)
        elif isinstance(each, str):
            count += each.count(",")
    return count > MAX_VALUES


def _declares(kind: Any) -> bool:
    return isinstance(kind, type(Declared))


def _parts(kind: Any) -> Iterator[Any]:
    yield kind
    for each in get_args(kind):
        yield from _parts(each)


def _respelled(given: Any, kind: Any, place: Place, mistake: Callable[[Place, str], Exception]) -> Any:
    """The keys of a declaration may be in any case, with hyphens, or empty. Any others are the user's own."""
    inner = next(iter(get_args(kind)[-1:]), None)
    if isinstance(given, list):
        return [_respelled(each, inner, (*place, at), mistake) for at, each in enumerate(given)]
    if not isinstance(given, Mapping):
        return str(given) if isinstance(given, Null) else given
    if not _declares(kind):
        for key in (key for key, value in given.items() if value is None and get_origin(kind) is dict):
            raise mistake((*place, key), f'{key[:80]} has no value; write "" for an empty one')
        return {key: _respelled(value, inner, (*place, key), mistake) for key, value in given.items()}
    found, seen = {}, set()
    for key, value in ((field_name(key), value) for key, value in given.items()):
        if key in seen:
            raise mistake((*place, key), f"the key {key[:80]!r} appears twice")
        seen.add(key)
        if not (field := kind.model_fields.get(key)):
            found[key] = value
            continue
        names = get_origin(field.annotation) is not dict and _NAMING in (*field.metadata, *_parts(field.annotation))
        if value is not None and (names or not isinstance(value, Null)):
            found[key] = _respelled(value, field.annotation, (*place, key), mistake)
    return found
