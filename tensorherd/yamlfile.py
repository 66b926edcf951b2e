"""Reads YAML with every scalar left as text, so that `no`, `1.10` and `007` stay as written."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from tensorherd.errors import ConfigError, TensorherdError
from tensorherd.fields import Null, Place, field_name, place_name
from tensorherd.files import read_text
from tensorherd.tokens import redacted

MAX_BYTES = 2**18
MAX_DEPTH = 16
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "seq", "map"))}
_UNSEEN = {
    r"^[ -]*\t[ \t]*[^\s#]": "it is indented with a tab; use spaces",
    r"^([ -]*|[^#]*:)[^\S \t]": "it has a no-break space, or the like, where a plain space belongs",
}
"""Mistakes that an editor does not show, and that the parser reports as others, often on a later line."""


def read_mapping(path: Path, kind: type[TensorherdError] = ConfigError) -> tuple[dict[str, Any], dict[str, str]]:
    """The arguments of `Declared.parse`. The outermost keys are fields' names already, so flags can replace them."""
    try:
        text = read_text(path, MAX_BYTES)
    except OSError as error:
        raise kind(redacted(f"cannot read {path}: {error.strerror}")) from None
    try:
        document = _Document(text, str(path))
        return document.values, document.origins
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a token.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if error.context_mark and error.context_mark.line + 1 < line:
            cause = f"{error.context} from line {error.context_mark.line + 1}, {error.problem}"
        if error.problem_mark and "cannot start any token" in cause:
            cause = f"text that starts with {text[error.problem_mark.index :][:1]!r} must be in quotes"
        if not isinstance(error, _Refusal):
            line, cause = _unseen_mistake(text, line) or (line, cause)
    except yaml.reader.ReaderError as error:
        line, cause = text.encode()[: error.position].count(b"\n") + 1, f"{error.reason} (U+{error.character:04X})"
    raise kind(redacted(f"{path}, line {line}: {cause}"))


def _unseen_mistake(text: str, last: int) -> tuple[int, str] | None:
    lines = enumerate(text.splitlines()[:last], 1)
    return next(((at, cause) for at, line in lines for sign, cause in _UNSEEN.items() if re.match(sign, line)), None)


class _Refusal(yaml.MarkedYAMLError):
    """Of what is sound as YAML, so a tab or an odd space elsewhere is not its cause."""

    def __init__(self, cause: str, event: Any) -> None:
        super().__init__(problem=cause, problem_mark=event.start_mark)


class _Document:
    """Built from the parser's events, so nothing is expanded, and reading ends at the first mistake."""

    def __init__(self, text: str, file: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, yaml.CBaseLoader)
        self._file = file
        self.values: dict[str, Any] = {}
        self.origins = {"": file}
        root: Any
        for root in (next(self._events) for each in self._events if isinstance(each, yaml.DocumentStartEvent)):
            if (value := self._value(root, ())) is None or isinstance(value, Null):
                continue
            if not isinstance(value, dict):
                raise yaml.MarkedYAMLError(None, None, "expected lines of the form `key: value`", root.start_mark)
            if self.values:
                raise _Refusal("a second document begins; a file holds one", root)
            self.values = value

    def _value(self, event: Any, path: Place) -> Any:
        if isinstance(event, yaml.AliasEvent):
            raise _Refusal("aliases are not supported; write the value out, or quote text that starts with *", event)
        if event.tag not in _PLAIN_TAGS:
            raise _Refusal("tags are not supported; quote text that starts with !", event)
        if isinstance(event, yaml.ScalarEvent):
            if event.style or event.tag:
                return event.value
            return Null(event.value) if event.value in ("~", "null", "Null", "NULL") else event.value or None
        if len(path) >= MAX_DEPTH:
            raise _Refusal(f"nested more than {MAX_DEPTH} deep", event)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._member(item, item, (*path, at)) for at, item in enumerate(self._until_end())]
        found = {}
        for key in self._until_end():
            if not isinstance(key, yaml.ScalarEvent):
                raise _Refusal("a key must be plain text", key)
            if (name := key.value if path else field_name(key.value)) in found:
                raise _Refusal(f"the key {name[:80]!r} appears twice", key)
            value = self._member(key, next(self._events), (*path, name))
            # Whatever quotes its keys, as JSON does, would have quoted a name too.
            found[name] = None if key.style and isinstance(value, Null) else value
        return found

    def _member(self, start: Any, value: Any, path: Place) -> Any:
        self.origins[place_name(path)] = f"{self._file}, line {start.start_mark.line + 1}"
        return self._value(value, path)

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event
