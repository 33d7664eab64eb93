"""Lloyd's algorithm, a pass at a time."""

import numpy as np
from numpy.typing import NDArray

from pycasp.backends.base import Backend, Buffer
from pycasp.specializers.arguments import Doubles
from pycasp.specializers.feed import Feed, Job
from pycasp.specializers.kmeans.spec import KMeansSpec
from pycasp.specializers.progress import Advance, unwatched
from pycasp.specializers.rows import Rows


class Lloyd:
    """Rows on a device, for any number of passes with `n_centres` centres."""

    def __init__(
        self, backend: Backend, rows: Rows, n_centres: int, advance: Advance = unwatched
    ) -> None:
        self._backend, self._rows, self._advance = backend, rows, advance
        self._spec = KMeansSpec.of(rows.source)
        work = self._spec.work(n_centres, rows.source.n_features)
        self._feed = Feed(backend, rows, [Job.sliced(n_centres, rows.count, work)])
        self._jobs = backend.upload(self._feed.jobs)

    def predict(self, centres: Doubles) -> NDArray[np.int64]:
        model = self._upload(centres)[1]
        labels = self._feed.for_each_row(self._spec, "kmeans_predict", model, (-1,), np.int64)
        self._rows.check_result(labels.min(initial=0) >= 0)
        return labels

    def step(self, centres: Doubles) -> tuple[float, Doubles]:
        """The centres' inertia, and the means of their rows. One with no rows stays where it is."""
        backend, (M, D) = self._backend, centres.shape
        rounded, model = self._upload(centres)
        results = backend.zeros((M, D + 1)), backend.zeros((1,))
        for place, rows, weights in self._feed:
            backend.launch(self._spec, "kmeans_accumulate", *rows, *model, weights, *results)
            self._advance(place.stop - place.start)
        sums, (inertia,) = map(backend.download, results)
        self._rows.check_result(np.isfinite(inertia))
        counts = sums[:, D:]
        moved = rounded + sums[:, :D] / np.where(counts > 0, counts, 1)
        return float(inertia) * self._rows.mean_weight, np.where(counts > 0, moved, centres)

    def _upload(self, centres: Doubles) -> tuple[NDArray[np.floating], tuple[Buffer, ...]]:
        with np.errstate(over="ignore"):
            rounded = centres.astype(self._rows.source.dtype)
        # Unlike their mean, the median is not drawn away from the many by one distant centre.
        origin = np.sort(rounded, axis=0)[len(rounded) // 2]
        return rounded, (self._jobs, self._backend.upload(rounded), self._backend.upload(origin))
