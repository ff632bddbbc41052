"""`Loader`: a dataset's rows as batches, epoch after epoch."""

import contextlib
import importlib
import importlib.util
import logging
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal, TypedDict

from dz.core.arguments import check_int
from dz.core.hashing import digest
from dz.core.schema import Batch, Schema
from dz.core.units import parse_bytes
from dz.errors import ArgumentError, DzError, listed
from dz.loader import mixing
from dz.loader.adapters.trainers import find_consumer
from dz.loader.collate import MASK
from dz.loader.memory import default_threads
from dz.loader.mixing import Balance, WeightedRows
from dz.loader.options import BatchForm
from dz.loader.runner import EpochRunner, ReaderSet, Transform
from dz.loader.sampler.cursor import Cursor
from dz.loader.sampler.order import Component, RowOrder
from dz.loader.sampler.ranks import Ranks, RankUnknownError
from dz.loader.sampler.schedule import LAST_BATCH
from dz.loader.sampler.weights import whole_weights
from dz.loader.stats import Stats
from dz.moved import renaming_attributes
from dz.storage import Location, PathLike

_log = logging.getLogger(__name__)

Names = str | Sequence[str] | Mapping[str, str]


class MissingFrameworkError(DzError, ImportError):
    """An adapter's framework is not installed."""


class Options(TypedDict, total=False):
    """The keywords of `Loader`."""

    shuffle: bool
    seed: int
    fields: str | Sequence[str] | None
    last_batch: Literal["keep", "drop", "pad"]
    rank: int | None
    world_size: int | None
    virtual_ranks: int | None
    balance: Balance | None
    epoch_size: int | None
    bucket_by: str | None
    pad: Any
    pad_multiple: int
    sparse: str | Sequence[str] | None
    transform: Transform | None
    memory: int | str
    cache: PathLike | None
    cache_size: int | str | None
    threads: int | None


