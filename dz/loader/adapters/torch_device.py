"""How PyTorch's batches get to a device, and how packed fields are expanded there."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from dz.core.ragged import Ragged
from dz.core.schema import Array
from dz.errors import ArgumentError
from dz.loader import buffers
from dz.loader.adapters.common import PREFETCH_BATCHES, prefetch
from dz.loader.collate import packed_schema
from dz.steps.expressions import Expansion

Tensors: TypeAlias = dict[str, Any]

MAX_QUEUED_STEPS = 4  # How far the training loop may run ahead of the GPU. Each queued step holds a batch there.


def resolve_device(name: Any) -> Any:
    """The `torch.device` that a user's `device=` means. Raises if there is none."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ArgumentError(f'device={name!r} is not a PyTorch device. Pass one such as "cuda" or "cpu".') from None
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ArgumentError(f'device={name!r}, but PyTorch finds no CUDA device here. Pass device="cpu".')
    if device.index is None:
        # The current device belongs to this thread, and the loader's threads would each assume the first.
        return torch.device("cuda", torch.cuda.current_device())
    if device.index >= torch.cuda.device_count():
        raise ArgumentError(f"device={name!r}, but the last CUDA device here is cuda:{torch.cuda.device_count() - 1}.")
    return device


def pinned(values: Array, device: Any) -> Any:
    """A copy in pinned memory, from which a CUDA device reads while the host goes on.

    PyTorch's allocator does not hand that memory out again until the copies from it have ended.
    """
    with torch.cuda.device(device):
        return torch.from_numpy(values).pin_memory()


class TensorParts(NamedTuple):
    """Lists or sparse rows on their way to a device: plain `tensors`, and what makes one tensor of them there."""

    tensors: tuple[Any, ...]
    join: Callable[..., Any]


def to_tensors(values: Any, device: Any) -> Any:
    """A batch's field as a tensor on the host, or as `TensorParts`, ready for `to_device`."""
    if isinstance(values, np.ndarray):
        return pinned(values, device) if device.type == "cuda" else torch.from_numpy(values)
    join: Callable[..., Any]
    if isinstance(values, Ragged):
        arrays, lengths = [values.values, values.offsets], values.lengths
        # Given these, attention need not wait for the device to work them out.
        bounds = {"min_seqlen": int(lengths.min()), "max_seqlen": int(lengths.max())}
        join = functools.partial(torch.nested.nested_tensor_from_jagged, **bounds)
    else:
        values.sum_duplicates()
        arrays = [values.indptr, values.indices, values.data]
        join = functools.partial(_sparse_tensor, values.shape)
    return TensorParts(tuple(to_tensors(buffers.aligned(array), device) for array in arrays), join)


def _sparse_tensor(shape: tuple[int, ...], offsets: Any, columns: Any, values: Any) -> Any:
    return torch.sparse_csr_tensor(offsets, columns, values, shape, device=values.device, check_invariants=False)


def assemble(field: Any) -> Any:
    """The one tensor of what `to_tensors` gave: plain, nested or sparse."""
    return field.join(*field.tensors) if isinstance(field, TensorParts) else field


def _map_tensors(function: Callable[[Any], Any], batch: Tensors) -> Tensors:
    return {
        name: field._replace(tensors=tuple(map(function, field.tensors)))
        if isinstance(field, TensorParts)
        else function(field)
        for name, field in batch.items()
    }


def to_device(batches: Iterator[Tensors], device: Any) -> Iterator[Tensors]:
    """The same batches on a device. For CUDA they must be `pinned`."""
    if device.type == "cpu":
        return batches
    if device.type == "cuda":
        return _through_copy_stream(batches, device)
    # These copies block: other devices do not keep a tensor's memory alive for a copy that is still under way.
    return (_map_tensors(lambda tensor: tensor.to(device), batch) for batch in batches)


def _through_copy_stream(batches: Iterator[Tensors], device: Any) -> Iterator[Tensors]:
    copy_stream = torch.cuda.Stream(device)

    def start_copy(batch: Tensors) -> tuple[Tensors, Any]:
        with torch.cuda.stream(copy_stream):
            copies = _map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)
        return copies, copy_stream.record_event()

    queued_steps: deque[Any] = deque()
    for batch, arrived in prefetch(map(start_copy, batches), PREFETCH_BATCHES):
        model_stream = torch.cuda.current_stream(device)
        model_stream.wait_event(arrived)
        # Otherwise the copy stream could use this memory again while the model has yet to read it.
        _map_tensors(operator.methodcaller("record_stream", model_stream), batch)
        queued_steps.append(model_stream.record_event())
        if len(queued_steps) > MAX_QUEUED_STEPS:
            queued_steps.popleft().synchronize()
        yield batch


def can_expand_on(device: Any, expansion: Expansion) -> bool:
    """Whether the device has the dtypes of the packed arrays. Apple's GPUs lack float64."""
    return device.type != "mps" or all(part.dtype != np.float64 for part in packed_schema(expansion).values())


class TensorExpander:
    """`Expansion.fill` on a device. A call only queues work there: it copies nothing, and waits for nothing."""

    def __init__(self, expansion: Expansion, device: Any) -> None:
        self._expansion = expansion
        self._device = device
        self._dtype = getattr(torch, expansion.type.dtype.name)
        self._levels = [
            [[torch.tensor(indices, device=device) for indices in level] for level in products.levels]
            for products, _, _ in expansion.products
        ]

    def __call__(self, packed: Tensors) -> Any:
        expansion = self._expansion
        rows = len(next(iter(packed.values())))
        expanded = torch.zeros((rows, expansion.depth, expansion.width), dtype=self._dtype, device=self._device)
        if expansion.hot:
            # An unknown category is -1. It adds a zero, at the first index.
            codes = packed["hot"]
            expanded.scatter_add_(2, codes.clamp(min=0).long(), (codes >= 0).to(self._dtype))
        for start, packed_start, width in expansion.runs:
            expanded[:, :, start : start + width] = packed["dense"][:, :, packed_start : packed_start + width]
        for index, (_, start, _) in enumerate(expansion.products):
            level = factors = packed[f"factors{index}"]
            for parents, last_factors in self._levels[index]:
                level = level.index_select(2, parents) * factors.index_select(2, last_factors)
                expanded[:, :, start : start + len(last_factors)] = level
                start += len(last_factors)
        for index, (_, start, width) in enumerate(expansion.bits):
            shifts = torch.arange(8, dtype=torch.uint8, device=self._device)
            bits = (packed[f"bits{index}"].unsqueeze(3) >> shifts) & 1
            expanded[:, :, start : start + width] = bits.flatten(2)[:, :, :width]
        return expanded.reshape(rows, *expansion.type.shape)
