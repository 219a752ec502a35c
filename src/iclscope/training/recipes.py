"""From a recipe or a file, and `KEY=VALUE` overrides, to a config."""

import hashlib
import re
import shlex
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from iclscope import settings
from iclscope.errors import UserError, suggestion
from iclscope.files.yaml_file import read_settings
from iclscope.runs.formats import check_version
from iclscope.settings import flatten, spelled
from iclscope.training.config import RunConfig, parse, schema, sections, spelled_out
from iclscope.user_code import KEYS, class_name, is_custom

Keys = dict[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]

_FOLDER = Path(__file__).parents[1] / "recipes"
RECIPES = {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}
_SHARED = {"model.width"}  # A user's backbone takes this from the recipe, and no other model key.


@dataclass(frozen=True)
class Request:
    """A recipe or a file, and the keys that were `typed` over it.

    Later settings win: the recipe that a file names, then the file, then the typed keys. A `when`
    block adds to its own file's settings if its `key=value` holds for the run. Only a typed key can
    name a user's class, whose own keys then replace the recipe's.
    """

    source: str
    typed: Mapping[str, Any]
    _instead: str | None = None

    @property
    def config(self) -> RunConfig:
        return self._resolved[0]

    @property
    def recipe(self) -> str | None:
        """The name of the package's recipe that it starts from."""
        return next((path.stem for path in self._files if path in RECIPES.values()), None)

    @property
    def explicit(self) -> set[str]:
        """The keys that the user set, by typing or in a file."""
        return self._resolved[1]

    @property
    def origin(self) -> dict[str, Any]:
        """What a run stores of how it was asked for."""
        return {"recipe": self.recipe, "explicit": sorted(self.explicit)}

    def on_recipe(self, name: str) -> RunConfig:
        return replace(self, _instead=name).config

    @cached_property
    def _files(self) -> dict[Path, dict[str, Any]]:
        paths = [_locate(self.source)]
        if "recipe" in (tree := _read(paths[0])):
            paths.insert(0, _recipe(str(tree["recipe"] or "An empty name")))
        paths[0] = RECIPES[self._instead] if self._instead else paths[0]
        return {p: {k: v for k, v in _read(p).items() if k != "recipe"} for p in paths}

    @cached_property
    def _resolved(self) -> tuple[RunConfig, set[str]]:
        layers = [self._layer(path, tree) for path, tree in self._files.items()]
        asked = {key: value for plain, _ in layers for key, value in plain.items()} | dict(
            self.typed
        )
        kinds = sections(asked)
        convert = partial(settings.convert, schema(), sections=kinds)
        facts = settings.defaults(schema(), kinds) | convert(spelled_out(asked, kinds))
        values: dict[str, Any] = {}
        explicit = set(self.typed)
        for path, (plain, blocks) in zip(self._files, layers, strict=True):
            for condition, block in blocks.items():
                extra = convert(block)  # A mistake in it is reported whether or not it applies.
                if convert(parse_overrides([condition])).items() <= facts.items():
                    plain = plain | extra
            values |= plain
            explicit |= set() if path in RECIPES.values() else plain.keys()
        return parse(values | dict(self.typed)), explicit

    def _layer(self, path: Path, tree: dict[str, Any]) -> tuple[Keys, dict[str, Keys]]:
        """A file's keys, and its `when` blocks."""
        plain = _roles_spelled_out(flatten({k: v for k, v in tree.items() if k != "when"}))
        blocks = _conditional(tree.get("when"))
        for role, key in KEYS.items():
            if key not in self.typed and is_custom(named := plain.get(key)):
                raise UserError(
                    f"{path} names the code {named}, and only a command can do that. If you trust "
                    f"that code, add {shlex.quote(f'{role}={named}')} to the command."
                )
            if any(is_custom(block.get(key)) for block in blocks.values()):
                raise UserError(f"{path} names code under `when`. Only a command can name code.")
            if is_custom(self.typed.get(key)) and path in RECIPES.values():
                plain = _without(role, plain)
                blocks = {condition: _without(role, block) for condition, block in blocks.items()}
        return plain, blocks


def load_config(source: str, overrides: Overrides = ()) -> RunConfig:
    return Request(source, parse_overrides(overrides)).config


def default_folder(source: str, overrides: Overrides) -> Path:
    """`runs/grok`, or `runs/grok_seed=1`: the same command always finds the same folder."""
    typed = sorted(parse_overrides(overrides).items())
    words = {k: class_name(v) if isinstance(v, type) else spelled(v) for k, v in typed}
    parts = [
        Path(source).stem,
        *(f"{key}={word}" for key, word in words.items() if key != "device"),
    ]
    name = re.sub(r"[^\w.=+-]", "-", "_".join(parts))
    if len(name) > 100:
        name = f"{name[:90]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return Path("runs", name)


def parse_overrides(overrides: Overrides) -> Keys:
    """Dotted keys, from a dict, which may be nested, or from `KEY=VALUE` strings."""
    if isinstance(overrides, Mapping):
        return _roles_spelled_out({key.lower(): v for key, v in flatten(overrides).items()})
    values: Keys = {}
    for override in overrides.split() if isinstance(overrides, str) else overrides:
        key, equals, value = (part.strip() for part in override.partition("="))
        if not (key and equals):
            raise UserError(
                f"{override!r} is not KEY=VALUE. Write it like train.steps=2000, with no spaces."
            )
        values |= _roles_spelled_out({key.lower(): value})
    return values


def _roles_spelled_out(values: Keys) -> Keys:
    """`task=NAME` is short for `task.family=NAME`, and `model=NAME` for `model.kind=NAME`."""
    short: dict[Any, str] = KEYS
    for role, key in short.items():
        if not isinstance(given := values.get(role, values.get(key)), str | type | None):
            raise UserError(
                f"{role} is an instance of {type(given).__name__}. Pass the class itself, and its "
                f"arguments as {role}.KEY settings."
            )
    return {short.get(key, key) if value else key: value for key, value in values.items()}


def _without(role: str, values: Keys) -> Keys:
    return {k: v for k, v in values.items() if k in _SHARED or not k.startswith(f"{role}.")}


def _locate(source: str) -> Path:
    path = Path(source)
    is_path = path.suffix.lower() in (".yaml", ".yml", ".json") or path.name != source
    if source in RECIPES or not (is_path or path.is_file()):
        return _recipe(source)
    return path


def _read(path: Path) -> dict[str, Any]:
    tree = deepcopy(_shipped(path)) if path in RECIPES.values() else read_settings(path, None)
    check_version(tree.pop("format_version", 1), path)
    return tree


@cache
def _shipped(path: Path) -> dict[str, Any]:
    """A sweep asks for its recipe once for each run."""
    return read_settings(path, "utf-8")


def _recipe(name: str) -> Path:
    if name.lower() not in RECIPES:
        raise UserError(f"{name} is not a recipe. {suggestion(name, RECIPES)}")
    return RECIPES[name.lower()]


def _conditional(blocks: Any) -> dict[str, dict[str, Any]]:
    if blocks is None:
        return {}
    if not isinstance(blocks, Mapping) or not all(isinstance(b, Mapping) for b in blocks.values()):
        raise UserError("`when` takes conditions like `posterior=ivon:`, each with keys below it.")
    return {name: flatten(block) for name, block in blocks.items()}
