"""The field types of specs and settings, and how their mistakes are reported."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Self, cast, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tensorherd.errors import InvalidRequest, TensorherdError, suggest
from tensorherd.units import Address, parse_duration, parse_size


def from_text(parse: Callable[[str], object]) -> BeforeValidator:
    """Parse a value that came as text, and leave any other to pydantic."""
    return BeforeValidator(lambda value: parse(value) if isinstance(value, str) else value)


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise ValueError(f"{name[:80]!r} is not a name: use a letter or digit, then up to 62 of those or of . _ -")
    return name


def check_device(name: str) -> str:
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise ValueError(f"{name[:80]!r} is not cpu, cuda:N or mps")
    return "cuda:0" if name == "cuda" else name


def pairs(value: Any) -> Any:
    """`a=1,b=2` or a list of `a=1` as a mapping."""
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list):
        return value
    if not all(isinstance(item, str) and "=" in item for item in items):
        raise ValueError("expected KEY=VALUE")
    return {key.strip(): text.strip() for key, _, text in (item.partition("=") for item in items)}


Pairs = BeforeValidator(pairs)
Name = Annotated[str, AfterValidator(check_name)]
Size = Annotated[int, from_text(parse_size), Field(ge=0, lt=2**62)]
Duration = Annotated[float, from_text(parse_duration), Field(gt=0, le=100 * 365 * 86400)]
Endpoint = Annotated[Address, from_text(Address.parse)]
Lowercase = from_text(lambda text: text.strip().lower())
CommaSeparated = from_text(lambda text: [part.strip() for part in text.split(",") if part.strip()])
DeviceName = Annotated[str, Lowercase, AfterValidator(check_device)]
Text = Annotated[str, Field(max_length=253, pattern=r"^[^\x00-\x1f\x7f]*$")]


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
        """Validate `values`. `origins` says where the user wrote each key, by a path such as `hosts.0.name`."""
        try:
            return cls.model_validate(values)
        except ValidationError as invalid:
            problem = min(invalid.errors(), key=lambda each: each["type"] != "extra_forbidden")
            declared, keys = cls._follow(problem["loc"])
            if problem["type"] == "extra_forbidden":
                key = str(problem["loc"][-1])
                cause = f"unknown key {key[:100]!r}; {suggest(key, list(declared.model_fields))}"
            else:
                cause = ": ".join(filter(None, (".".join(keys), problem["msg"].removeprefix("Value error, "))))
            paths = (".".join(map(str, problem["loc"][:length])) for length in range(len(problem["loc"]), -1, -1))
            where = next(filter(None, map((origins or {}).get, paths)), None)
            raise error(": ".join(filter(None, (where, cause)))) from None

    @classmethod
    def _follow(cls, path: Sequence[int | str]) -> tuple[type["Declared"], list[str]]:
        """The innermost declaration on a path, and the keys that lead along it."""
        declared, keys = cls, []
        for key in path:
            if isinstance(key, str):
                if key not in declared.model_fields:
                    continue
                keys.append(key)
                kinds = (kind := declared.model_fields[key].annotation, *get_args(kind))
                if not (inner := [each for each in kinds if isinstance(each, type(Declared))]):
                    break
                declared = cast(type[Self], inner[0])
        return declared, keys
