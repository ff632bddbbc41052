"""From the ranges that a caller wants to the requests that fetch them."""

from collections.abc import Sequence
from dataclasses import dataclass

GAP = 64 << 10  # Downloading this much in vain costs less than another request.
SPAN = 8 << 20  # Beyond this, several connections are faster than one.


@dataclass
class Span:
    """One request, and the buffers that it fills, each with its offset in the object."""

    start: int
    stop: int
    targets: list[tuple[int, memoryview]]

    def fill(self, data: bytes) -> None:
        if len(data) != self.stop - self.start:
            raise EOFError
        view = memoryview(data)
        for offset, buffer in self.targets:
            buffer[:] = view[offset - self.start : offset - self.start + len(buffer)]


def plan_spans(targets: Sequence[tuple[int, memoryview]]) -> list[Span]:
    """Join targets that lie close together, and split large ones. They may overlap and come in any order."""
    pieces = [(offset + at, buffer[at : at + SPAN]) for offset, buffer in targets for at in range(0, len(buffer), SPAN)]
    spans: list[Span] = []
    for start, buffer in sorted(pieces, key=lambda piece: piece[0]):
        stop = start + len(buffer)
        if spans and start - spans[-1].stop <= GAP and stop - spans[-1].start <= SPAN:
            spans[-1].stop = max(spans[-1].stop, stop)
            spans[-1].targets.append((start, buffer))
        else:
            spans.append(Span(start, stop, [(start, buffer)]))
    return spans
