"""Where and how `dz build` and `dz apply` write."""

import os
from dataclasses import dataclass

import click

import dz
from dz.cli import calls, failures
from dz.cli.cluster import client_for
from dz.storage import Location, StorageOptions


@dataclass(frozen=True)
class WriteOptions:
    """The path of the store to write, and the options under "Writing"."""

    store: str
    dry_run: bool
    append: bool
    overwrite: bool
    compact: bool
    workers: int | None
    scheduler: str | None
    memory: str | None
    scratch: str | None
    progress: bool | None

    def __post_init__(self) -> None:
        if self.append and self.overwrite:
            raise click.UsageError("Pass --append or --overwrite, not both.")
        if self.workers is not None and self.scheduler is not None:
            raise click.UsageError("Pass --workers or --scheduler, not both.")

    def write(self, storage_options: StorageOptions) -> calls.PythonCall:
        """The call of `Pipeline.write`."""
        remote = "://" in self.store or "://" in (self.scratch or "")
        return calls.call(
            "write",
            calls.path(self.store, "STORE_URL"),
            mode="append" if self.append else "overwrite" if self.overwrite else None,
            compact=self.compact or None,
            memory=self.memory,
            scratch=self.scratch and calls.path(self.scratch, "SCRATCH_URL"),
            storage_options=calls.storage(storage_options) if remote else None,
        )

    def base(self, storage_options: StorageOptions) -> "dz.Store | None":
        """The store that is being appended to, if there is one."""
        try:
            return dz.open(self.store, storage_options=storage_options) if self.append else None
        except dz.StoreError:
            return None  # Unless there is simply no store yet, `write` meets this again, and reports it.

    def run(self, pipeline: "dz.Pipeline", storage_options: StorageOptions) -> object:
        """Build the store and return it; in a dry run, the plan."""
        if self.dry_run:
            return pipeline.plan(memory=self.memory) if self.memory else pipeline.plan()
        click.get_current_context().meta[failures.RESUMES] = True
        with client_for(self.workers, self.scheduler) as client:
            return self.write(storage_options).on(pipeline, client=client, progress=self.progress)


def lies_within(path: str, store: "dz.Store") -> bool:
    """Whether a path is the store's own or lies inside it, by whatever link it is reached."""
    inner, outer = (
        os.path.realpath(location.url) if location.is_local else location.public_url
        for location in (Location.of(path), store.location)
    )
    return f"{inner}/".startswith(f"{outer}/")
