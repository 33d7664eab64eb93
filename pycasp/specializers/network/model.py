"""The public class."""

import functools
import hashlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp import config
from pycasp.backends.base import Choice
from pycasp.backends.compiling import Tuner
from pycasp.deferral import Constant, deferrable
from pycasp.specializers.arguments import real_array
from pycasp.specializers.network import choice, runtime
from pycasp.specializers.network.runtime import Placement

Shape = tuple[int | None, ...]
"""None stands for an axis of any length."""

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_QUEUED_PER_THREAD = 4


class Network(Constant):
    """A trained network in an ONNX file, as a function of arrays.

    It runs on the GPU if the back end is `cuda`, and otherwise on the CPU. The file is read once. A
    pickle holds its contents, so a process that is sent a Network needs no copy of the file.
    """

    def __init__(self, path: str | os.PathLike[str], *, backend: str | None = None) -> None:
        name = None if backend is None else config.backend_name(backend)
        self.__setstate__((Path(path).absolute(), Path(path).read_bytes(), name))

    def __getstate__(self) -> tuple[Path, bytes, str | None]:
        return self._path, self._content, self._backend

    def __setstate__(self, state: tuple[Path, bytes, str | None]) -> None:
        self._path, self._content, self._backend = state
        self._sessions = runtime.Sessions(self._content, self._path)
        self._inputs, self._outputs = self._sessions.signature(Placement.configured(self._backend))
        self._dtypes = [self._dtype(tensor) for tensor in self._inputs]

    def __repr__(self) -> str:
        return f"Network({os.fspath(self._path)!r})"

    @property
    def path(self) -> Path:
        return self._path

    @functools.cached_property
    def sha256(self) -> str:
        """That of the file as it was read, in hexadecimal."""
        return hashlib.sha256(self._content).hexdigest()

    @property
    def inputs(self) -> dict[str, Shape]:
        """The shapes by name, in the order of a call's arguments."""
        return _shapes(self._inputs)

    @property
    def outputs(self) -> dict[str, Shape]:
        return _shapes(self._outputs)

    @deferrable(takes_every_core=True)
    def __call__(self, *arrays: ArrayLike) -> Any:
        """The output, or a tuple of them, for an array for each input. The threads share the work.

        Several inputs may also come as one tuple, as they do from an earlier stage of a Pipeline.
        """
        if len(arrays) not in (1, len(self._inputs)):
            raise self._miscounted(len(arrays))
        given = arrays[0] if len(arrays) == 1 else arrays
        (result,) = self._run(
            self._sessions, [given], Placement.configured(self._backend), 1, False
        )
        return result

    def map(self, batches: Iterable[Any], *, same_shapes: bool = False) -> Iterator[Any]:
        """What a call gives for each array in turn, or for each tuple if there are several inputs.

        Each thread takes a batch of its own, which suits small networks better than sharing one,
        and gives the same bits with any number of threads. Only a few batches are read ahead.
        If all have the `same_shapes`, the network is specialized for those, and may run faster.
        """
        placement = Placement.configured(self._backend)
        one_each = placement._replace(threads=1), placement.threads
        return self._run(self._sessions, batches, *one_each, same_shapes)

    def map_rows(self, rows: Iterable[ArrayLike], *, quantize: bool = False) -> Iterator[Any]:
        """The output for each row, where the network has one input, whose first axis is the batch.

        The rows have one shape. PyCASP puts them in batches, by rule or as tuning has found best.
        With `quantize`, it may round LSTMs' weights to 8 bits, which is faster and less exact.
        """
        remaining = iter(rows)
        for first in remaining:
            shape = self._shape(np.shape(first), quantize)
            chosen = self._tuner().choose(shape)
            if config.settings("Network").autotune and not chosen.seconds:
                chosen = self._tune(shape)
            sessions = self._sessions.quantized if chosen.spec.is_quantized else self._sessions
            yield from self._run_rows(sessions, chosen.spec, itertools.chain([first], remaining))

    def _shape(self, row: tuple[int, ...], quantize: bool) -> choice.Shape:
        shapes, placement = list(self.inputs.values()), Placement.configured(self._backend)
        if len(shapes) != 1 or not shapes[0]:
            raise ValueError(
                f"map_rows needs a network with one input whose first axis is the batch, but "
                f"{self._path} takes {self.inputs}. Make the batches yourself, and use map."
            )
        on_cpu, threads = placement.gpu is None, placement.threads
        return choice.Shape(self._sessions.digest, row, shapes[0][0], quantize and on_cpu, threads)

    def _tuner(self) -> Tuner:
        return choice.tuner(
            config.settings("Network").cache_dir, Placement.configured(self._backend)
        )

    def _tune(self, shape: choice.Shape) -> Choice[choice.Schedule]:
        noise = np.random.default_rng(0).standard_normal(shape.row)
        rows = (
            [noise if self._dtypes[0].kind == "f" else 0 * noise] * choice.MAX_BATCH * shape.threads
        )

        def trial(schedule: choice.Schedule) -> Callable[[], object]:
            own = (self._sessions.quantized if schedule.is_quantized else self._sessions).apart()
            return lambda: list(self._run_rows(own, schedule, iter(rows)))

        return self._tuner().tune(shape, trial, lambda schedules: None)

    def _run_rows(
        self, sessions: runtime.Sessions, schedule: choice.Schedule, rows: Iterator[ArrayLike]
    ) -> Iterator[Any]:
        placement, counts, shapes = Placement.configured(self._backend), deque[int](), set[object]()

        def batches() -> Iterator[list[ArrayLike]]:
            while some := list(itertools.islice(rows, schedule.batch)):
                shapes.update(map(np.shape, some))
                if len(shapes) > 1:
                    raise ValueError(
                        f"The rows must have one shape, not {' and '.join(map(str, shapes))}."
                    )
                counts.append(len(some))
                yield some + some[-1:] * (schedule.batch - len(some))

        sharing = (
            placement._replace(threads=schedule.threads),
            placement.threads // schedule.threads,
        )
        for result in self._run(sessions, batches(), *sharing, True):
            outputs = result if isinstance(result, tuple) else (result,)
            if any(np.shape(each)[:1] != (schedule.batch,) for each in outputs):
                raise ValueError(f"{self._path} does not give a row for each row. Use map.")
            for k in range(counts.popleft()):
                yield tuple(each[k] for each in result) if outputs is result else result[k]

    def _run(
        self,
        sessions: runtime.Sessions,
        batches: Iterable[Any],
        placement: Placement,
        n_at_once: int,
        same_shapes: bool,
    ) -> Iterator[Any]:
        """The work is on other threads, so that this one can take Ctrl-C and stop it."""
        session, options = None, runtime.run_options()

        def run(session: Any, feed: dict[str, NDArray[Any]]) -> Any:
            try:
                results = session.run(None, feed, options)
            except Exception as error:  # Its own classes have no narrower base.
                shapes = " and ".join(str(array.shape) for array in feed.values())
                message = f"{self._path} cannot run on the shape {shapes}: {runtime.cause(error)}"
                raise ValueError(message) from None
            return results[0] if len(results) == 1 else tuple(results)

        pool = ThreadPoolExecutor(n_at_once)
        queued: deque[Future[Any]] = deque()
        try:
            for batch in batches:
                feed = self._feed(batch)
                if session is None:
                    session = sessions.on(placement, self._lengths(feed) if same_shapes else {})
                queued.append(pool.submit(run, session, feed))
                if len(queued) >= _QUEUED_PER_THREAD * n_at_once:
                    yield queued.popleft().result()
            while queued:
                yield queued.popleft().result()
        finally:
            options.terminate = True
            pool.shutdown(cancel_futures=True)

    def _feed(self, batch: Any) -> dict[str, NDArray[Any]]:
        """Checked copies, since the caller may fill the same array again for the next batch."""
        arrays = batch if len(self._inputs) != 1 and isinstance(batch, tuple) else (batch,)
        if len(arrays) != len(self._inputs):
            raise self._miscounted(len(arrays))
        feed = {}
        for (name, shape), dtype, given in zip(
            self.inputs.items(), self._dtypes, arrays, strict=True
        ):
            what = f"The input {name!r} of {self._path}"
            array = real_array(what, given)
            # A model that does not state an input's axes looks like one that takes a scalar.
            if shape and not _fits(array.shape, shape):
                raise ValueError(
                    f"{what} has the shape {shape}, where None is any length, but was given "
                    f"{array.shape}."
                )
            with np.errstate(all="ignore"):
                feed[name] = converted = np.array(array, dtype, order="C")
            if not np.isfinite(converted).all():
                raise ValueError(f"{what} has a value that is NaN, infinite or beyond {dtype}.")
            if dtype.kind != "f" and (converted != array).any():
                raise ValueError(f"{what} takes {dtype}, and was given values that it cannot hold.")
        return feed

    def _lengths(self, feed: dict[str, NDArray[Any]]) -> runtime.Lengths:
        pairs = (zip(t.axes, feed[t.name].shape, strict=False) for t in self._inputs)
        return {axis: n for each in pairs for axis, n in each if isinstance(axis, str)}

    def _dtype(self, tensor: runtime.Tensor) -> np.dtype[Any]:
        name, onnx_type, _ = tensor
        element = onnx_type.removeprefix("tensor(").removesuffix(")")
        element = _NUMPY_NAMES.get(element, element)
        if element not in np.sctypeDict:
            raise ValueError(
                f"The input {name!r} of {self._path} is a {onnx_type}, and a Network takes only "
                "arrays of NumPy's numbers. Export the model with such inputs."
            )
        return np.dtype(element)

    def _miscounted(self, count: int) -> ValueError:
        names = ", ".join(map(repr, self.inputs))
        return ValueError(
            f"{self._path} takes an array for each of {names}, and was given {count}."
        )


def _shapes(tensors: Iterable[runtime.Tensor]) -> dict[str, Shape]:
    return {t.name: tuple(n if isinstance(n, int) else None for n in t.axes) for t in tensors}


def _fits(found: tuple[int, ...], wanted: Shape) -> bool:
    pairs = zip(found, wanted, strict=False)
    return len(found) == len(wanted) and all(length in (n, None) for n, length in pairs)
