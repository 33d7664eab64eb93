"""Three ways to find the vectors near a query, all of which have unit length.

`candidates(query, count)` gives ids in any order, among which the nearest `count` should be. The
caller ranks those exactly.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pycasp_apps.music import migrations
from pycasp_apps.music.features import Floats, Ids

_HASH_ARRAYS = "slopes", "offsets", "mixers", "ids", "keys"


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
    """IVF-PQ search with FAISS, re-ranked with 8-bit vectors.

    Inverted lists of 4-bit product codes, over the leading principal components, give some hundreds
    of candidates. Those are ranked again with a byte for each of a larger number of components.
    """

    _SHARE_OF_LISTS, _MIN_LISTS = 0.105, 64
    _VARIANCES, _MAX_DIMENSIONS = (0.65, 0.87), (512, 1024)  # For the codes, and for re-ranking.
    _MAX_NUMBERS = 425_000_000  # For re-ranking. They may double, and SQLite stores at most 1 GB.
    _TRAINING_ROWS_PER_LIST = 40  # FAISS complains of under 39.
    _RERANK_FACTOR = 20  # So many candidates are re-ranked for each that is returned.

    def __init__(self, index: Any) -> None:
        import faiss

        self._index = coarse = index
        self._is_reranked = migrations.has_reranking(index)
        if self._is_reranked:
            projected: Any = faiss.downcast_index(index.index)
            refined: Any = faiss.downcast_index(projected.index)
            coarse, refined.k_factor = refined.base_index, self._RERANK_FACTOR
        lists = faiss.extract_index_ivf(coarse)
        lists.nprobe = max(round(lists.nlist * self._SHARE_OF_LISTS), self._MIN_LISTS)

    @classmethod
    def sample_size(cls, n_vectors: int) -> int:
        return max(round(n_vectors**0.5) * cls._TRAINING_ROWS_PER_LIST, 4096)

    @classmethod
    def train(cls, sample: Floats, n_vectors: int) -> "Faiss":
        import faiss

        n_rows, length = sample.shape
        components = faiss.PCAMatrix(
            length, min(length, n_rows // 2, cls._MAX_DIMENSIONS[1], cls._MAX_NUMBERS // n_vectors)
        )
        components.train(sample)
        totals = faiss.vector_to_array(components.eigenvalues).cumsum()
        needed = totals.searchsorted([share * totals[-1] for share in cls._VARIANCES]).tolist()
        few, many = (  # Each is a multiple of 8.
            max(min(count + 7, most, components.d_out) // 8, 1) * 8
            for count, most in zip(needed, cls._MAX_DIMENSIONS, strict=True)
        )
        n_lists = min(round(n_vectors**0.5), n_rows // cls._TRAINING_ROWS_PER_LIST)
        recipe = f"PCAR{few},IVF{n_lists},PQ{few // 2}x4fs,Refine(SQ8)"
        refined = faiss.index_factory(many, recipe, faiss.METRIC_INNER_PRODUCT)
        components.d_out = many
        components.prepare_Ab()
        index = faiss.IndexIDMap(faiss.IndexPreTransform(components, refined))
        index.train(sample)
        return cls(index)

    def add(self, ids: Ids, vectors: Floats) -> None:
        self._index.add_with_ids(vectors, ids)

    def candidates(self, query: Floats, count: int) -> Ids:
        import faiss

        n_threads = faiss.omp_get_max_threads()
        faiss.omp_set_num_threads(1)  # Waking the others takes as long as the search.
        wanted = 2 * count + 8 if self._is_reranked else 3 * count + 50
        _, (ids,) = self._index.search(query[None], wanted)
        faiss.omp_set_num_threads(n_threads)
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
        """The thesis's 8, 11 and 1.291 suit neighbours at a distance of 0.3, but ours are at 1."""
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
