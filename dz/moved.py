"""The modules and classes that released pickles name, and where they are now.

A class that can be inside a pickled dataset, loader or preprocessor keeps its attributes, or lists their old names
with `renaming_attributes`. To rename the class, rename its module too, and list the old module here: a module that
still exists is never looked up in this table.
"""

import importlib
import importlib.abc
import importlib.machinery
import types
from collections.abc import Callable, Sequence
from typing import Any

# Each old module, with the modules that now hold its names.
_MODULES: dict[str, tuple[str, ...]] = {
    "dz.build": (),
    "dz.build.derived": ("dz.execute.derived",),
    "dz.build.origin": ("dz.execute.origin",),
    "dz.build.plan": ("dz.plan.estimate",),
    "dz.loader.cursor": ("dz.loader.sampler.cursor",),
    "dz.loader.order": ("dz.loader.sampler.order", "dz.loader.sampler.grid"),
    "dz.loader.parts": ("dz.loader.mixing",),
    "dz.loader.passes": ("dz.loader.runner",),
    "dz.loader.schedule": ("dz.loader.sampler.schedule",),
    "dz.loader.shares": ("dz.loader.sampler.weights",),
    "dz.rows": ("dz.core.rows",),
    "dz.schema": ("dz.core.schema",),
    "dz.sources.settle": ("dz.sources.unify",),
    "dz.sources.zipped": ("dz.sources.views",),
    "dz.steps.expand": ("dz.steps.expressions",),
    "dz.steps.inverse": ("dz.steps.op", "dz.steps.scaling", "dz.steps.categories", "dz.steps.columns"),
    "dz.steps.kernels": ("dz.steps.scaling", "dz.steps.categories", "dz.steps.derived"),
    "dz.steps.ops": ("dz.steps.op", "dz.steps.splits", "dz.steps.random_splits", "dz.steps.shuffle", "dz.steps.window"),
    "dz.steps.order": ("dz.steps.splits", "dz.steps.random_splits", "dz.steps.shuffle", "dz.steps.window"),
    "dz.store.reader": ("dz.loader.reader",),
    "dz.table": ("dz.core.table", "dz.core.arrays"),
}
# For each old module, the classes that have another name now.
_NAMES: dict[str, dict[str, str]] = {
    "dz.build.derived": {"Augmented": "AugmentedRows", "Mapped": "MappedRows"},
    "dz.build.origin": {"Numbered": "NumberedRows"},
    "dz.loader.cursor": {"Progress": "EpochProgress"},
    "dz.loader.order": {"Order": "RowOrder", "Part": "Component", "_Stream": "_ComponentOrder"},
    "dz.loader.parts": {"Share": "WeightedRows"},
    "dz.loader.passes": {"Passes": "EpochRunner", "Sources": "ReaderSet"},
    "dz.loader.shares": {"Fork": "WeightTree"},
    "dz.sources.settle": {"Conformed": "CastRows"},
    "dz.sources.zipped": {"_Renamed": "RenamedRows"},
    "dz.steps.expand": {"Join": "Concatenation"},
    "dz.steps.inverse": {"Hottest": "Argmax", "Lost": "Irreversible"},
    "dz.steps.kernels": {
        "Bucket": "BucketizeOp",
        "Cast": "CastOp",
        "Conform": "ConformOp",
        "Cycles": "TimeFeaturesOp",
        "Encode": "EncodeOp",
        "Fill": "FillOp",
        "Hash": "HashOp",
        "Scale": "ScaleOp",
    },
    "dz.steps.ops": {
        "Permute": "ShuffleOp",
        "SplitAtValues": "SplitAtOp",
        "SplitByHash": "SplitOp",
        "Windows": "WindowOp",
    },
    "dz.table": {"Text": "DictionaryArray"},
}


def renaming_attributes(**new_names: str) -> Callable[[Any, dict[str, Any]], None]:
    """A `__setstate__` for a class whose attributes had other names, given as `old="new"`."""

    def set_state(instance: Any, state: dict[str, Any]) -> None:
        vars(instance).update({new_names.get(name, name): value for name, value in state.items()})

    return set_state


class MovedModuleFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes an old module when it is imported. `dz` puts one last on `sys.meta_path`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name in _MODULES else None

    def exec_module(self, module: types.ModuleType) -> None:
        def find(old_name: str) -> Any:
            if not old_name.startswith("__"):
                new_name = _NAMES.get(module.__name__, {}).get(old_name, old_name)
                for name in (new_name, old_name):
                    for home in map(importlib.import_module, _MODULES[module.__name__]):
                        if hasattr(home, name):
                            return getattr(home, name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {old_name!r}")

        vars(module)["__getattr__"] = find
