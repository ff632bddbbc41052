"""Prints pip constraints that hold each dependency of dz to the lowest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirement in [*project["dependencies"], *project["optional-dependencies"]["test"]]:
    if bound := re.match(r"([\w-]+)>=([\d.]+)", requirement):
        print("==".join(bound.groups()))
