"""The former names of `unify`, until the sources of arrays and CSV have moved."""

from typing import Any

from dz.sources import unify
from dz.sources.base import Part
from dz.sources.columns import MAX_EXACT_INTEGER

EXACT, SAMPLE_BYTES, Piece, piece_of = MAX_EXACT_INTEGER, unify.SAMPLE_BYTES, unify.Segment, unify.Segment.of
opened, check_names, Conformed = unify.open_segments, unify.check_same_columns, unify.CastRows


def sampled(pieces: Any, rows: int) -> Any:
    quiet = (piece._replace(warnings=()) for piece in pieces)
    return unify.sample_parts([Part("")], rows, lambda _: unify.PartStart(quiet, 0), staged=False).table
