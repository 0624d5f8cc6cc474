"""Writes `api.md` from the docstrings: `make docs`. A test fails if the page is out of date."""

import ast
import dataclasses
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
ADAPTERS = ("torch", "numpy", "lerobot", "gym", "torchrl", "sb3")
MODULES = ["trajstore", *(f"trajstore.{name}" for name in ADAPTERS)]
INTRODUCTION = """\
# API reference

These are all the public names. `make docs` writes this page from the docstrings.
"""

_NOT_CALLED = {"Store", "View", "Writer", "Stream", "Column", "Problem", "ImportPlan"}
"""Classes whose constructors are private: users only receive their instances."""
_FIRST = ["View", "Store", "Episode", "SliceDataset", "SliceSampler"]
_PROTOCOLS = {"__arrow_c_stream__", "__call__", "__getitem__", "__iter__", "__len__", "__or__"}
_ARGUMENT = re.compile(r"^    (\**\w+(?:, \w+)*): (.*(?:\n        .*)*)", re.MULTILINE)


def page() -> str:
    parts, seen = [INTRODUCTION], dict[Any, str]()
    for module in map(import_module, MODULES):
        parts.append(f"## `{module.__name__}`\n\n{_prose(module)}")
        things = {name: getattr(module, name) for name in module.__all__}
        for name in sorted(things, key=lambda name: _rank(name, things[name])):
            parts += _entry(f"{module.__name__}.{name}", things[name], seen)
    return "\n".join(parts)


def _rank(name: str, thing: Any) -> tuple[bool, bool, int]:
    """The sort key of an entry: functions, then classes with `_FIRST` leading, then errors."""
    is_class = inspect.isclass(thing)
    is_error = is_class and issubclass(thing, Exception)
    return is_error, is_class, [*_FIRST, name].index(name)


def _entry(name: str, thing: Any, seen: dict[Any, str]) -> Iterator[str]:
    """The paragraphs about one public name.

    `seen` maps each method to the name under which it was first described, so none is repeated.
    """
    if not callable(thing):
        return  # A constant, which its module's docstring explains.
    yield f"### `{name}`\n"
    twin = name.replace(".numpy.", ".torch.")
    if twin != name:
        yield f"As `{twin}`, with NumPy arrays.\n"
        return
    is_called = name.rpartition(".")[2] not in _NOT_CALLED
    if is_called and not (inspect.isclass(thing) and issubclass(thing, Exception)):
        yield f"```text\n{name}{_signature(thing)}\n```\n"
    yield _description(thing)
    if inspect.isclass(thing) and issubclass(thing, Exception):
        builtin = next(base for base in thing.__mro__ if base.__module__ == "builtins")
        if builtin is not Exception:
            yield f"It is also Python's `{builtin.__name__}`.\n"
    if not is_called and dataclasses.is_dataclass(thing):
        yield _table("field", _fields(thing))
    for label, member in members(thing) if inspect.isclass(thing) else ():
        own = f"{name.rpartition('.')[2]}.{label}"
        if seen.setdefault(member, own) == own:
            call = _signature(member) if inspect.isfunction(member) else ""
            yield f"#### `{own}{call}`\n\n{_description(member)}"
    inherited = {seen[x].partition(".")[0] for _, x in members(thing)} - {name.rpartition(".")[2]}
    for base in sorted(inherited):
        shared = [f"`{label}`" for label, x in members(thing) if seen[x].startswith(f"{base}.")]
        yield f"It also has these of `{base}`: {', '.join(shared)}.\n"


def members(thing: Any) -> list[tuple[str, Any]]:
    """The public methods and properties that trajstore gives a class."""
    found = {}
    for base in reversed(thing.__mro__) if inspect.isclass(thing) else ():
        for label, member in vars(base).items() if base.__module__.startswith("trajstore") else ():
            member = getattr(member, "__func__", member)
            is_public = not label.startswith("_") or (label in _PROTOCOLS and member.__doc__)
            is_listed = inspect.isfunction(member) or isinstance(member, property | cached_property)
            if is_public and is_listed and (member.__doc__ or label not in found):
                found[label] = member
    return list(found.items())


def _signature(thing: Any) -> str:
    signature = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)
    given = [x for x in signature.parameters.values() if x.name not in ("self", "cls")]
    bare = [parameter.replace(annotation=parameter.empty) for parameter in given]
    return str(inspect.Signature(bare))


def arguments(thing: Any) -> dict[str, str]:
    """The descriptions in a docstring's `Args:`. A key may list several arguments."""
    listed = (inspect.getdoc(thing) or "").partition("Args:\n")[2]
    return {names: " ".join(text.split()) for names, text in _ARGUMENT.findall(listed)}


def _prose(thing: Any) -> str:
    text = inspect.cleandoc(thing.__doc__ or "").partition("Args:\n")[0].strip()
    return f"{text}\n" if text else ""


def _description(thing: Any) -> str:
    listed = arguments(thing)
    return _prose(thing) + ("\n" + _table("argument", listed) if listed else "")


def _fields(thing: Any) -> dict[str, str]:
    """The string that follows each field of a class in its source."""
    [definition] = ast.parse(inspect.getsource(thing)).body
    return {
        field.target.id: text.value.value
        for field, text in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _table(heading: str, meanings: dict[str, str]) -> str:
    rows = [
        f"| `{names.replace(', ', '`, `')}` | {text.replace('|', chr(92) + '|')} |\n"
        for names, text in meanings.items()
    ]
    return "".join([f"| {heading} | meaning |\n|---|---|\n", *rows])


if __name__ == "__main__":
    PAGE.write_text(page())
