"""From a recipe or a file, and `KEY=VALUE` overrides, to a config."""

import hashlib
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from iclscope import settings
from iclscope.errors import UserError, suggestion
from iclscope.files.yaml_file import read_settings
from iclscope.runs.formats import check_version
from iclscope.settings import flatten
from iclscope.tasks.custom.source import is_custom
from iclscope.training.config import RunConfig, parse, sections

_FOLDER = Path(__file__).parents[1] / "recipes"
RECIPES = {path.stem: path for path in sorted(_FOLDER.glob("*.yaml"))}
_FIRST_EDITIONS = {RECIPES[path.stem]: path for path in _FOLDER.glob("first/*.yaml")}


def load_config(
    source: str, overrides: Sequence[str] = (), *, first_edition: bool = False
) -> RunConfig:
    """Later settings win: the recipe that a file names, then the file, then the overrides.

    A `when` block adds to its own file's settings if its `key=value` holds for the run.
    Only the overrides can name a user's class, whose keys then replace the recipe's `task.*`.
    Such a class always gets the recipe's first edition, since a retuning serves the recipe's task.
    """
    typed, paths = parse_overrides(overrides), [_locate(source)]
    custom = is_custom(typed.get("task.family"))
    editions = _FIRST_EDITIONS if first_edition or custom else {}
    files = [_read(editions.get(paths[0], paths[0]))]
    if "recipe" in files[0]:
        paths.insert(0, _recipe(str(files[0].pop("recipe") or "An empty name")))
        files.insert(0, _read(editions.get(paths[0], paths[0])))
    blocks = [_conditional(file.pop("when", None)) for file in files]
    plain = [_family_spelled_out(flatten(file)) for file in files]
    if custom and paths[0] in RECIPES.values():
        plain[0] = _without_task(plain[0])
        blocks[0] = {condition: _without_task(block) for condition, block in blocks[0].items()}
    if "task.family" not in typed and is_custom(named := plain[-1].get("task.family")):
        raise UserError(
            f"{paths[-1]} names the code {named}, and only a command can do that. If you trust "
            f"that code, add {shlex.quote(f'task={named}')} to the command."
        )
    asked = {key: value for layer in (*plain, typed) for key, value in layer.items()}
    family = sections(asked)
    convert = partial(settings.convert, RunConfig, sections=family)
    facts = settings.defaults(RunConfig, family) | convert(asked)
    values: dict[str, Any] = {}
    for layer, conditional in zip(plain, blocks, strict=True):
        values |= layer
        for condition, block in conditional.items():
            extra = convert(block)  # A mistake in it is reported whether or not it applies.
            if convert(parse_overrides([condition])).items() <= facts.items():
                values |= extra
    return parse(values | typed)


def default_folder(source: str, overrides: Sequence[str]) -> Path:
    """`runs/grok`, or `runs/grok_seed=1`: the same command always finds the same folder."""
    typed = sorted(parse_overrides(overrides).items())
    parts = [Path(source).stem, *(f"{key}={value}" for key, value in typed if key != "device")]
    name = re.sub(r"[^\w.=+-]", "-", "_".join(parts))
    if len(name) > 100:
        name = f"{name[:90]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
    return Path("runs", name)


def parse_overrides(overrides: Sequence[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for override in overrides:
        key, equals, value = (part.strip() for part in override.partition("="))
        if not (key and equals):
            raise UserError(
                f"{override!r} is not KEY=VALUE. Write it like train.steps=2000, with no spaces."
            )
        values |= _family_spelled_out({key.lower(): value})
    return values


def _family_spelled_out(values: Mapping[str, Any]) -> dict[str, Any]:
    """`task=NAME` is short for `task.family=NAME`."""
    return {"task.family" if key == "task" and v else key: v for key, v in values.items()}


def _without_task(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith("task.")}


def _locate(source: str) -> Path:
    path = Path(source)
    is_path = path.suffix.lower() in (".yaml", ".yml", ".json") or path.name != source
    if source in RECIPES or not (is_path or path.is_file()):
        return _recipe(source)
    return path


def _read(path: Path) -> dict[str, Any]:
    tree = read_settings(path, "utf-8" if path in RECIPES.values() else None)
    check_version(tree.pop("format_version", 1), path)
    return tree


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
