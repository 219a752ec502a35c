"""`public.txt` lists what every later release must still accept.

A line may be added, or gain an argument that has a default. None may be removed.
"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import typer

import iclscope
from iclscope.cli.app import app
from iclscope.models.config import ModelConfig
from iclscope.settings import defaults
from iclscope.studies.catalogue import STUDIES
from iclscope.tasks import FAMILIES
from iclscope.training.config import schema
from iclscope.training.recipes import RECIPES

DOCUMENTED = [
    "integrations.lightning.MonitorCallback",
    "integrations.transformers.MonitorCallback",
    "tasks.hmm.Filter",
    "tasks.hmm.read_mixture",
    "theory.linear.Flow",
    "theory.linear.Precisions",
]


def call(name, function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return f"{name}{inspect.Signature(bare)}"


def python():
    for name in (*iclscope.__all__, *DOCUMENTED):
        home, _, last = f"iclscope.{name}".rpartition(".")
        thing = getattr(import_module(home), last)
        yield call(name, thing)
        fields = (
            {f.name for f in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else ()
        )
        for member, value in sorted(vars(thing).items()) if isinstance(thing, type) else ():
            if not member.startswith(("_", "on_")) and member not in fields:
                is_method = callable(value)
                yield (
                    call(f"{name}.{member}", getattr(thing, member))
                    if is_method
                    else f"{name}.{member}"
                )


def commands(command, name):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    yield " ".join(
        [name, *(p.name.upper() if p.required else f"[{p.name.upper()}]" for p in arguments)]
    )
    for option in command.params:
        if option not in arguments:
            flags = "/".join([*option.opts, *option.secondary_opts])
            yield f"{name} {flags}" + (" (required)" if option.required else f" = {option.default}")
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(inner, f"{name} {word}")


def settings():
    yield from (f"recipe {name}" for name in RECIPES)
    yield from (f"study {name}" for name in STUDIES)
    for name, family in FAMILIES.items():
        for key, value in defaults(schema(), {"task": family.config, "model": ModelConfig}).items():
            yield f"{name if key.startswith('task.') else 'key'} {key} = {value}"


def surface():
    return list(
        dict.fromkeys([*python(), *commands(typer.main.get_command(app), "iclscope"), *settings()])
    )


def test_the_public_names_arguments_flags_and_keys_are_those_listed():
    listed = Path(__file__).with_name("public.txt").read_text(encoding="utf-8").splitlines()
    now = surface()
    assert [line for line in listed if line not in now] == [], "Users rely on these."
    assert [line for line in now if line not in listed] == [], "Add these to public.txt."
