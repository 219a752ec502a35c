"""A user's own class, as a task or a model: finding it, its keys, and blaming it for its errors.

This is the only place that runs a user's file. A name that reaches it comes from the user's own
command or call, never from a config file or a run folder.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, make_dataclass
from functools import partial
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Literal, get_args, get_origin

from iclscope.errors import UserError, suggestion
from iclscope.identity import code_digest, dependencies, fingerprint, imported_files, source_digest
from iclscope.settings import verbatim

Role = Literal["task", "model", "learner"]
Code = str | type  # A class, or its name.

KEYS: dict[Role, str] = {"task": "task.family", "model": "model.kind"}  # Those that name one.
_METHODS = {"task": "draw", "model": "forward"}
_PLAIN = (int, float, bool, str)
_MODULES: dict[Path, tuple[str, ModuleType]] = {}  # Files that were run, with their fingerprints.


@dataclass(frozen=True)
class Source:
    """`name` finds a file's class again from any working directory, so a worker can be sent it.

    `imports` has a digest of each module of the user's that the file imports. A class that was
    given as an object has neither that nor `file_sha256`, since the rest of its script may change.
    """

    role: Role
    name: str
    kind: type
    path: Path
    file_sha256: str | None = None
    imports: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def digests(self) -> dict[str, Any]:
        """The entries of `setup.json` by which `change_since` knows this code again."""
        whole = {f"{self.role}_sha256": self.file_sha256} if self.file_sha256 else {}
        return whole | {
            f"{self.role}_class_sha256": code_digest(self.kind),
            f"{self.role}_dependencies": dict(self.imports) if whole else dependencies(self.kind),
        }

    def change_since(self, setup: Mapping[str, Any]) -> str | None:
        """The part of this code that differs from what a run's `setup` records, if any does."""
        now = self.digests
        whole, own = f"{self.role}_sha256", f"{self.role}_class_sha256"
        compared = whole if whole in now and whole in setup else own
        subject = str(self.path) if self.file_sha256 else self.kind.__name__
        if setup.get(compared, now[compared]) != now[compared]:
            return subject
        before = setup.get(f"{self.role}_dependencies", {})
        for name, digest in now[f"{self.role}_dependencies"].items():
            if before.get(name, digest) != digest:
                return f"{name.rpartition(': ')[2]}, which {subject} uses,"
        return None

    @contextmanager
    def blamed(self) -> Iterator[None]:
        with _blamed_on(self.path, self.role):
            yield


def is_custom(name: object) -> bool:
    return isinstance(name, type) or ":" in str(name)


def class_name(code: Code) -> str:
    return code.__name__ if isinstance(code, type) else code.rpartition(":")[2].strip()


def source_of(config: object) -> Source | None:
    """The class behind a section of keys, unless it is one of ours."""
    return getattr(config, "__source__", None)


def find_source(code: Code, role: Role) -> Source:
    """From a class, `path/to/file.py:Class`, or `module:Class` for a module here or installed."""
    if isinstance(code, type):
        file = getattr(sys.modules.get(code.__module__), "__file__", None)
        path = Path(file or code.__module__)
        return Source(role, f"{path.resolve() if file else path}:{code.__name__}", code, path)
    module, place, path = _find_module(code, role)
    wanted = class_name(code)
    kind, method = getattr(module, wanted, None), _METHODS[role]
    if not isinstance(kind, type):
        others = [n for n, k in vars(module).items() if isinstance(k, type) and hasattr(k, method)]
        hint = suggestion(wanted, others) if others else f"Define one with a `{method}` method."
        raise UserError(f"{path} has no class {wanted}. {hint}")
    imported = imported_files(path, module.__package__ or "")
    imports = {name: source_digest(file) for name, file in imported.items()}
    return Source(role, f"{place}:{wanted}", kind, path, source_digest(path), imports)


def find_learner(code: str) -> tuple[Any, Callable[[], AbstractContextManager[None]]]:
    """The function or estimator `file.py:name`, and what blames it for its errors."""
    module, _, path = _find_module(code, "learner")
    if (learner := getattr(module, name := class_name(code), None)) is None:
        others = [own for own, value in vars(module).items() if isinstance(value, FunctionType)]
        raise UserError(f"{path} has no {name}. {suggestion(name, others or ['a function'])}")
    return learner, partial(_blamed_on, path, "learner")


