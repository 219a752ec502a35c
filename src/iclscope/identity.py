"""What identifies a stored result: a fingerprint of everything that caused it.

A result is filed under the `fingerprint` of its causes, and is reused only under the same one.
Names do not count as causes, since a name can come to mean something else. Contents do: a model's
tensors and settings, a file's bytes, and a user's code with all of theirs that it imports.
"""

import ast
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import nn

_PLAIN = (type(None), bool, int, float, str, bytes)
_OURS = __name__.partition(".")[0]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def fingerprint(*causes: object) -> str:
    """A short name that changes whenever one of the causes does.

    Args:
        causes: Plain values, and lists, sets, dicts and dataclasses of causes. A `Path` stands for
            its file's bytes, and a tensor for its values on any device. An `nn.Module` stands for
            its tensors, its plain attributes, its hooks and its code. A class, a function or a
            Python module stands for its code, with the user's code that it relies on.

    Raises:
        TypeError: For any other object, since a change in it would go unnoticed.
    """
    digest = hashlib.blake2b(digest_size=16)
    for piece in _pieces(causes):
        digest.update(b"%d:" % len(piece))
        digest.update(piece)
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def source_digest(path: Path) -> str:
    """The SHA-256 of a file of code, whichever system's line ends it has."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def imported_files(path: Path, package: str = "") -> dict[str, Path]:
    """The modules that a Python file imports, directly or not, by name. None of them is run.

    Installed libraries are left out, but for the file's own `package`.
    """
    own = package.partition(".")[0]
    found: dict[str, Path] = {}
    waiting = [(path, package)]
    while waiting:
        for name in _imported_names(*waiting.pop()):
            file = None if name in found else _find_file(name)
            if file and (name.partition(".")[0] == own or not _is_library(name, file)):
                found[name] = file
                is_package = file.name == "__init__.py"
                waiting.append((file, name if is_package else name.rpartition(".")[0]))
    return dict(sorted(found.items()))


def code_digest(code: type | FunctionType) -> str:
    """The SHA-256 of a class's methods, and of all that they name in the class's own module."""
    digest = hashlib.sha256()
    for part in _own_parts(code):
        if isinstance(part, FunctionType):
            digest.update(_text_of(part).encode())
    return digest.hexdigest()


def dependencies(code: type | FunctionType) -> dict[str, str]:
    """A digest of each constant and each module of the user's that a class or function names."""
    found: dict[str, str] = {}
    for part in _own_parts(code):
        for name, value in _named_by(part).items():
            if _is_constant(value):
                found[f"{part.__qualname__}: {name}"] = fingerprint(value)
            elif module := _other_module(value, code.__module__):
                found |= _module_digests(module)
    return found


