"""How models write tool calls. A model's dialect is found by the markers in its chat template."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Call = tuple[str, dict[str, Any]]
Schemas = Mapping[str, Mapping[str, Any]]
"""Of each tool's parameters, by its name."""
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError, MemoryError)
"""What reading a call raises if it is none."""
_DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class Dialect:
    signs: tuple[str, ...]
    """A template that has all of these speaks it."""
    opener: str
    closer: str
    """Without one, calls last until the answer ends."""
    read: Callable[[str, Schemas], Iterator[Call]]
    bare: str = ""
    """An answer that starts with one of these characters may be a call without the opener."""


def read_json(body: str, _: Schemas) -> Iterator[Call]:
    """Objects with a name and arguments, in a row or in a list."""
    while body := body.lstrip(" \n\t\r,;"):
        value, end = _DECODER.raw_decode(body)
        for each in value if isinstance(value, list) else [value]:
            given = each.get("arguments", each.get("parameters")) or {}
            yield each["name"], _DECODER.decode(given) if isinstance(given, str) else given
        body = body[end:]


def _typed(text: str, tool: str, key: str, schemas: Schemas) -> Any:
    """These formats do not quote strings, so only the schema tells "7" from 7."""
    schema = schemas.get(tool, {}).get("properties", {}).get(key, {})
    options = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    kinds = "".join(str(each.get("type", "")) for each in options)
    if "string" in kinds and not ("null" in kinds and text in ("null", "None")):
        return text
    try:
        return _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text.strip()))
    except ValueError:
        return text


def _read_functions(body: str, schemas: Schemas) -> Iterator[Call]:
    head, _, rest = body.strip().removeprefix("<function=").partition(">")
    if not rest.endswith("</function>"):
        raise ValueError
    pairs = (each.rpartition("</parameter>")[0].partition(">") for each in rest.split("<parameter=")[1:])
    yield head, {k: _typed(v.removeprefix("\n").removesuffix("\n"), head, k, schemas) for k, _, v in pairs}


def _read_keys(body: str, schemas: Schemas) -> Iterator[Call]:
    name, *parts = body.split("<arg_key>")
    pairs = (
        (each.partition("</arg_key>")[0], each.split("<arg_value>", 1)[1].rsplit("</arg_value>", 1)) for each in parts
    )
    yield name.strip(), {key: _typed(value, name.strip(), key, schemas) for key, (value, _) in pairs}


def _read_mistral(body: str, schemas: Schemas) -> Iterator[Call]:
    if body.lstrip().startswith("["):
        yield from read_json(body, schemas)
        return
    for each in body.split("[TOOL_CALLS]"):
        head, _, arguments = each.partition("[ARGS]")
        yield head.partition("[CALL_ID]")[0].strip(), _DECODER.decode(arguments)


def _deep(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


def _read_deepseek(body: str, _: Schemas) -> Iterator[Call]:
    for each in body.split(_deep("tool call begin"))[1:]:
        name, rest = each.partition(_deep("tool call end"))[0].split(_deep("tool sep"), 1)
        if fenced := re.fullmatch(r"([^\n]+)\n```json\n(.*)```\s*", rest, re.DOTALL):
            name, rest = fenced.groups()
        yield name.strip(), _DECODER.decode(rest)


def _read_python(body: str, _: Schemas) -> Iterator[Call]:
    """It is parsed, and never run."""
    tree: Any = ast.parse(body.strip(), mode="eval").body
    for call in getattr(tree, "elts", [tree]):
        if call.args:
            raise ValueError
        yield ast.unparse(call.func), {each.arg: ast.literal_eval(each.value) for each in call.keywords}


def _read_either(body: str, schemas: Schemas) -> Iterator[Call]:
    return (read_json if re.match(r"[\s\[]*\{", body) else _read_python)(body, schemas)


def _read_addressed(body: str, _: Schemas) -> Iterator[Call]:
    """A message of Harmony, with its header."""
    header, _marker, arguments = body.partition("<|message|>")
    yield re.findall(r"to=(?:functions\.)?([\w.-]+)", header)[0], _DECODER.decode(arguments)


HARMONY = Dialect(("<|channel|>", "<|message|>"), "", "<|call|>", _read_addressed)
MISTRAL = Dialect(("[TOOL_CALLS]",), "[TOOL_CALLS]", "", _read_mistral)
HERMES = Dialect(("<tool_call>",), "<tool_call>", "</tool_call>", read_json)
PLAIN = Dialect((), "", "", read_json, bare="{[")
"""For a template that shows calls as JSON, with no marker that is known."""
DIALECTS = (
    HARMONY,
    MISTRAL,
    Dialect(("<tool_call>", "<function="), "<tool_call>", "</tool_call>", _read_functions),
    Dialect(("<tool_call>", "<arg_key>"), "<tool_call>", "</tool_call>", _read_keys),
    HERMES,
    Dialect((_deep("tool calls begin"),), _deep("tool calls begin"), _deep("tool calls end"), _read_deepseek),
    Dialect(("<|tool_call_start|>",), "<|tool_call_start|>", "<|tool_call_end|>", _read_either),
    Dialect(("<|python_start|>",), "<|python_start|>", "<|python_end|>", _read_either, bare="{["),
    Dialect(("<|start_header_id|>", "ipython"), "<|python_tag|>", "", _read_either, bare="{["),
    Dialect(("<|tool_call|>",), "<|tool_call|>", "<|/tool_call|>", read_json),
)
THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))


def dialect_of(template: str) -> Dialect | None:
    return next((each for each in DIALECTS if all(sign in template for sign in each.signs)), None)
