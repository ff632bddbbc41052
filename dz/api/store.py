"""`dz.open`, and the `Store` that it returns."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dz.api.dataset import Dataset
from dz.api.wrong_calls import LeadsToLoader
from dz.core.display import Shown, field_rows
from dz.core.schema import Schema
from dz.core.units import format_bytes
from dz.errors import ArgumentError, UnknownNameError, listed, quoted, suggest, warn
from dz.steps.identity import identify, is_unknown
from dz.steps.serving import Preprocessor
from dz.storage import Location, PathLike, StorageOptions
from dz.store.manifest import Manifest, read_manifest
from dz.store.verify import verify


def open(path: PathLike, *, storage_options: StorageOptions = None) -> "Store":
    """Open a store, by one request.

    Parameters
    ----------
    path
        A folder on disk or in a bucket.
    storage_options
        Passed to the fsspec filesystem.

    Returns
    -------
    Store
        Its splits, by name.

    Raises
    ------
    IncompleteStoreError
        If its build has not finished.
    StoreError
        If there is no dz store, or one of a newer format.

    Examples
    --------
    >>> _ = dz.from_numpy({"x": np.arange(3)}).write("x.zarr")
    >>> dz.open("x.zarr")["train"][:]
    {'x': array([0, 1, 2])}
    """
    location = Location.of(path, storage_options)
    return Store(location, read_manifest(location))


class Store(Shown, LeadsToLoader, Mapping[str, Dataset]):
    """A mapping from each split's name to its `Dataset`. It keeps the rows that it had when it was opened.

    Examples
    --------
    >>> store = dz.from_numpy({"x": np.arange(10)}).split_at("x", {"val": 8}).write("x.zarr")
    >>> {name: len(dataset) for name, dataset in store.items()}
    {'train': 8, 'val': 2}
    """

    _way_to_loader = 'store["train"].loader(batch_size)'
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, location: Location, manifest: Manifest) -> None:
        self.location, self.manifest = location, manifest
        self._datasets: dict[str, Dataset] = {}

    def __iter__(self) -> Iterator[str]:
        return (split.name for split in self.manifest.splits)

    def __len__(self) -> int:
        return len(self.manifest.splits)

    def __getitem__(self, split: str) -> Dataset:
        if split not in list(self):
            raise UnknownNameError(f"{self.location} has no split {quoted(split)}. {suggest(split, self)}")
        if split not in self._datasets:
            self._datasets[split] = Dataset.of_store(self.location, self.manifest, split)
        return self._datasets[split]

    @property
    def path(self) -> str:
        """Where it lies, with no password or signature."""
        return self.location.public_url

    @property
    def fields(self) -> Schema:
        """The `Field` of each name that a batch has, in every split."""
        return dict(self.manifest.fields)

    @property
    def nbytes(self) -> int:
        """The size of all shards."""
        return sum(array.nbytes for split in self.manifest.splits for array in split.arrays)

    @property
    def skipped(self) -> list[dict[str, Any]]:
        """What `on_error="skip"` left out: for each row or file, its `file`, the `reason`, and any `line` or `row`."""
        return [dict(entry) for entry in self.manifest.skipped]

    def verify(self) -> None:
        """Read every byte of the store, and check it.

        Raises
        ------
        CorruptStoreError
            At the first shard, side array or document that is not as it was written.

        Examples
        --------
        >>> dz.from_numpy({"x": np.arange(3)}).write("x.zarr").verify()
        """
        verify(self.location, self.manifest)

    def preprocessor(self, functions: Mapping[str, Any] | None = None) -> Preprocessor:
        """The fitted steps, for new rows. It reads none of the store's shards.

        Parameters
        ----------
        functions
            The functions of `map` and `flat_map` steps and the objects of `fit_map`, by the steps' names, since a store
            holds no code.

        Returns
        -------
        Preprocessor
            Call it with a batch, a DataFrame or one row.

        Examples
        --------
        >>> store = dz.from_numpy({"city": ["Oslo", "Rome"]}).encode("city").write("cities.zarr")
        >>> store.preprocessor()({"city": "Rome"})
        {'city': array([1])}
        """
        functions = {} if functions is None else functions
        if not isinstance(functions, Mapping) or not all(map(_can_be_called, functions.values())):
            raise ArgumentError(f'functions: expected functions by name, as in {{"clean": clean}}, not {functions!r}.')
        manifest = Manifest(self.location, self.manifest.document, in_memory=True)
        program = manifest.fitted_program(functions)
        names = [function.name for function in program.functions]
        if unknown := [name for name in functions if name not in names]:
            raise ArgumentError(f"No step of {self.location} is called {listed(unknown)}. {suggest(unknown[0], names)}")
        self._warn_of_other_functions(functions)
        return Preprocessor(program, manifest.fields, manifest.value_formats())

    def _warn_of_other_functions(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        """A step with a `version` has no record of its code."""
        built_with = {step.get("name"): str(step["code"]) for step in self.manifest.recipe["steps"] if "code" in step}
        for name, function in functions.items():
            code = built_with.get(repr(name))
            if code and not is_unknown(code) and identify(function) != code:
                warn(
                    f"The function {quoted(name)} is not the one that {self.location} was built with: its code, a "
                    "value that it uses, or the version of Python or of a package differs. Pass the same one; or, to "
                    "vouch for it yourself, build with version= in its step."
                )

    def summary(self) -> tuple[str, list[tuple[str, str]]]:
        manifest = self.manifest
        kind = "compact, " if manifest.recipe["compact"] else ""
        rows = [(f"split {split.name}", f"{len(split):,} rows") for split in manifest.splits]
        rows += field_rows(manifest.fields)
        if manifest.skipped:
            rows.append(("skipped", f"{len(manifest.skipped):,}"))
        return f"dz.Store {self.path} ({kind}{format_bytes(self.nbytes)})", rows


def _can_be_called(function: Any) -> bool:
    """Whether it is a function, or an object for `fit_map`."""
    return callable(function) or callable(getattr(function, "transform", None))
