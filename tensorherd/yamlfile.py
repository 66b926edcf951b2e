"""Reads YAML with every scalar left as text, so that `no`, `1.10` and `007` stay as written."""

from pathlib import Path
from typing import Any

import yaml

from tensorherd.errors import ConfigError, TensorherdError

MAX_BYTES = 2**18
MAX_DEPTH = 16
_KEYED_BY_USERS = ("label", "labels", "node_weights", "env")


def read_mapping(path: Path, kind: type[TensorherdError] = ConfigError) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the file's keys in snake case with their values, and where each key stands. Empty values are left out."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise kind(f"{path} is larger than {MAX_BYTES // 1024} KiB")
        _check_shape(data)
        root = yaml.compose(data, yaml.SafeLoader)
        if root is None or _is_null(root):
            return {}, {"": str(path)}
        if not isinstance(root, yaml.MappingNode):
            raise _problem("expected lines of the form `key: value`", root.start_mark)
        origins = {"": str(path)}
        return _plain(root, "", str(path), origins), origins
    except OSError as error:
        raise kind(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a token.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise kind(f"{path}, line {line}: {', '.join(filter(None, (error.context, error.problem)))}") from None
    except yaml.reader.ReaderError as error:
        raise kind(f"{path} is not UTF-8 or UTF-16 text: {error.reason} at byte {error.position}") from None


def _problem(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _check_shape(data: bytes) -> None:
    depth = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _problem(f"nested more than {MAX_DEPTH} deep", event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            raise _problem("aliases are not supported; write the value out", event.start_mark)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _plain(node: yaml.Node, path: str, file: str, origins: dict[str, str]) -> Any:
    """`path` is the keys and indexes that lead to `node`, each with a dot after it."""

    def inner(key: object, start: yaml.Node, value: yaml.Node) -> Any:
        origins[f"{path}{key}"] = f"{file}, line {start.start_mark.line + 1}"
        return _plain(value, f"{path}{key}.", file, origins)

    if isinstance(node, yaml.ScalarNode):
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [inner(at, item, item) for at, item in enumerate(node.value)]
    found, verbatim = {}, path[:-1].rpartition(".")[2] in _KEYED_BY_USERS
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _problem("a key must be plain text", key.start_mark)
        if (name := key.value if verbatim else key.value.lower().replace("-", "_")) in found:
            raise _problem(f"the key {name!r} appears twice", key.start_mark)
        if path.endswith(("labels.", "node_weights.", "env.")) and _is_null(value):
            raise _problem(f'{name} has no value; write "" for an empty one', key.start_mark)
        found[name] = None if _is_null(value) else inner(name, key, value)
    return {name: value for name, value in found.items() if value is not None}
