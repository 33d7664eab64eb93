"""Three ways to find the vectors near a query. The caller ranks what they find exactly."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from pycasp_apps.music.sound import Floats
from pycasp_apps.music.store import Ids

_HASH_ARRAYS = "slopes", "offsets", "mixers", "ids", "keys"


class Search(Protocol):
    """Of vectors of unit length."""

    def add(self, ids: Ids, vectors: Floats) -> None: ...

    def candidates(self, query: Floats, count: int) -> Ids:
        """In any order, ids among which the nearest `count` should be."""


class Exact:
    """Scans every vector, in memory."""

    def __init__(self) -> None:
        self._ids = np.empty(0, np.int64)
        self._blocks: list[Floats] = []  # Joining them would need the memory twice over.

    def add(self, ids: Ids, vectors: Floats) -> None:
        self._ids = np.append(self._ids, ids)
        self._blocks.append(vectors)

    def candidates(self, query: Floats, count: int) -> Ids:
        if count >= len(self._ids):
            return self._ids
        scores = np.concatenate([block @ query for block in self._blocks])
        return self._ids[np.argpartition(scores, -count)[-count:]]


class Faiss:
    """FAISS's inverted lists of 4-bit product codes, of the leading principal components."""

    _SHARE_OF_LISTS = 1 / 8
    _MIN_LISTS = 64
    _MAX_DIMENSIONS = 512
    _TRAINING_ROWS_PER_LIST = 40  # FAISS complains of under 39.
    # The codes rank roughly, so this many times as many are fetched, and so many more.
    _SURPLUS, _MARGIN = 3, 50

    def __init__(self, index: Any) -> None:
        import faiss

        self._index, lists = index, faiss.extract_index_ivf(index)
        lists.nprobe = max(round(lists.nlist * self._SHARE_OF_LISTS), self._MIN_LISTS)

    @classmethod
    def sample_size(cls, n_vectors: int) -> int:
        return max(round(n_vectors**0.5) * cls._TRAINING_ROWS_PER_LIST, 4096)

    @classmethod
    def train(cls, sample: Floats, n_vectors: int) -> "Faiss":
        import faiss

        length = sample.shape[1]
        n_lists = min(round(n_vectors**0.5), len(sample) // cls._TRAINING_ROWS_PER_LIST)
        n_codes = min(length // 2, cls._MAX_DIMENSIONS, len(sample) // 2) // 2
        recipe = f"PCAR{2 * n_codes},IVF{n_lists},PQ{n_codes}x4fs"
        index = faiss.index_factory(length, recipe, faiss.METRIC_INNER_PRODUCT)
        index.train(sample)
        return cls(index)

    def add(self, ids: Ids, vectors: Floats) -> None:
        self._index.add_with_ids(vectors, ids)

    def candidates(self, query: Floats, count: int) -> Ids:
        _, (ids,) = self._index.search(query[None], self._SURPLUS * count + self._MARGIN)
        return np.asarray(ids[ids >= 0])

    def arrays(self) -> dict[str, Any]:
        import faiss

        return {"faiss": faiss.serialize_index(self._index)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Faiss":
        import faiss

        return cls(faiss.deserialize_index(arrays["faiss"]))


class Hashes:
    """The thesis's locality-sensitive hash tables (Datar et al., 2004).

    A table's key is floor((a . v + b) / width) for each of its random projections, mixed into 16
    bits. The candidates are all that share a key with the query, in any table.
    """

    def __init__(self, slopes: Floats, offsets: Floats, mixers: Any, ids: Ids, keys: Any) -> None:
        self._functions = slopes, offsets, mixers
        self._ids, self._keys = [ids], [keys]
        self._tables: list[tuple[Any, Any]] = []  # Each is its keys, sorted, and their rows.

    @classmethod
    def draw(
        cls, length: int, n_projections: int = 12, n_tables: int = 80, width: float = 3.5
    ) -> "Hashes":
        """The thesis's 8, 11 and 1.291 reach to a distance of 0.3, and neighbours lie at 1."""
        rng, count = np.random.default_rng(0), n_tables * n_projections
        return cls(
            rng.standard_normal((length, count), np.float32) / np.float32(width),
            rng.random(count, np.float32),
            rng.integers(1 << 16, size=(n_tables, n_projections)),
            np.empty(0, np.int64),
            np.empty((0, n_tables), np.uint16),
        )

    def add(self, ids: Ids, vectors: Floats) -> None:
        self._ids.append(ids)
        self._keys.append(self._hash(vectors))
        self._tables = []

    def candidates(self, query: Floats, count: int) -> Ids:
        if not self._tables:
            self._ids = [np.concatenate(self._ids)]
            for keys in np.concatenate(self._keys).T:
                order = np.argsort(keys, kind="stable").astype(np.int32)
                self._tables.append((keys[order], order))
        found = np.zeros(len(self._ids[0]), bool)
        for key, (keys, rows) in zip(self._hash(query[None])[0], self._tables, strict=True):
            found[rows[keys.searchsorted(key) : keys.searchsorted(key, "right")]] = True
        return self._ids[0][found]

    def arrays(self) -> dict[str, Any]:
        arrays = *self._functions, np.concatenate(self._ids), np.concatenate(self._keys)
        return dict(zip(_HASH_ARRAYS, arrays, strict=True))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "Hashes":
        return cls(*(arrays[name] for name in _HASH_ARRAYS))

    def _hash(self, vectors: Floats) -> Any:
        slopes, offsets, mixers = self._functions
        bins = np.floor(vectors @ slopes + offsets).astype(np.int64).reshape(-1, *mixers.shape)
        return np.einsum("ntk,tk->nt", bins, mixers).astype(np.uint16)
