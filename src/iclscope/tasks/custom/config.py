"""The `task.*` keys of a user's class, which are the arguments of its constructor."""

import inspect
from dataclasses import make_dataclass
from functools import cache
from typing import Any, Literal, get_args, get_origin

from iclscope.errors import UserError
from iclscope.settings import verbatim
from iclscope.tasks.custom.source import Source, blamed_on

_PLAIN = (int, float, bool, str)


@cache
def config_class(source: Source) -> type:
    with blamed_on(source.path):
        parameters = inspect.signature(source.kind, eval_str=True).parameters.values()
    fields = [("family", str, verbatim(source.name))]
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        name, default, kind = parameter.name, parameter.default, parameter.annotation
        kind = type(default) if kind is parameter.empty else kind
        subject = f"The argument `{name}` of {source.kind.__name__} becomes the key task.{name}"
        if name != name.lower() or name == "family":
            raise UserError(f"{subject}, but keys are lower case and not `family`. Rename it.")
        if default is parameter.empty:
            raise UserError(f"{subject}, and every key has a default. Give it one.")
        if not (_is_plain(kind) and isinstance(default, (*_PLAIN, type(None)))):
            raise UserError(
                f"{subject}, which holds one value. Make it an int, float, bool, str or Literal "
                "of lower-case words, or one of those | None."
            )
        fields.append(
            (name, kind, verbatim(default) if str in (kind, *get_args(kind)) else default)
        )
    return make_dataclass(source.kind.__name__, fields, frozen=True)


def _is_plain(kind: Any) -> bool:
    options = get_args(kind)
    if get_origin(kind) is Literal:
        return all(isinstance(word, str) and word == word.lower() for word in options)
    return _is_plain(options[0]) if options[1:] == (type(None),) else kind in _PLAIN