class Loader:
    """Batches of NumPy arrays that the caller owns. Made by `Dataset.loader` and `dz.mix(...).loader`.

    Each `iter` begins the next epoch. The order follows from the rows, `shuffle`, `seed`, the epoch, `balance`,
    `epoch_size` and `virtual_ranks` alone; with `bucket_by`, from the batch size and the ranks too.

    Parameters
    ----------
    batch_size
        Rows in a batch, for each rank.
    shuffle, seed
        Whether each epoch has an order of its own, and what decides it.
    fields
        The fields to read; by default all.
    last_batch
        `"keep"`: every row once, in shorter last batches. `"drop"`: only full batches. `"pad"`: full batches, filled
        up with zeros, and a bool field `mask` that marks the real rows.
    rank, world_size
        By default, as each epoch begins, those of the running `torch.distributed` or JAX job, or `RANK` and
        `WORLD_SIZE`.
    virtual_ranks
        Divide each step among so many ranks, of which each real one reads several. With any `world_size` that divides
        this, and the same `batch_size * world_size`, a step holds the same rows, with the same random transforms.
    balance
        A field whose classes are drawn equally often, or `(field, {class: weight})`.
    epoch_size
        The draws in an epoch, over all ranks; by default as many as there are rows.
    bucket_by
        A list field. Rows in which it has about the same length share a batch.
    pad, pad_multiple
        What fills short lists: one value, or `{field: value}`. Each such field is then dense, as long as the batch's
        longest list rounded up to `pad_multiple`, and has a bool field `<name>_mask`. Other lists are `dz.Ragged`.
    sparse
        One-hot or multi-hot fields to give as `scipy.sparse.csr_array`.
    transform
        `transform(batch, rng)` returns a batch. It runs in the loader's threads, and `rng` is the same on resume.
    memory
        The most that the loader holds, in bytes or as text.
    cache, cache_size
        A local folder that keeps what was fetched, and the most that it may hold.
    threads
        Threads that decode and transform; by default one for each core, up to eight.

    Examples
    --------
    >>> dataset = dz.from_numpy({"x": np.arange(6)}).dataset()
    >>> loader = dataset.loader(4, shuffle=True)
    >>> for epoch in range(2):
    ...     print(sorted(row for batch in loader for row in batch["x"].tolist()))
    [0, 1, 2, 3, 4, 5]
    [0, 1, 2, 3, 4, 5]
    """

    def __init__(
        self,
        shares: Sequence[WeightedRows],
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        fields: str | Sequence[str] | None = None,
        last_batch: Literal["keep", "drop", "pad"] = "keep",
        rank: int | None = None,
        world_size: int | None = None,
        virtual_ranks: int | None = None,
        balance: Balance | None = None,
        epoch_size: int | None = None,
        bucket_by: str | None = None,
        pad: Any = None,
        pad_multiple: int = 1,
        sparse: str | Sequence[str] | None = None,
        transform: Transform | None = None,
        memory: int | str = "512MB",
        cache: PathLike | None = None,
        cache_size: int | str | None = None,
        threads: int | None = None,
    ) -> None:
        self.batch_size, seed = check_int(batch_size, "batch_size", 1), check_int(seed, "seed")
        ranks = Ranks(rank, world_size, virtual_ranks, self.batch_size, last_batch)
        epoch_size = None if epoch_size is None else check_int(epoch_size, "epoch_size", 1)
        threads = default_threads() if threads is None else check_int(threads, "threads", 1)
        schema, memory = mixing.common_fields(shares, fields), parse_bytes(memory, "memory")
        _check(schema, shuffle, last_batch, transform)
        form = BatchForm.of(schema, pad, pad_multiple, sparse, transform is not None)
        if cache is None and cache_size is not None:
            raise ArgumentError("cache_size limits a cache, and there is none. Pass a folder as cache=.")
        if epoch_size and not shares[0].rows:
            raise ArgumentError(f"epoch_size={epoch_size:,}, but the dataset has no rows to draw.")

        # Datasets of the same rows share a reader, so that one decoding serves them all.
        readers = {dataset.reader.content_key: dataset.reader for dataset in shares}
        datasets = [dataset._replace(reader=readers[dataset.reader.content_key]) for dataset in shares]
        sources = ReaderSet(
            list(readers.values()),
            None if cache is None else Location.of(cache).url,
            None if cache_size is None else parse_bytes(cache_size, "cache_size"),
        )
        drawn = datasets if balance is None else mixing.balanced(datasets, balance, sources.chunk_source)
        keys = None
        if bucket_by is not None:
            keys = mixing.row_lengths(datasets, sources.readers, bucket_by, sources.chunk_source)
        grids = [reader.grid().divided(ranks.virtual_ranks or 1) for reader in sources.readers]
        order = RowOrder(grids, _components(drawn, sources), shuffle=bool(shuffle), seed=seed, epoch_size=epoch_size)

        balanced_field = balance[0] if isinstance(balance, tuple | list) else balance
        weights = [component.weight for component in order.components]
        draws = [balanced_field, weights, order.sizes, order.epoch_size]
        if (ranks.virtual_ranks or 1) > 1:
            draws.append(ranks.virtual_ranks)
        if keys is not None:
            draws.append(bucket_by)
        identity = {
            "data": digest([dataset.identity() for dataset in datasets]),
            "seed": seed,
            "shuffle": bool(shuffle),
            "draws": digest(draws),
        }
        # Without a shuffle, and with every row once, all epochs are alike, so ranks cannot fall out of step.
        epochs_differ = bool(shuffle) or len(drawn) > 1 or order.epoch_size != order.sizes[0]
        self._cursor = Cursor(identity, order.epoch_size, ranks, epochs_differ)
        self._runner = EpochRunner(sources, order, self._cursor, schema, transform, memory, threads, form, keys)
        # What can be known to fail does so now. A loader that needs a job to tell its share waits for that.
        with contextlib.suppress(RankUnknownError):
            len(self)
            _, budget = self._runner.prepare(list(schema), (), ranks.share())
            _log.info("%r has shuffle buffers of %d rows, and %s", self, order.buffer_rows, budget)

    __setstate__ = renaming_attributes(_passes="_runner")

    def __len__(self) -> int:
        """The batches in a whole epoch, the same on every rank."""
        return len(self._runner)

    def __iter__(self) -> Generator[Batch]:
        return self._runner.epoch(list(self._runner.fields), _unchanged, consumer=find_consumer(self))

    def __repr__(self) -> str:
        order = "shuffled" if self._runner.order.shuffle else "in order"
        try:
            count = f"{len(self):,} batches"
            ranks = f", rank {self.rank} of {self.world_size}" if self.world_size > 1 else ""
        except RankUnknownError:
            count, ranks = "batches", ", for a job that has yet to start"
        return f"<Loader: {count} of {self.batch_size:,}, {order}{ranks}; {listed(self._runner.fields)}>"

    @property
    def rank(self) -> int:
        """The number of this process: as given, or as the job that is running now says.

        Examples
        --------
        >>> dz.from_numpy({"x": np.arange(6)}).dataset().loader(2).rank
        0
        """
        return self._runner.ranks.place().rank

    @property
    def world_size(self) -> int:
        """The processes that share an epoch: as given, or as the job that is running now says.

        Examples
        --------
        >>> dz.from_numpy({"x": np.arange(6)}).dataset().loader(2, rank=0, world_size=3).world_size
        3
        """
        return self._runner.ranks.place().world_size

    @property
    def epoch(self) -> int:
        """The epoch that a loop should go on with: the one under way, or else the next.

        Examples
        --------
        >>> loader = dz.from_numpy({"x": np.arange(6)}).dataset().loader(2, shuffle=True)
        >>> _ = list(loader)
        >>> loader.epoch
        1
        """
        upcoming, progress = self._cursor.upcoming(), self._cursor.progress
        return upcoming.epoch if self._cursor.pending or progress.ended else progress.start.epoch

    @property
    def stats(self) -> Stats:
        """Rows, bytes, requests, cache hits and seconds so far.

        Examples
        --------
        >>> loader = dz.from_numpy({"x": np.arange(6)}).dataset().loader(2, shuffle=True)
        >>> _ = list(loader)
        >>> loader.stats.batches
        3
        """
        return self._runner.sources.meter.snapshot()

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter` begin this epoch. A state of the same epoch that was just loaded stays in force.

        Examples
        --------
        >>> loader = dz.from_numpy({"x": np.arange(6)}).dataset().loader(2, shuffle=True)
        >>> first = [batch["x"].tolist() for batch in loader]
        >>> loader.set_epoch(0)
        >>> [batch["x"].tolist() for batch in loader] == first
        True
        """
        self._cursor.set_epoch(check_int(epoch, "epoch", 0))

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """Where the loader stands, as small JSON. One rank's state serves all.

        Parameters
        ----------
        batches
            How many batches of this epoch were used, from its start. Pass it where a framework reads ahead; by
            default all that were handed out count.

        Examples
        --------
        >>> loader = dz.from_numpy({"x": np.arange(6)}).dataset().loader(2, shuffle=True)
        >>> _ = next(iter(loader))
        >>> import json
        >>> len(json.dumps(loader.state_dict())) < 300
        True
        """
        return self._cursor.dump(self._cursor.position(None if batches is None else check_int(batches, "batches", 0)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` give the rest of the saved epoch, even with another batch size or world size.

        Raises
        ------
        ArgumentError
            If the state was saved with other rows, another seed, or other weights.

        Examples
        --------
        >>> dataset = dz.from_numpy({"x": np.arange(6)}).dataset()
        >>> loader, resumed = dataset.loader(2), dataset.loader(3)
        >>> _ = next(iter(loader))
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [batch["x"].tolist() for batch in resumed]
        [[2, 3, 4], [5]]
        """
        position = self._cursor.parse(state)
        _log.info("Resuming epoch %d after %d batches", position.epoch, position.steps)
        self._cursor.move(position)

    def torch(self, *fields: str, device: Any = None) -> Any:
        """A PyTorch `IterableDataset` of batches: tuples of these fields, or dicts if none is named.

        It needs no `DataLoader`; in one, pass `batch_size=None`. With `device`, batches arrive there, and the fields
        of a compact store are expanded there.

        Examples
        --------
        >>> rows = {"x": np.ones((6, 3), "float32"), "y": np.arange(6, dtype="int32")}
        >>> loader = dz.from_numpy(rows).dataset().loader(4)
        >>> [tuple(x.shape) for x, y in loader.torch("x", "y")]
        [(4, 3), (2, 3)]
        """
        return _adapter("torch").TorchBatches(self._runner, fields, device)

    def tensorflow(
        self, *fields: str, device: Any = None, shapes: Mapping[str, Sequence[int | None]] | None = None
    ) -> Any:
        """A `tf.data.Dataset` of batches: tuples of these fields, or dicts if none is named.

        Parameters
        ----------
        device
            A TensorFlow device, such as `"/GPU:0"`, to prefetch batches to.
        shapes
            The shape of a row of some fields, with `None` for an axis whose length varies. It is for a transform
            whose shapes vary too seldom for a few batches to show it.

        Examples
        --------
        >>> rows = {"x": np.ones((6, 3), "float32"), "y": np.arange(6, dtype="int32")}
        >>> loader = dz.from_numpy(rows).dataset().loader(4)
        >>> [tuple(x.shape) for x, y in loader.tensorflow("x", "y")]
        [(4, 3), (2, 3)]
        """
        return _adapter("tensorflow").dataset(self._runner, fields, device, shapes)

    def jax(self, *fields: str, sharding: Any = None, device: Any = None) -> Any:
        """An iterable of batches of JAX arrays: tuples of these fields, or dicts if none is named.

        With `sharding` or `device`, batches arrive there, and the fields of a compact store are expanded there.

        Examples
        --------
        >>> rows = {"x": np.ones((6, 3), "float32"), "y": np.arange(6, dtype="int32")}
        >>> loader = dz.from_numpy(rows).dataset().loader(4)
        >>> [x.shape for x, y in loader.jax("x", "y")]
        [(4, 3), (2, 3)]
        """
        return _adapter("jax").JaxBatches(self._runner, fields, sharding, device)

    def keras(self, x: Names, y: Names | None = None, sample_weight: Names | None = None) -> Any:
        """What Keras's `fit`, `evaluate` and `predict` take. Each argument is a field, or a tuple or dict of them.

        Examples
        --------
        >>> rows = {"x": np.ones((6, 3), "float32"), "y": np.arange(6, dtype="int32")}
        >>> loader = dz.from_numpy(rows).dataset().loader(4)
        >>> x, y = loader.keras("x", "y")[0]
        >>> x.shape, y.tolist()
        ((4, 3), [0, 1, 2, 3])
        """
        return _adapter("keras").KerasBatches(self._runner, x, y, sample_weight)


def _components(drawn: Sequence[WeightedRows], sources: ReaderSet) -> list[Component]:
    identities = list(dict.fromkeys(reader.identity for reader in sources.readers))
    return [
        Component(sources.readers.index(reader), members, weight, salt=identities.index(reader.identity))
        for (reader, members, _), weight in zip(drawn, whole_weights([each.weight for each in drawn]), strict=True)
    ]


def _check(schema: Schema, shuffle: object, last_batch: object, transform: object) -> None:
    if shuffle not in (True, False):
        raise ArgumentError(f"shuffle: expected True or False, found {shuffle!r}. A seed goes in seed=.")
    if last_batch not in LAST_BATCH:
        raise ArgumentError(f"last_batch: expected one of {listed(LAST_BATCH)}, found {last_batch!r}.")
    if last_batch == "pad" and MASK in schema:
        raise ArgumentError(
            f'last_batch="pad" adds a field "{MASK}", and the dataset has one. Leave that out with fields=, or give it '
            "another name in select."
        )
    if transform is not None and not callable(transform):
        raise ArgumentError(f"transform: expected a function of (batch, rng), found {transform!r}.")


def _unchanged(batch: Batch) -> Batch:
    return batch


def _adapter(framework: str) -> Any:
    if importlib.util.find_spec(framework) is None:
        raise MissingFrameworkError(
            f'loader.{framework} needs {framework}, which is not installed. Install the extra "{framework}": in dz\'s '
            f'checkout, pip install ".[{framework}]".'
        )
    return importlib.import_module(f"dz.loader.adapters.{framework}")
