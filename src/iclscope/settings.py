"""Frozen dataclasses as configuration: bounds on their fields, and conversion from plain data."""

import dataclasses
import math
from collections.abc import Mapping
from os.path import expanduser  # Path's own raises on an unknown ~user.
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from iclscope.errors import UserError, suggestion

T = TypeVar("T")
_TypedField = tuple[dataclasses.Field[Any], Any]

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LARGEST = 3e38
_BOUNDS = {
    "at_least": lambda value, bound: value >= bound,
    "above": lambda value, bound: value > bound,
    "at_most": lambda value, bound: value <= bound,
    "below": lambda value, bound: value < bound,
}


def bounded(default: T, **bounds: float) -> T:
    """A numeric field with any of the bounds `at_least`, `above`, `at_most` and `below`."""
    return dataclasses.field(default=default, metadata=bounds)


def file_path() -> Any:
    """An optional field that names a file. It keeps its letter case, and is made absolute."""
    return dataclasses.field(default=None, metadata={"path": True})


def verbatim(default: Any) -> Any:
    """A text field that keeps its letter case."""
    return dataclasses.field(default=default, metadata={"verbatim": True})


def spelled(value: object) -> str:
    """A setting's value as a user writes it: `true` and `null`, not Python's words for them."""
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        leaves = flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
        if twice := sorted(flat.keys() & leaves.keys()):
            raise UserError(f"{twice[0]} is set twice. Keep one of the two.")
        flat.update(leaves)
    return flat


def convert(
    schema: type, values: Mapping[str, Any], sections: Mapping[str, type], prefix: str = ""
) -> dict[str, Any]:
    """`values`, by dotted key, each checked and in the type of its field in `schema`.

    `sections` replaces the type of a nested field.
    """
    known = _leaves(schema, sections, prefix)
    converted = {}
    for key, value in values.items():
        inside = [name for name in known if name.startswith(f"{key}.")]
        if key in known:
            field, kind = known[key]
            converted[key] = _convert(key, value, kind, field.metadata)
        elif not (inside and value is None):  # An empty section sets nothing.
            raise UserError(_unknown_key(key, list(known), inside))
    return converted


def defaults(schema: type, sections: Mapping[str, type]) -> dict[str, Any]:
    return {key: field.default for key, (field, _) in _leaves(schema, sections).items()}


def build(
    schema: type[T], values: Mapping[str, Any], sections: Mapping[str, type], prefix: str = ""
) -> T:
    """An instance of `schema` from dotted keys, which all begin with `prefix`."""
    return _instantiate(schema, convert(schema, values, sections, prefix), sections, prefix)


def _leaves(schema: Any, sections: Mapping[str, type], prefix: str = "") -> dict[str, _TypedField]:
    found: dict[str, _TypedField] = {}
    for field, kind in _fields(schema, sections, prefix):
        key = prefix + field.name
        nested = dataclasses.is_dataclass(kind)
        found |= _leaves(kind, sections, f"{key}.") if nested else {key: (field, kind)}
    return found


def _fields(schema: Any, sections: Mapping[str, type], prefix: str) -> list[_TypedField]:
    hints = get_type_hints(schema)
    return [(f, sections.get(prefix + f.name, hints[f.name])) for f in dataclasses.fields(schema)]


def _unknown_key(key: str, known: list[str], inside: list[str]) -> str:
    if inside:
        return f"{key} is a section, not a key. Set one of {', '.join(inside)}."
    leaf = key.rpartition(".")[2]
    misplaced = [name for name in known if name.rpartition(".")[2] == leaf]
    hint = f"Did you mean {' or '.join(misplaced)}?" if misplaced else suggestion(key, known)
    return f"{key} is not a key. {hint}"


def _instantiate(
    schema: Any, values: Mapping[str, Any], sections: Mapping[str, type], prefix: str
) -> Any:
    arguments = {}
    for field, kind in _fields(schema, sections, prefix):
        key = prefix + field.name
        if dataclasses.is_dataclass(kind):
            arguments[field.name] = _instantiate(kind, values, sections, f"{key}.")
        elif key in values:
            arguments[field.name] = values[key]
    return schema(**arguments)


def _convert(key: str, value: Any, kind: Any, bounds: Mapping[str, float]) -> Any:
    """Convert by the field's type, since the shell gives text and YAML reads `1e-3` as text."""
    text = "" if value is None else str(value).strip()
    word = text.lower()
    given = f"{key}={text[:60]}"
    if type(None) in get_args(kind):
        if word in ("", "null", "none"):
            return None
        kind = get_args(kind)[0]
    if not text:
        raise UserError(f"{key} has no value. Give it one, or leave the key out.")
    if get_origin(kind) is Literal:
        if word not in get_args(kind):
            raise UserError(f"{given} is not an option. {suggestion(word, get_args(kind))}")
        return word
    if kind is bool:
        if word not in _TRUTH:
            raise UserError(f"{given} is neither true nor false. Write one of the two.")
        return _TRUTH[word]
    if "verbatim" in bounds:
        return text
    if kind is str:
        return str(Path(expanduser(text)).absolute()) if "path" in bounds else word  # noqa: PTH111
    number = _number(given, text, whole=kind is int)
    if not all(_BOUNDS[name](number, bound) for name, bound in bounds.items()):
        limits = " and ".join(f"{name.replace('_', ' ')} {b}" for name, b in bounds.items())
        raise UserError(f"{given} is out of range. Choose a value that is {limits}.")
    return number


def _number(given: str, text: str, whole: bool) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{given} is not a finite number. Write one like 4000, 0.5 or 1e-3.")
    if abs(number) > _LARGEST:
        raise UserError(f"{given} is too large for float32. Choose a value up to {_LARGEST}.")
    if whole and not number.is_integer():
        raise UserError(f"{given} is not a whole number. Round it.")
    return int(number) if whole else number
