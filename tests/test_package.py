"""The public names, and the names within the package."""

import ast
import importlib
import inspect
import re
from collections import Counter

import trajstore
from docs import make_api
from tests.test_docs import ROOT


def test_the_reference_is_that_of_the_docstrings():
    assert make_api.PAGE.read_text() == make_api.page(), "run `make docs`"


def public_things():
    for module in map(importlib.import_module, make_api.MODULES):
        for name in module.__all__ if module.__name__ != "trajstore.numpy" else ():
            if callable(thing := getattr(module, name)):
                yield name, thing
                yield from ((f"{name}.{label}", x) for label, x in make_api.members(thing))


def test_every_public_name_and_argument_is_explained():
    unexplained = set()
    for name, thing in public_things():
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        is_called = callable(thing) and not is_error and name not in make_api._NOT_CALLED
        explained = re.findall(r"\w+", " ".join(make_api.arguments(thing)))
        explained += re.findall(r"`\**(\w+)", inspect.getdoc(thing) or "")
        for argument in inspect.signature(thing).parameters if is_called else ():
            is_known = argument in ("self", "cls", *explained) or argument.startswith("_")
            if not is_known and "__" not in name:
                unexplained.add(f"{name}({argument})")
        if not thing.__doc__:
            unexplained.add(name)
    assert sorted(unexplained) == []


def test_no_two_files_share_a_name():
    names = Counter(file.name for file in (ROOT / "trajstore").rglob("*.py"))
    assert [name for name, count in names.items() if count > 1] == ["__init__.py"]


def test_no_two_classes_share_a_name_unless_an_adapter_exports_it():
    exported = {*trajstore.torch.__all__, *trajstore.sb3.__all__}
    names = Counter(
        node.name.lstrip("_")
        for file in (ROOT / "trajstore").rglob("*.py")
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef) and (node.name not in exported or "_train" in file.parts)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_every_exception_is_public():
    classes = [x for x in vars(trajstore.errors).values() if inspect.isclass(x)]
    raised = {x.__name__ for x in classes if issubclass(x, trajstore.Error)}
    assert raised == set(trajstore.errors.__all__) <= set(trajstore.__all__)
