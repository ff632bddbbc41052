"""The `pipeline` that a user's Python file defines."""

import os
import runpy
import sys
import traceback

from dz.api.pipeline import Pipeline
from dz.errors import ArgumentError, DzError, listed, printable


def load(path: str) -> Pipeline:
    """Run the file as a module that is not `__main__`, so that its own `write` is left out."""
    shown, path = printable(path), os.path.abspath(path)
    if not os.path.isfile(path):
        raise ArgumentError(f"There is no file {shown}. Check the path.")
    # As `python FILE` does, so that it can import its neighbours. A LocalCluster's workers inherit the path.
    sys.path.insert(0, os.path.dirname(path))
    try:
        names = runpy.run_path(path, run_name="__pipeline__")
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        place = f"{shown}, line {lines[-1]}" if lines else shown
        kind = "" if isinstance(error, DzError) else f"{type(error).__name__}: "
        raise DzError(f"{place}: {kind}{error}", hint=error.hint if isinstance(error, DzError) else None) from error
    found = names.get("pipeline")
    if isinstance(found, Pipeline):
        return found
    if "pipeline" in names:
        raise ArgumentError(
            f"In {shown}, `pipeline` is a {type(found).__name__}. It must be a dz.Pipeline: a source and its steps, "
            "without write."
        )
    others = [name for name, value in names.items() if isinstance(value, Pipeline)]
    advice = f"Rename one of {listed(others)}." if others else 'Add one, such as pipeline = dz.read_csv("data.csv").'
    raise ArgumentError(f"{shown} defines no variable `pipeline`. {advice}")
