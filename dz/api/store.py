"""`dz.open`, and the `Store` that it returns."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dz.api.dataset import Dataset
from dz.core.display import Shown, field_rows
from dz.core.schema import Schema
from dz.core.units import format_bytes
from dz.errors import ArgumentError, UnknownNameError, listed, quoted, suggest
from dz.steps.calls import Call
from dz.steps.program import Program
from dz.steps.serving import Preprocessor
from dz.storage import Location, PathLike, StorageOptions
from dz.store import tails
from dz.store.array import StoredArray
from dz.store.manifest import Manifest, read_manifest, verify_group


def open(path: PathLike, *, storage_options: StorageOptions = None) -> "Store":
    """Open a store, by one request.

    Raises
    ------
    IncompleteStoreError
        If its build has not finished.
    StoreError
        If there is no dz store, or one of a newer format.
    """
    location = Location.of(path, storage_options)
    return Store(location, read_manifest(location))


class Store(Shown, Mapping[str, Dataset]):
    """A mapping from each split's name to its `Dataset`. It keeps the rows that it had when it was opened."""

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
        if split not in self._datasets:
            if split not in list(self):
                raise UnknownNameError(f"{self.location} has no split {quoted(split)}. {suggest(split, self)}")
            self._datasets[split] = Dataset.of_store(self.location, self.manifest, split)
        return self._datasets[split]

    @property
    def path(self) -> str:
        return self.location.public_url

    @property
    def fields(self) -> Schema:
        """The fields, which every split has."""
        return dict(self.manifest.fields)

    @property
    def nbytes(self) -> int:
        """The size of all shards."""
        return sum(array.nbytes for split in self.manifest.splits for array in split.arrays)

    @property
    def skipped(self) -> list[dict[str, Any]]:
        """What `on_error="skip"` left out: for each row or file, its `file`, the `reason`, and a row's `line`."""
        return [dict(entry) for entry in self.manifest.skipped]

    def verify(self) -> None:
        """Read every byte of every shard, and raise `CorruptStoreError` at the first that is not as it was written."""
        layout = self.manifest.layout
        with ThreadPoolExecutor(4 if self.location.is_local else 16) as pool:
            for split in self.manifest.splits:
                arrays = [StoredArray(self.location, layout, split, index) for index in range(len(layout.arrays))]
                shards = layout.shards(split.rows)
                for start in range(0, shards, 64):
                    jobs = [(array, shard) for array in arrays for shard in range(start, min(start + 64, shards))]
                    list(pool.map(lambda job: job[0].verify_shard(job[1]), jobs))
                list(pool.map(StoredArray.verify_metadata, arrays))
                verify_group(self.location / split.path)
        for tail in self.manifest.tails or ():
            tails.verify(self.location, tail)

    def preprocessor(self, functions: Mapping[str, Callable[..., Any]] | None = None) -> Preprocessor:
        """The fitted steps, for new rows. It reads none of the store's data.

        Parameters
        ----------
        functions
            The functions of `map` and `flat_map` steps, by the steps' names, since a store holds no code.
        """
        program = Program.from_json(self.manifest.program, functions)
        names = [op.function.name for op in program.ops if isinstance(op, Call)]
        if unknown := [name for name in functions or () if name not in names]:
            raise ArgumentError(f"No step of {self.location} is called {listed(unknown)}. {suggest(unknown[0], names)}")
        return Preprocessor(program, self.fields)

    def summary(self) -> tuple[str, list[tuple[str, str]]]:
        kind = "compact, " if self.manifest.recipe["compact"] else ""
        return f"dz.Store {self.path} ({kind}{format_bytes(self.nbytes)})", [
            *((f"split {split.name}", f"{len(split):,} rows") for split in self.manifest.splits),
            *field_rows(self.manifest.fields),
            *[("skipped", f"{len(self.manifest.skipped):,}")] * bool(self.manifest.skipped),
        ]