def _is_torch(value: object, kind: str) -> bool:
    """Whether `value` is a `torch.KIND`. Showing a run needs fingerprints, and not PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, attrgetter(kind)(torch))


def _pieces(cause: Any) -> Iterator[bytes | memoryview]:
    """The cause as bytes. Each part follows its kind and size, so that no two causes read alike."""
    if isinstance(cause, _PLAIN) or _is_torch(cause, "dtype"):
        yield repr(cause).encode()
    elif _is_torch(cause, "Tensor"):
        yield f"tensor {cause.dtype} {tuple(cause.shape)}".encode()
        if cause.numel() and not cause.is_meta:
            flat = cause.detach().cpu().contiguous().reshape(-1)
            yield flat.view(sys.modules["torch"].uint8).numpy().data
    else:
        kind, parts = _parts(cause)
        yield f"{kind} {len(parts)}".encode()
        for part in parts:
            yield from _pieces(part)


def _parts(cause: Any) -> tuple[str, list[Any]]:
    """The kind of a cause that is neither plain nor a tensor, and the causes that make it up."""
    if isinstance(cause, list | tuple):
        return "list", list(cause)
    if isinstance(cause, Mapping):
        return "dict", sorted(cause.items(), key=lambda item: repr(item[0]))
    if isinstance(cause, set | frozenset):
        return "set", sorted(map(fingerprint, cause))
    if isinstance(cause, np.ndarray | np.generic):
        return "array", [cause.tolist()]
    if isinstance(cause, Path):
        return "file", [file_digest(cause)]
    if _is_torch(cause, "nn.Module"):
        kinds = dict.fromkeys(type(layer) for layer in cause.modules())
        layers = [(name, _state(layer)) for name, layer in cause.named_modules()]
        return "model", [*kinds, *layers]
    if isinstance(cause, ModuleType):
        return "module", [_module_digests(cause)]
    if isinstance(cause, type | FunctionType):
        return "code", _code_parts(cause)
    if is_dataclass(cause):
        return "record", [{field.name: getattr(cause, field.name) for field in fields(cause)}]
    raise TypeError(f"A {type(cause).__name__} has no fingerprint.")


def _state(layer: "nn.Module") -> list[Any]:
    """All that one layer holds, less the layers within it."""
    attributes = {
        name: value
        for name, value in vars(layer).items()
        if name != "training"
        and (_is_setting(value) or _is_torch(value, "Tensor") or isinstance(value, FunctionType))
    }
    hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
    return [
        type(layer).__qualname__,
        dict(layer.named_parameters(recurse=False)),
        dict(layer.named_buffers(recurse=False)),
        attributes,
        [hook if isinstance(hook, FunctionType) else type(hook) for hook in hooks],
    ]


def _code_parts(code: type | FunctionType) -> list[Any]:
    """A library's code is known by its version, and a user's by its text."""
    module = sys.modules.get(code.__module__)
    if module and _is_installed(module):
        library = sys.modules[code.__module__.partition(".")[0]]
        return [code.__module__, code.__qualname__, str(getattr(library, "__version__", ""))]
    return [code.__qualname__, code_digest(code), dependencies(code)]


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, _PLAIN) or _is_torch(value, "dtype")


def _is_setting(value: object) -> bool:
    if type(value) is dict:
        return all(map(_is_setting, value.values()))
    if isinstance(value, list | set):
        return all(map(_is_setting, value))
    return _is_constant(value)


def _own_parts(code: type | FunctionType) -> list[type | FunctionType]:
    """The classes and functions that `code` reaches within its own module, beginning with it."""
    found: list[type | FunctionType] = []
    waiting: list[Any] = [code]
    while waiting:
        part = waiting.pop(0)
        if part in found or getattr(part, "__module__", None) != code.__module__:
            continue
        found.append(part)
        if isinstance(part, type):
            waiting += [*part.__bases__, *filter(inspect.isfunction, vars(part).values())]
        else:
            named = (part.__globals__.get(name) for name in _global_names(part.__code__))
            waiting += [value for value in named if isinstance(value, type | FunctionType)]
    return found


def _named_by(part: type | FunctionType) -> dict[str, object]:
    """A class's bases and attributes, or a function's globals, closure and defaults."""
    if isinstance(part, type):
        attributes = {
            name: value for name, value in vars(part).items() if not name.startswith("__")
        }
        return attributes | {base.__name__: base for base in part.__bases__}
    names = [name for name in _global_names(part.__code__) if name in part.__globals__]
    named = {name: part.__globals__[name] for name in names}
    for name, cell in zip(part.__code__.co_freevars, part.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            named[name] = cell.cell_contents
    return named | {"defaults": part.__defaults__}


def _global_names(code: CodeType) -> list[str]:
    inner = filter(inspect.iscode, code.co_consts)
    return [*code.co_names, *(name for part in inner for name in _global_names(part))]


def _text_of(function: FunctionType) -> str:
    try:
        return inspect.getsource(function)
    except OSError:  # A function that was typed at a prompt has no source.
        code = function.__code__
        return repr((code.co_code, [c for c in code.co_consts if not inspect.iscode(c)]))


def _other_module(value: object, own: str) -> ModuleType | None:
    """The user's module that `value` is or comes from, unless that is the module `own`."""
    module = value if isinstance(value, ModuleType) else inspect.getmodule(value)
    if module is None or module.__name__ == own or _is_installed(module):
        return None
    return module


def _module_digests(module: ModuleType) -> dict[str, str]:
    file = getattr(module, "__file__", None)
    if not file:
        return {}
    files = {module.__name__: Path(file)} | imported_files(Path(file), module.__package__ or "")
    return {name: source_digest(path) for name, path in files.items()}


def _is_installed(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if file is None:
        return module.__name__.partition(".")[0] in sys.stdlib_module_names
    return _is_library(module.__name__, Path(file))


def _is_library(name: str, file: Path) -> bool:
    return (
        name.partition(".")[0] == _OURS
        or file.is_relative_to(_STANDARD_LIBRARY)
        or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    )


def _imported_names(path: Path, package: str) -> Iterator[str]:
    """Every name that an import anywhere in the file could load as a module."""
    try:
        nodes = ast.walk(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError):  # It is compiled, or importing it will name the fault.
        return
    depth = len(package.split(".")) if package else 0
    for node in nodes:
        names: Iterable[str] = ()
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level <= depth:
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        for name in names:
            parts = name.split(".")
            yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _find_file(name: str) -> Path | None:
    """Where an import would find the module. Unlike `find_spec`, this runs no parent package."""
    if file := getattr(sys.modules.get(name), "__file__", None):
        return Path(file) if Path(file).is_file() else None
    top, *inner = name.split(".")
    spec = PathFinder.find_spec(top)
    for part in inner:
        places = list(spec.submodule_search_locations or ()) if spec else []
        spec = PathFinder.find_spec(part, places)
    return Path(spec.origin) if spec and spec.origin else None
