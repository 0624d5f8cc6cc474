"""Tells whether a function is the one that an earlier run had, perhaps in another process.

A function is its code and all that the code can reach: defaults, closure and globals. The walk goes
on through the user's own functions, classes and modules, and takes a library's by their names.
Pickle would not do: it takes all functions by name, and orders a set differently in each process.
"""

import copyreg
import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any
from uuid import uuid4

import numpy as np

from trajstore._columns.numeric import as_numbers

MAX_VALUES = 1_000_000
MAX_ARRAY_BYTES = 8 << 30

_ATOMS = (type(None), type(...), bool, int, float, complex, str)
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))


def fingerprint(function: Any) -> str:
    """Equal for equal functions. One that cannot be told gets a text that equals no other."""
    try:
        return _Walk().digest(function).hex()
    except Exception:  # It reaches an open file, say, or too much.
        return uuid4().hex


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, bytes]] = {}
        """By id. It holds each value too, so that no other gets that id."""
        self._values = self._array_bytes = 0

    def digest(self, value: Any) -> bytes:
        self._values += 1
        if self._values > MAX_VALUES:
            raise OverflowError
        if type(value) in _ATOMS:
            return hashlib.sha256(repr(value).encode()).digest()
        if id(value) not in self._seen:
            # What refers back to a value that is still being walked gets its place in the walk.
            self._seen[id(value)] = value, b"%32d" % self._values
            whole = hashlib.sha256(type(value).__qualname__.encode())
            for part in self._bytes(value):
                whole.update(part)
            self._seen[id(value)] = value, whole.digest()
        return self._seen[id(value)][1]

    def _bytes(self, value: Any) -> list[Any]:
        if type(value) in (bytes, bytearray):
            return [value]
        if type(value) in (set, frozenset):
            return sorted(map(self.digest, value))
        if not _is_block_of_numbers(value):
            return list(map(self.digest, _parts(value)))
        self._array_bytes += value.nbytes
        if self._array_bytes > MAX_ARRAY_BYTES:
            raise OverflowError
        numbers = None if isinstance(value, np.ndarray) else as_numbers(value)
        array = np.ascontiguousarray(numbers.array if numbers else value)
        return [f"{value.dtype} {value.shape}".encode(), array.reshape(-1).view(np.uint8)]


def _is_block_of_numbers(value: Any) -> bool:
    if type(value) in (np.ndarray, np.memmap):
        return not value.dtype.hasobject
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _parts(value: Any) -> list[Any]:
    """The values that make up `value`."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) in (dict, MappingProxyType):
        return [*value.keys(), *value.values()]
    if isinstance(value, CodeType):
        arguments = [value.co_argcount, value.co_kwonlyargcount, value.co_flags]
        names = [value.co_names, value.co_varnames, value.co_freevars]
        return [value.co_code, value.co_exceptiontable, value.co_consts, *arguments, *names]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, cached_property):
        return [value.func]
    return _pickled_parts(value)


def _function_parts(function: FunctionType) -> list[Any]:
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    defaults = [function.__defaults__, function.__kwdefaults__]
    parts: list[Any] = [function.__code__, *defaults, vars(function)]
    if _is_library(function.__globals__.get("__file__")):
        return [function.__module__, function.__qualname__, *parts, closure]
    reached, attributes = closure, set[str]()
    for instruction in _instructions(function.__code__):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
            reached.append(function.__globals__.get(name))
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            attributes.add(name)
        elif operation == "IMPORT_NAME":
            parts.append(_sources(name, function.__globals__))
    return [*parts, *_with_attributes(reached, sorted(attributes))]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _with_attributes(values: list[Any], names: list[str]) -> list[Any]:
    """`values`, and what the user's modules among them have under those names: `config.SCALE`."""
    found, opened = list(values), set()
    for value in found:  # It grows as it is read.
        if isinstance(value, ModuleType) and value not in opened and _is_own(value):
            opened.add(value)
            found += [vars(value)[name] for name in names if name in vars(value)]
    return found


def _sources(module: str, namespace: Mapping[str, Any]) -> list[bytes]:
    """The user's files that an import within a function may run. They need not be loaded yet."""
    spec = find_spec(module.partition(".")[0]) if module else None
    spec = spec or find_spec(namespace["__package__"].partition(".")[0])  # A relative import.
    if spec is None or spec.origin in ("built-in", "frozen") or _is_library(spec.origin):
        return []
    folders = spec.submodule_search_locations or ()
    files = [file for folder in folders for file in sorted(Path(folder).rglob("*.py"))]
    return [file.read_bytes() for file in files or [Path(str(spec.origin))]]


def _class_parts(kind: type) -> list[Any]:
    module = sys.modules.get(kind.__module__)
    if module is not None and not _is_own(module):
        return [kind.__module__, kind.__qualname__]
    members = {}
    for name, member in vars(kind).items():
        is_bookkeeping = name.startswith(("__", "_abc_")) and not callable(member)
        if not is_bookkeeping:
            members[name] = member
    return [kind.__qualname__, kind.__bases__, members]


def _pickled_parts(value: Any) -> list[Any]:
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # It goes by its name, as a builtin or a cached function does.
        return [reduced, getattr(value, "__module__", None), getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _is_own(module: ModuleType) -> bool:
    is_standard = module.__name__.partition(".")[0] in sys.builtin_module_names
    return not is_standard and not _is_library(getattr(module, "__file__", None))


def _is_library(file: str | None) -> bool:
    """Code without a file, such as a notebook's, is the user's."""
    if file is None:
        return False
    path = Path(file)
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return is_installed or any(map(path.is_relative_to, _LIBRARIES))
