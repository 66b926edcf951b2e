"""Reads JSON bodies within limits, into models that refuse by name what they do not know."""

import asyncio
import codecs
import functools
import itertools
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import pydantic_core
from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator

from tensorherd.errors import InvalidRequest, Overloaded
from tensorherd.jsontext import count_values
from tensorherd.units import format_size

MAX_BODY_BYTES, MAX_HELD_BYTES, MAX_VALUES = 2**25, 2**28, 2**19
"""Of one body; of all that are being read or answered; and the commas and brackets in one."""
MAX_OBJECTS = 2**15
"""Messages, their parts, tools and the like, each of which costs the loop some microseconds."""
READ_SECONDS = 60
_HALF_PAIR = re.compile(rb"\\ud(?:[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f]\w\w)", re.IGNORECASE)
"""What JavaScript leaves of an emoji when it cuts a string."""
T = TypeVar("T")
Listed = Annotated[list[T], Field(fail_fast=True)]
"""Only one mistake is reported, and collecting them all can take gigabytes."""


class BadParameter(InvalidRequest):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(f"{name}: {cause}" if name else cause)
        self.name = name


class TooLarge(InvalidRequest):
    pass


class Body(BaseModel):
    """A key that is null counts as left out."""

    model_config = ConfigDict(extra="forbid", defer_build=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _worth_checking(cls, given: Any, info: ValidationInfo) -> Any:
        """Without the nulls, and with no unknown key but the first."""
        if info.context and next(info.context) > MAX_OBJECTS:
            raise TooLarge(f"a body holds at most {MAX_OBJECTS} messages, parts and tools")
        if not isinstance(given, dict):
            return given
        present, known = {key: value for key, value in given.items() if value is not None}, cls._keys()
        stray = next((key for key in present if key not in known), None)
        return present if stray is None else {key: present[key] for key in present if key in known or key == stray}

    @classmethod
    @functools.cache
    def _keys(cls) -> set[str]:
        return {field.alias or name for name, field in cls.model_fields.items()}


B = TypeVar("B", bound=Body)


class Bodies:
    def __init__(self) -> None:
        self._held = 0

    def release(self, size: int) -> None:
        self._held -= size

    async def read(self, request: web.Request, kind: type[B], taken: Callable[[int], None]) -> B:
        """`taken` is told the bytes that must be released once the request has been answered."""
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise InvalidRequest("a body cannot be compressed")
        data = bytearray()
        try:
            async with asyncio.timeout(READ_SECONDS):
                async for part in request.content.iter_any():
                    if max(len(data) + len(part), request.content_length or 0) > MAX_BODY_BYTES:
                        raise TooLarge(f"a body holds at most {format_size(MAX_BODY_BYTES)}")
                    if self._held + len(part) > MAX_HELD_BYTES:
                        raise Overloaded("too many large requests are under way; try again shortly")
                    self._held, data = self._held + len(part), data.__iadd__(part)
                    taken(len(part))
        except (TimeoutError, web.RequestPayloadError):
            raise InvalidRequest(f"the body did not arrive whole within {READ_SECONDS} s") from None
        return parse(data, kind)


def parse(data: bytes | bytearray, kind: type[B]) -> B:
    if count_values(data) > MAX_VALUES:
        raise TooLarge(f"a body holds at most {MAX_VALUES} commas and brackets")
    if re.search(rb"\\u[dD][89a-fA-F]", data):  # Once backslashes are spelled another way, each one begins an escape.
        data = _HALF_PAIR.sub(rb"\\ufffd", data.replace(rb"\\", rb"\u005c"), count=MAX_OBJECTS)
    try:
        given = pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        return kind.model_validate(given, context=itertools.count())
    except ValidationError as invalid:
        problem = max(invalid.errors(include_input=False)[:100], key=lambda each: len(each["loc"]))
        unknown = problem["type"] == "extra_forbidden"
        cause = "this server cannot honour it" if unknown else problem["msg"].removeprefix("Value error, ")
        raise BadParameter(_path(given, problem["loc"], missing=problem["type"] == "missing"), cause[:300]) from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None


def _path(given: Any, location: tuple[Any, ...], *, missing: bool) -> str:
    """Without the names that pydantic gives to the members of a union."""
    path = ""
    for key in location:
        if (isinstance(given, dict) and key in given) or (isinstance(given, list) and isinstance(key, int)):
            path, given = path + (f"[{key}]" if isinstance(key, int) else f".{key[:80]}"), given[key]
    return (path + f".{location[-1]}" * missing if location else path).removeprefix(".")
