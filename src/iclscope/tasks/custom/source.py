"""Finding and importing the class that `task=module:Class` names.

This is the only place that runs a user's file. A name that reaches it comes from the user's own
command, never from a config file or a run folder.
"""

import hashlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from iclscope.errors import UserError, suggestion


@dataclass(frozen=True)
class Source:
    """`name` finds the class again from any working directory, so a worker can be sent it."""

    name: str
    kind: type
    path: Path
    sha256: str


def is_custom(family: object) -> bool:
    return ":" in str(family)


def class_name(family: str) -> str:
    return family.rpartition(":")[2].strip()


def find_source(family: str) -> Source:
    """From `path/to/file.py:Class`, or `module:Class` for a module here or an installed one."""
    place, wanted = family.rpartition(":")[0].strip(), class_name(family)
    is_module = not place.endswith(".py") and all(map(str.isidentifier, place.split(".")))
    if not (wanted.isidentifier() and (is_module or place.endswith(".py"))):
        raise UserError(
            f"task={family} does not name a class. Write it like task=my_module:MyTask or "
            "task=path/to/file.py:MyTask."
        )
    path = Path(f"{place.replace('.', '/')}.py" if is_module else place).expanduser().resolve()
    if path.is_file():
        place, module = str(path), _run_file(path, path.read_bytes())
    elif is_module:
        module = _import_installed(place, path)
        if not getattr(module, "__file__", None):
            raise UserError(f"{place} is not a Python file. Name the module that has the class.")
        path = Path(str(module.__file__))
    else:
        raise UserError(f"{path} does not exist. Check the path in task={family}.")
    kind = getattr(module, wanted, None)
    if not isinstance(kind, type):
        tasks = [n for n, k in vars(module).items() if isinstance(k, type) and hasattr(k, "draw")]
        hint = suggestion(wanted, tasks) if tasks else "Define one with a `draw` method."
        raise UserError(f"{path} has no class {wanted}. {hint}")
    code = path.read_bytes().replace(b"\r\n", b"\n")
    return Source(f"{place}:{wanted}", kind, path, hashlib.sha256(code).hexdigest())


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Turn an error of the user's code into one message, with the last line that it ran there."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        text = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"{place}: {type(error).__name__}: {text}. Correct the task or its settings."
        ) from error


@cache
def _run_file(path: Path, code: bytes) -> ModuleType:
    """Under a name of its own, so that it hides no other module. It can import its neighbours."""
    packages = list(takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents))
    if (root := str(path.parents[len(packages)])) not in sys.path:
        sys.path.append(root)
    module = ModuleType(f"_iclscope_task_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__, module.__package__ = str(path), ".".join(p.name for p in packages[::-1])
    sys.modules[module.__name__] = module
    with blamed_on(path):
        exec(compile(code, path, "exec"), vars(module))
    return module


def _import_installed(name: str, local: Path) -> ModuleType:
    with blamed_on(Path(name)):
        try:
            return import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise UserError(
                f"There is no {local}, and no installed module {name}. Run from the file's "
                "folder, or write its path, like task=path/to/file.py:MyTask."
            ) from error
