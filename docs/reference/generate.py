"""Writes the reference of commands, keys and Python from the code. A test holds the pages to it.

python docs/reference/generate.py
"""

import ast
import dataclasses
import inspect
import re
import textwrap
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import typer.main

import iclscope
from iclscope.cli.app import app
from iclscope.models.config import ModelConfig
from iclscope.settings import spelled
from iclscope.tasks import FAMILIES
from iclscope.training.config import schema
from iclscope.training.recipes import RECIPES

NOTICE = "<!-- Written by generate.py. -->"
BOUNDS = {"at_least": "≥", "above": ">", "at_most": "≤", "below": "<"}
OTHER_NAMES = ["integrations.lightning.MonitorCallback", "tasks.hmm.Filter", "theory.linear.Flow"]


def commands():
    yield "# Commands"
    yield (
        "With `--json`, each prints [one JSON object](files.md#json-output) and nothing else. "
        "Progress goes to standard error. A mistake in the request exits with 2, a full disk or "
        "memory with 1, and an interruption with 130. Defaults are in brackets."
    )
    described = set()
    for name, command in leaves(typer.main.get_command(app), "iclscope"):
        arguments = [p.metavar for p in command.params if p.param_type_name == "argument"]
        options = [p for p in command.params if p.param_type_name == "option"]
        lines = {p.opts[0]: option_line(p) for p in options if p.opts != ["--json"]}
        yield f"## {name.removeprefix('iclscope ')}"
        yield f"`{' '.join([name, *arguments])}`"
        yield command.help
        yield "\n".join(line for line in lines.values() if line not in described)
        if shared := [f"`{flag}`" for flag, line in lines.items() if line in described]:
            yield f"As above: {', '.join(shared)}."
        described |= set(lines.values())


def leaves(command, name):
    for word, inner in getattr(command, "commands", {}).items():
        yield from leaves(inner, f"{name} {word}")
    if not hasattr(command, "commands"):
        yield name, command


def option_line(option):
    flags = "/".join([*option.opts, *option.secondary_opts])
    plain = option.default is None or option.is_flag
    default = " (required)" if option.required else "" if plain else f" (`{option.default!s}`)"
    return f"- `{f'{flags} {option.metavar}' if option.metavar else flags}`{default}: {option.help}"


def keys():
    yield "# Recipes and keys"
    yield (
        "A run starts from a recipe or [a YAML file](../training.md#keep-settings-in-a-file), and "
        "`KEY=VALUE` overrides either. A key that neither sets has the default shown here."
    )
    yield "## Recipes"
    yield "\n".join(
        f"- [`{name}`](../../src/iclscope/recipes/{path.name}): "
        + path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for name, path in sorted(RECIPES.items())
    )
    yield "## The run"
    families = ", ".join(f"`{name}`" for name in FAMILIES)
    yield (
        f"{key_lines(schema(), '')}\n- `task.family=modular`: {families}, or on the command line "
        "a class of yours. Short: `task=`."
    )
    for name, family in FAMILIES.items():
        yield f"## The {name} family"
        yield key_lines(family.config, "task.")
    sections = get_type_hints(schema()) | {"model": ModelConfig}
    for name, section in sections.items():
        if dataclasses.is_dataclass(section):
            yield f"## {name}"
            yield ast.get_docstring(definition(section)) or ""
            yield key_lines(section, f"{name}.")


def key_lines(section, prefix):
    meanings, kinds, lines = field_docstrings(section), get_type_hints(section), []
    for field in dataclasses.fields(section):
        if field.default is not dataclasses.MISSING and field.name != "family":
            kind = kinds[field.name]
            allowed = [*get_args(kind)] if get_origin(kind) is Literal else []
            allowed += [f"{BOUNDS[k]}{v}" for k, v in field.metadata.items() if k in BOUNDS]
            line = f"- `{prefix}{field.name}={spelled(field.default)}`"
            line += f" ({', '.join(allowed)})" if allowed else ""
            lines.append(f"{line}: {meanings[field.name]}" if field.name in meanings else line)
    return "\n".join(lines)


def definition(kind):
    return ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]


def field_docstrings(section):
    """A string after a field is its docstring, which Python itself does not keep."""
    written = (kind for kind in section.__mro__[::-1] if kind.__module__.startswith("iclscope"))
    return {
        field.target.id: " ".join(after.value.value.split())
        for kind in written
        for field, after in pairwise(definition(kind).body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def python():
    yield "# Python"
    yield "Import these from `iclscope`. `help()` says more of each, and has the equations."
    for name in sorted([*iclscope.__all__, *OTHER_NAMES], key=lambda n: ("." in n, n.lower())):
        home, _, last = f"iclscope.{name}".rpartition(".")
        thing = getattr(import_module(home), last)
        yield f"## {name}" + " class" * (name != name.lower() and name.lower() in iclscope.__all__)
        yield f"`{call(last, thing)}`"
        yield summary(thing)
        yield "\n".join([*arguments(thing), *members(thing)])


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def summary(thing):
    return " ".join(inspect.cleandoc(thing.__doc__ or "").partition("\n\n")[0].split())


def arguments(thing):
    section = re.search(r"^Args:\n((?: +.*\n?)+)", inspect.getdoc(thing), re.MULTILINE)
    for entry in re.split(r"\n(?=\w)", textwrap.dedent(section[1])) if section else ():
        name, _, meaning = entry.partition(":")
        yield f"- `{name}`: {' '.join(meaning.split())}"


def members(thing):
    """Those with a docstring. The rest are as in PyTorch."""
    for name, member in vars(thing).items() if isinstance(thing, type) else ():
        is_member = inspect.isfunction(member) or inspect.isdatadescriptor(member)
        if name[0] != "_" and (is_member or hasattr(member, "func")) and summary(member):
            shown = call(name, member) if callable(member) else name
            yield f"- `.{shown}`: {summary(member)}"


def pages():
    return {
        Path(__file__).with_name(f"{page.__name__}.md"): "\n\n".join(
            [*filter(None, page()), NOTICE]
        )
        + "\n"
        for page in (commands, keys, python)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
