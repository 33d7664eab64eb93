"""Feeding rows to kernels: in which slices and launches, and on which device.

`rows.h.mako` is the kernels' side of this. Slices fix the order of every sum, so they depend on the
problem alone. Launches end where slices do, so their length can suit the machine.

`auto` offloads a long fit to an NVIDIA card where that repays opening the card. That choice depends
on the problem and the machine, and not on what has run before, so a fit repeats.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pycasp import backends, config
from pycasp.backends.base import Backend, Buffer, Spec
from pycasp.backends.device import Device, DeviceArray, DeviceFullError
from pycasp.backends.threads import available_cores
from pycasp.composition.memory import is_finite
from pycasp.errors import BackendError, FallbackWarning, warn
from pycasp.specializers.rows import OnDevice, Rows, max_bytes_copied

_WHOLE_TILES = 128  # Rows: a multiple of every tile size.

# Enough slices to balance the threads; none so long that its own sums lose digits.
_WANTED_SLICES, _MIN_SLICE, _MAX_SLICE = 32, 256, 4096
_MAX_WORK_IN_A_SLICE = 1 << 29

Progress = Callable[[int], object]
"""Called with the number of rows that have just been visited."""


class Job(NamedTuple):
    """One model's share of a pass."""

    n_components: int
    n_rows: int
    work: int
    """The cost of one row, in float32 multiply-adds."""
    slice_rows: int

    @classmethod
    def sliced(cls, n_components: int, n_rows: int, work: int) -> "Job":
        wanted = min(n_rows // _WANTED_SLICES + _WHOLE_TILES - 1, _MAX_WORK_IN_A_SLICE // work)
        return cls(n_components, n_rows, work, whole_tiles(wanted, _MAX_SLICE))


def whole_tiles(wanted: int, max_rows: int) -> int:
    """A length that a slice may have."""
    return min(max(wanted - wanted % _WHOLE_TILES, _MIN_SLICE), max_rows)


class Launch(NamedTuple):
    place: slice
    rows: tuple[Buffer, Buffer, int]
    """The arguments that every kernel starts with: x, intervals and offset."""
    weights: Buffer


class Feed:
    """The launches of a pass, in which the jobs take the rows in turn.

    Rows that a kernel can read where they are, are checked and uploaded once for any number of
    passes. Others are read again, a bounded piece at a time.
    """

    def __init__(self, backend: Backend, rows: Rows, jobs: Sequence[Job]) -> None:
        self.backend, self.rows = backend, rows
        self._are_resident = rows.are_resident(backend)
        self._edges = self._launch_edges(jobs)
        self.work = sum(job.work * job.n_rows for job in jobs)
        self._kept: list[Launch] | None = None
        table, start = [], 0
        for job in jobs:
            table.append((job.n_components, start, start + job.n_rows, job.slice_rows))
            start += job.n_rows
        self.jobs: NDArray[np.int64] = np.array(table, np.int64)
        """(K, 4), as the kernels take them: components, start, stop and slice_rows."""

    def __iter__(self) -> Iterator[Launch]:
        return self._upload() if self._kept is None else iter(self._kept)

    def whole(self) -> Launch | None:
        """The one launch, if there is only one and its rows stay where they are."""
        if not (self._are_resident and len(self._edges) == 2):
            return None
        (launch,) = self
        return launch

    def for_each_row(
        self,
        spec: Spec,
        kernel: str,
        model: Sequence[Buffer],
        shape: Sequence[int],
        dtype: DTypeLike,
    ) -> NDArray[Any]:
        """The results of a kernel that has one for each row. In `shape`, -1 stands for the rows."""

        def sized(n_rows: int) -> tuple[int, ...]:
            return tuple(n_rows if size == -1 else size for size in shape)

        def run(launch: Launch) -> NDArray[Any]:
            part = self.backend.empty(sized(launch.place.stop - launch.place.start), dtype)
            self.backend.launch(spec, kernel, *launch.rows, *model, part)
            return self.backend.download(part)

        if len(self._edges) == 2:
            return run(next(iter(self)))
        results = np.empty(sized(self.rows.count), dtype)
        for launch in self:
            results[tuple(launch.place if size == -1 else ... for size in shape)] = run(launch)
        return results

    def table(
        self, spec: Spec, kernel: str, model: Sequence[Buffer], n_columns: int
    ) -> NDArray[Any] | DeviceArray:
        """Like `for_each_row`, for several results a row. They stay on a device that has room."""
        n_rows, dtype = self.rows.count, self.rows.source.dtype

        def filled(device: Device) -> DeviceArray | None:
            if device.might_hold(8 * n_rows * n_columns * dtype.itemsize):
                with contextlib.suppress(DeviceFullError):
                    table = device.empty((n_rows, n_columns), dtype)
                    for place, rows, _ in self:
                        self.backend.launch(spec, kernel, *rows, *model, Buffer(table[place]))
                    return table
            return None

        if (table := self.backend.place(filled)) is not None:
            return table
        return self.for_each_row(spec, kernel, model, (-1, n_columns), dtype)

    def _upload(self) -> Iterator[Launch]:
        upload, rows = self.backend.upload, self.rows
        weights = np.empty(0, rows.source.dtype) if rows.weights is None else rows.weights
        launches: list[Launch] = []
        for place, x, intervals in rows.pieces(self.backend, self._edges):
            if launches:
                data = launches[0].rows[0]
            else:
                data = Buffer(x) if isinstance(x, DeviceArray) else upload(x)
            launch = Launch(place, (data, upload(intervals), place.start), upload(weights[place]))
            if self._are_resident:
                launches.append(launch)
            yield launch
        self._kept = launches or None

    def _launch_edges(self, jobs: Sequence[Job]) -> list[int]:
        """Python handles Ctrl-C only between launches, so each has a bounded amount of work."""
        budget, threads = self.backend.work_per_launch, self.backend.threads
        source, min_work = self.rows.source, 1
        if not self._are_resident:  # Then a launch's rows are a copy, whose size is bounded too.
            row_bytes = source.n_features * source.dtype.itemsize
            min_work = budget * row_bytes // max_bytes_copied(self.backend)
        edges, position, room = [0], 0, budget
        for job in jobs:
            end, work = position + job.n_rows, max(job.work, min_work)
            while (end - position) * work > room:
                fewest = 1 if position == edges[-1] else 0  # No launch is empty.
                slices = max(room // (work * job.slice_rows), fewest)
                if slices > threads:
                    slices -= slices % threads
                position, room = min(position + slices * job.slice_rows, end), budget
                edges.append(position)
            position, room = end, room - (end - position) * work
        return edges if position == edges[-1] else [*edges, position]


def no_progress(n_rows: int) -> None:
    pass


@contextlib.contextmanager
def progress_bar(wanted: bool, title: str, max_rows: int) -> Iterator[Progress]:
    if not wanted:
        yield no_progress
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=max_rows, unit="rows", unit_scale=True) as bar:
        yield bar.update
        bar.total = bar.n  # A fit that settles early is complete all the same.


# Offloading to the card

_Result = TypeVar("_Result")

# In float32 multiply-adds. Sixteen cores take over a second for this, and a card opens in half one.
MIN_WORK = 1 << 40
_MIN_WORK_FOR_A_BYTE = 200  # With less, the upload would be much of the time.
_USUAL_STEPS = 20  # A fit that may take more often settles by then.


def fit_with_offload(
    fit: Callable[[Rows], _Result],
    rows: Rows,
    component: str,
    backend: str | None,
    work_of_a_row: int,
    max_steps: int,
) -> _Result:
    """`fit` of these rows, or of a copy on the card, which `auto` then follows.

    A step takes `work_of_a_row` multiply-adds for each row. `fit` must change nothing if it fails.
    """
    source, itemsize = rows.source, rows.source.dtype.itemsize
    work = rows.count * work_of_a_row * min(max_steps, _USUAL_STEPS) * itemsize // 4
    least = max(MIN_WORK, _MIN_WORK_FOR_A_BYTE * source.n_rows * source.n_features * itemsize)
    if work < least or source.device or not (card := card_for_auto(component, backend, itemsize)):
        return fit(rows)
    try:
        if moved := _moved(rows, card, component):
            return fit(moved)
    except DeviceFullError:
        warn_of_cpu("A fit", f"The GPU ({card.name}) has no room for it.")
    except BackendError as error:
        warn_of_cpu("A fit", str(error))
    finally:
        moved = None
        give_back(card)
    return fit(rows)


def give_back(card: Device) -> None:
    """The card was not asked for, so nothing is left on it."""
    with contextlib.suppress(BackendError):
        card.release()


def card_for_auto(component: str, backend: str | None, itemsize: int = 4) -> Device | None:
    """The card, if the back end is `auto` and there is one that is faster than the host."""
    settings = config.settings(component)
    card = usable_card(settings.cuda_device_id) if (backend or settings.backend) == "auto" else None
    return card if card and _is_faster_than_host(card, itemsize) else None


@functools.cache
def usable_card(number: int) -> Device | None:
    """The card, or None without CuPy, a driver or a card, as on most machines."""
    from pycasp.backends.cuda_backend import card

    try:
        return card(number)
    except BackendError:
        return None


def _is_faster_than_host(card: Device, itemsize: int) -> bool:
    """A multiprocessor is about as fast as a core, whose float64 has half the speed of float32."""
    slowdown = card.float64_slowdown / 2 if itemsize == 8 else 1
    return card.target.multiprocessors / slowdown >= available_cores()


def _moved(rows: Rows, card: Device, component: str) -> Rows | None:
    """The rows on the card, or None if they have a bad value, which the host will explain."""
    backend, copy = backends.select_near(card, component, "auto"), rows.source.copy_to(card)
    return replace(rows, source=OnDevice(copy, None)) if is_finite(backend, copy) else None


@functools.cache
def warn_of_cpu(work: str, cause: str) -> None:
    """It warns once."""
    warn(
        f"{work} that would be quicker on the GPU is running on the CPU (set PYCASP_BACKEND=openmp "
        f"to choose that without this warning). {cause}",
        FallbackWarning,
    )
