"""What every kind of feature file is read as."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, SupportsIndex

from numpy.typing import NDArray

Reader = Callable[[], NDArray[Any]]


class Utterances:
    """The (frames, D) arrays of a feature file, in its order. Made by `read_features`.

    Each is read whenever it is asked for, so no array is kept and no file stays open.
    """

    def __init__(
        self, entries: Iterable[tuple[str, Reader]], hop_seconds: float | None = None
    ) -> None:
        self._names, self._readers = zip(*entries, strict=True)
        self._hop_seconds = hop_seconds

    def __repr__(self) -> str:
        return f"<Utterances: {len(self)}, from {self._names[0]!r}>"

    @property
    def names(self) -> tuple[str, ...]:
        """Each utterance's id, or the file's stem in a format that has none."""
        return self._names

    @property
    def hop_seconds(self) -> float | None:
        """The time from one frame to the next, if the file gives it."""
        return self._hop_seconds

    def __len__(self) -> int:
        return len(self._readers)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, position: SupportsIndex) -> NDArray[Any]:
        if not isinstance(position, SupportsIndex):
            raise TypeError(
                f"Utterances are found by position, not by {type(position).__name__}. For a name, "
                "use names.index(name)."
            )
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no position {position} in {len(self)} utterances.")
        frames: NDArray[Any] = self._readers[position]()
        # Kaldi gives an empty utterance no columns either, and so it would not join the others.
        return frames.reshape(0, self._n_features) if frames.shape == (0, 0) else frames

    @cached_property
    def _n_features(self) -> int:
        return next(filter(None, (read().shape[1] for read in self._readers)), 0)