def arguments_of(source: Source) -> list[inspect.Parameter]:
    """The named arguments of its constructor."""
    with source.blamed():
        parameters = inspect.signature(source.kind, eval_str=True).parameters.values()
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def key_field(source: Source, argument: inspect.Parameter) -> tuple[str, Any, Any]:
    """The dataclass field by which a constructor's argument becomes a key."""
    name, default, kind = argument.name, argument.default, argument.annotation
    kind = type(default) if kind is argument.empty else kind
    own = KEYS[source.role].partition(".")[2]
    subject = (
        f"The argument `{name}` of {source.kind.__name__} becomes the key {source.role}.{name}"
    )
    if name != name.lower() or name == own:
        raise UserError(f"{subject}, but keys are lower case and not `{own}`. Rename it.")
    if default is argument.empty:
        raise UserError(f"{subject}, and every key has a default. Give it one.")
    if not (_is_plain(kind) and isinstance(default, (*_PLAIN, type(None)))):
        raise UserError(
            f"{subject}, which holds one value. Make it an int, float, bool, str or Literal "
            "of lower-case words, or one of those | None."
        )
    return name, kind, verbatim(default) if str in (kind, *get_args(kind)) else default


def config_class(source: Source, fields: list[tuple[str, Any, Any]]) -> type:
    """The section of keys of a user's class."""
    named = (KEYS[source.role].partition(".")[2], str, verbatim(source.name))
    namespace = {"__source__": source}
    return make_dataclass(source.kind.__name__, [named, *fields], frozen=True, namespace=namespace)


def _find_module(code: str, role: Role) -> tuple[ModuleType, str, Path]:
    """With the name that finds it again, and its file."""
    place, wanted = code.rpartition(":")[0].strip(), class_name(code)
    is_module = not place.endswith(".py") and all(map(str.isidentifier, place.split(".")))
    if not (wanted.isidentifier() and (is_module or place.endswith(".py"))):
        raise UserError(
            f"{role}={code} does not name a class. Write it like "
            f"{role}=my_module:My{role.title()} or {role}=path/to/file.py:My{role.title()}."
        )
    path = Path(f"{place.replace('.', '/')}.py" if is_module else place).expanduser().resolve()
    if path.is_file():
        place, module = str(path), _run_file(path, role)
    elif is_module:
        module = _import_installed(place, path, role)
        if not getattr(module, "__file__", None):
            raise UserError(f"{place} is not a Python file. Name the module that has the class.")
        path = Path(str(module.__file__))
    else:
        raise UserError(f"{path} does not exist. Check the path in {role}={code}.")
    return module, place, path


def _is_plain(kind: Any) -> bool:
    options = get_args(kind)
    if get_origin(kind) is Literal:
        return all(isinstance(word, str) and word == word.lower() for word in options)
    return _is_plain(options[0]) if options[1:] == (type(None),) else kind in _PLAIN


@contextmanager
def _blamed_on(path: Path, role: Role) -> Iterator[None]:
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
            f"{place}: {type(error).__name__}: {text}. Correct the {role} or its settings."
        ) from error


def _run_file(path: Path, role: Role) -> ModuleType:
    """The file as a module that can import its neighbours.

    It is run again only if it has been edited since, or a module of the user's that it imports has.
    """
    folders = list(takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents))
    if (root := str(path.parents[len(folders)])) not in sys.path:
        sys.path.append(root)
    package = ".".join(folder.name for folder in reversed(folders))
    imported = imported_files(path, package)
    now = fingerprint(path, imported)
    before, module = _MODULES.get(path, (None, None))
    if module and before == now:
        return module
    if module:  # Python would otherwise keep the imports as they first were.
        for name in imported:
            sys.modules.pop(name, None)
    module = ModuleType(f"_iclscope_user_{fingerprint(str(path))[:12]}")  # It hides no other.
    module.__file__, module.__package__ = str(path), package
    sys.modules[module.__name__] = module
    with _blamed_on(path, role):
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    _MODULES[path] = now, module
    return module


def _import_installed(name: str, local: Path, role: Role) -> ModuleType:
    with _blamed_on(Path(name), role):
        try:
            return import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise UserError(
                f"There is no {local}, and no installed module {name}. Run from the file's "
                f"folder, or write its path, like {role}=path/to/file.py:My{role.title()}."
            ) from error
