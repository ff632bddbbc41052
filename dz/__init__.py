"""Turn files that do not fit in memory into shuffled training batches, through Dask and Zarr."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from dz.core.garbage import without_garbage_collection
from dz.errors import (
    ArgumentError,
    CorruptStoreError,
    DzError,
    DzWarning,
    IncompleteStoreError,
    SourceError,
    StepError,
    StoreError,
    UnknownColumnError,
    UnknownNameError,
)
from dz.moved import MovedModuleFinder
from dz.version import __version__ as __version__

if TYPE_CHECKING:
    from dz.api.arrays import read_hdf5, read_npy, read_npz, read_pickle, read_zarr
    from dz.api.csv import detect_csv, read_csv
    from dz.api.dataset import Dataset, Mix, mix
    from dz.api.images import read_images
    from dz.api.json_lines import read_json
    from dz.api.kernels import compile_kernels
    from dz.api.pipeline import Pipeline
    from dz.api.read import from_dask, from_numpy, from_pandas, read_files, read_parquet, zip
    from dz.api.store import Store, open
    from dz.core.head import Head
    from dz.core.ragged import Ragged
    from dz.core.schema import Field
    from dz.loader.loader import Loader
    from dz.loader.stats import Stats
    from dz.plan.estimate import Plan
    from dz.plan.stages import Stage, StageKind
    from dz.sources.csv.detection import Detection
    from dz.steps.selectors import Selector, Stack, categorical, codes, features, matching, numeric, stack, temporal
    from dz.steps.serving import Preprocessor

sys.meta_path.append(MovedModuleFinder())

# Each name is imported on first use, so that `import dz` and `dz --help` do not wait for NumPy.
_HOMES = {
    "dz.api.csv": "detect_csv read_csv",
    "dz.api.json_lines": "read_json",
    "dz.api.dataset": "Dataset Mix mix",
    "dz.api.images": "read_images",
    "dz.api.kernels": "compile_kernels",
    "dz.api.pipeline": "Pipeline",
    "dz.api.arrays": "read_hdf5 read_npy read_npz read_pickle read_zarr",
    "dz.api.read": "from_dask from_numpy from_pandas read_files read_parquet zip",
    "dz.api.store": "Store open",
    "dz.core.ragged": "Ragged",
    "dz.core.head": "Head",
    "dz.core.schema": "Field",
    "dz.loader.loader": "Loader",
    "dz.loader.stats": "Stats",
    "dz.plan.estimate": "Plan",
    "dz.plan.stages": "Stage StageKind",
    "dz.sources.csv.detection": "Detection",
    "dz.steps.selectors": "Selector Stack categorical codes features matching numeric stack temporal",
    "dz.steps.serving": "Preprocessor",
}

__all__ = [
    "ArgumentError",
    "CorruptStoreError",
    "Dataset",
    "Detection",
    "DzError",
    "DzWarning",
    "Field",
    "Head",
    "IncompleteStoreError",
    "Loader",
    "Mix",
    "Pipeline",
    "Plan",
    "Preprocessor",
    "Ragged",
    "Selector",
    "SourceError",
    "Stack",
    "Stage",
    "StageKind",
    "Stats",
    "StepError",
    "Store",
    "StoreError",
    "UnknownColumnError",
    "UnknownNameError",
    "categorical",
    "codes",
    "compile_kernels",
    "detect_csv",
    "features",
    "from_dask",
    "from_numpy",
    "from_pandas",
    "matching",
    "mix",
    "numeric",
    "open",
    "read_csv",
    "read_files",
    "read_hdf5",
    "read_images",
    "read_json",
    "read_npy",
    "read_npz",
    "read_parquet",
    "read_pickle",
    "read_zarr",
    "stack",
    "temporal",
    "zip",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names.split():
                with without_garbage_collection():
                    globals()[name] = value = getattr(importlib.import_module(module), name)
                return value
        raise AttributeError(f"module 'dz' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
