"""Prints each lower bound in pyproject.toml as a pin, for a file of constraints."""

import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
pins = {
    f"{requirement.name}=={bound.version}"
    for requirement in map(Requirement, requirements)
    for bound in requirement.specifier
    if bound.operator == ">="
}
print(*sorted(pins), sep="\n")
