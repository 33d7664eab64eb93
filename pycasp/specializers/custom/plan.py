"""How a reduction is cut into pieces. It goes by the shape alone, so threads change no bit."""

from collections.abc import Iterator
from typing import NamedTuple

KINDS = ("sum", "min", "max")

_PIECE = 1 << 15  # Elements, unless that would make too many pieces.
_ENOUGH_PIECES = 256
_MIN_ROWS = 64  # Of a slice, which keeps the partial results small beside the data.


class Plan(NamedTuple):
    """The values are (outer, length, inner), and the middle axis is reduced.

    A piece is `group` of the outer indices, a slice of `rows` of the length, and `columns` of the
    inner indices. Each slice leaves a row of partial results, (outer x inner).
    """

    outer: int
    length: int
    inner: int
    group: int
    rows: int
    columns: int

    @classmethod
    def of(cls, outer: int, length: int, inner: int, tile: int) -> "Plan":
        chunks = _parts(inner, tile)
        columns = inner if chunks == 1 else _parts(inner, 16 * chunks) * 16  # Whole vectors.
        slices = _parts(_ENOUGH_PIECES, outer * chunks)
        rows = min(max(_parts(length, slices), _PIECE // columns, _MIN_ROWS), length)
        return cls(outer, length, inner, max(_PIECE // (length * columns), 1), rows, columns)

    @property
    def n_slices(self) -> int:
        return _parts(self.length, self.rows)

    @property
    def n_pieces(self) -> int:
        return _parts(self.outer, self.group) * self.n_slices * _parts(self.inner, self.columns)

    def piece(self, number: int) -> tuple[range, range, range]:
        """Its outer indices, rows and columns."""
        number, chunk = divmod(number, _parts(self.inner, self.columns))
        group, part = divmod(number, self.n_slices)
        return (
            range(self.outer)[group * self.group :][: self.group],
            range(self.length)[part * self.rows :][: self.rows],
            range(self.inner)[chunk * self.columns :][: self.columns],
        )


def spans(count: int, step: int) -> Iterator[tuple[int, int]]:
    """range(count), as starts and stops."""
    step = max(step, 1)
    return ((start, min(start + step, count)) for start in range(0, count, step))


def _parts(count: int, size: int) -> int:
    return -(-count // size)
