"""Which component of a mix each draw comes from.

The components hang in a binary tree, and each fork assigns its draws to its two sides as evenly as whole numbers
allow. So any stretch of draws, and with it any batch of any rank, meets the weights, and no draw depends on those
before it.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dz.core.schema import Array

_FINEST = 1 << 30  # The sum of whole weights stays near this, so that its square fits 64 bits.


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Positive weights as the smallest whole numbers in the same ratio; 0.1 is taken to mean a tenth."""
    most = max(weights)
    shares = [Fraction(weight / most).limit_denominator(10**6) for weight in weights]
    scale = math.lcm(*(share.denominator for share in shares))
    if not all(shares) or scale * sum(shares) > _FINEST:
        total = math.fsum(weight / most for weight in weights)
        return [max(1, round(weight / most / total * _FINEST)) for weight in weights]
    return [int(share * scale) for share in shares]


@dataclass(frozen=True)
class WeightTree:
    """A component's number, or two sides."""

    weight: int
    below: "int | tuple[WeightTree, WeightTree]"

    @staticmethod
    def of(weights: Sequence[int]) -> "WeightTree":
        # Joining the lightest first keeps heavy components near the root, where rounding adds up least.
        heap = [(weight, component, WeightTree(weight, component)) for component, weight in enumerate(weights)]
        heapq.heapify(heap)
        for number in range(len(weights), 2 * len(weights) - 1):
            left, right = heapq.heappop(heap)[2], heapq.heappop(heap)[2]
            heapq.heappush(
                heap, (left.weight + right.weight, number, WeightTree(left.weight + right.weight, (left, right)))
            )
        return heap[0][2]

    def assign(self, first: int, positions: Array) -> Iterator[tuple[int, int, Array]]:
        """Assign as many draws as `positions`, from draw `first`.

        Yields each component that gets any, with the number of draws that it had before, and its share of `positions`.
        """
        if not len(positions):
            return
        if isinstance(self.below, int):
            yield self.below, first, positions
            return
        left, right = self.below
        rounds, start = divmod(first, self.weight)
        lefts = (np.arange(start, start + len(positions) + 1) * left.weight + self.weight // 2) // self.weight
        before = rounds * left.weight + int(lefts[0])
        goes_left = lefts[1:] > lefts[:-1]
        yield from left.assign(before, positions[goes_left])
        yield from right.assign(first - before, positions[~goes_left])
