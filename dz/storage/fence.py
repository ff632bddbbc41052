"""Keeping the tasks of a build that has ended from writing over a later build's shards.

Dask cannot stop a running task, so one may outlive its client by any length of time.
"""

import uuid
from dataclasses import dataclass

from dz.errors import StoreError
from dz.storage.location import Location


@dataclass(frozen=True)
class Fence:
    """A small object that names the one run whose tasks may write. They pass `check` to `Location.put`."""

    location: Location
    run: bytes

    @staticmethod
    def move_to_new_run(location: Location) -> "Fence":
        """Shut out every earlier run. On a local disk, the caller then deletes the partial files that it finds."""
        fence = Fence(location, uuid.uuid4().hex.encode())
        location.put(fence.run, sync=False)
        return fence

    def check(self) -> None:
        """Raise unless this is still the run that may write."""
        try:
            is_current = self.location.read() == self.run
        except FileNotFoundError:
            is_current = False
        if not is_current:
            raise StoreError(
                f"Another writer took over, or {self.location} was deleted, so this build stopped. Run it again: it "
                "waits for the other writer and keeps what is finished."
            )
