"""The public class: checking inputs, choosing an engine, and sharing batches among threads."""

import itertools
import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import copy as copy_of
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pycasp import backends, config
from pycasp.backends.base import Backend, Choice, Target
from pycasp.backends.compiling import CompilingBackend, Tuner
from pycasp.backends.device import Device, DeviceArray
from pycasp.backends.threads import available_cores
from pycasp.composition import memory
from pycasp.composition.pipeline import sharing_threads
from pycasp.deferral import Constant, Hint
from pycasp.errors import BackendError, CompilerError
from pycasp.io.files import read_with_sha256
from pycasp.jit.cache import Cache
from pycasp.jit.compiler import this_processor
from pycasp.jit.tuning import Records
from pycasp.specializers.arguments import is_number, real_array, whole_number
from pycasp.specializers.feed import card_for_auto, give_back, warn_of_cpu
from pycasp.specializers.network import gpu
from pycasp.specializers.network.engines import (
    TOLERANCES,
    Cancellation,
    Compiled,
    OnDevice,
    Placement,
    Port,
    Programs,
    Refusal,
    Sessions,
    runtime_has_cuda,
)
from pycasp.specializers.network.spec import Options, Problem, Schedule, Shape, ruled_width
from pycasp.specializers.shapes import parts_of

FreeShape = tuple[int | None, ...]
"""None stands for an axis of any length."""
Shapes = tuple[Shape, ...]
Arrays = list[NDArray[Any]]
Job = Callable[[Cancellation], Arrays]

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_QUEUED_PER_THREAD = 4
# Rows often come in bursts, so a thread's queue of rows is longer: up to so many bytes and jobs.
_QUEUED_BYTES, _MAX_QUEUED = 1 << 23, 64
_RUNTIME_BATCH = 2  # On ONNX Runtime, small batches keep every thread busy with few rows.
_MAX_SHAPES = 4  # A build costs as much as many runs, so only the first few shapes get one.
_JOB_WORK = 1 << 24  # In multiply-adds. Less would take no longer than handing it to a thread.
_WORK_OF_A_CORE_WHILE_A_CARD_OPENS = 1 << 37  # In multiply-adds of narrow integers.
_MAX_JOB_ROWS = 64  # In `map_rows`, unless a batch is larger.


class Network(Constant):
    """A trained network in an ONNX file, as a function of arrays.

    It is compiled for this machine and for the shape of its input, and ONNX Runtime runs whatever
    cannot be compiled. `precision="int8"` uses narrow integers where they pay, which is faster and
    less exact. The file is read once. A pickle holds its contents, so a process that is sent a
    Network needs no copy of the file.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        backend: str | None = None,
        precision: str = "float32",
    ) -> None:
        if precision not in TOLERANCES:
            raise ValueError(f"precision must be 'float32' or 'int8', not {precision!r}.")
        name = None if backend is None else config.backend_name(backend)
        self.__setstate__((Path(path).absolute(), *read_with_sha256(path), name, precision))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._path, self._content, self._sha256, self._backend, self._precision, self._work

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        own: tuple[Path, bytes, str, str | None, str] = state[:5]
        self._path, self._content, self._sha256, self._backend, self._precision = own
        self._work: Hint = max(state[5:], default=Hint(0))
        self._sessions = Sessions(self._content, self._path, self._sha256)
        self._programs = Programs(self._sessions, self._backend)
        self._inputs, self._outputs = self._sessions.signature()
        self._dtypes = [self._dtype(tensor) for tensor in self._inputs]
        self._shapes_tried: dict[object, bool] = {}
        self._tried_on_card: set[OnDevice] = set()

    def __repr__(self) -> str:
        precision = f", precision={self._precision!r}" * (self._precision != "float32")
        return f"Network({os.fspath(self._path)!r}{precision})"

    @property
    def path(self) -> Path:
        return self._path

    @property
    def sha256(self) -> str:
        """The SHA-256 of the file as it was read, in hexadecimal."""
        return self._sha256

    @property
    def inputs(self) -> dict[str, FreeShape]:
        """The shapes by name, in the order of a call's arguments."""
        return _shapes(self._inputs)

    @property
    def outputs(self) -> dict[str, FreeShape]:
        return _shapes(self._outputs)

    @property
    def engine(self) -> str | None:
        """What ran the last call: "compiled" or "onnxruntime". It is None before the first."""
        if self._programs.latest is None:
            return None
        return "compiled" if isinstance(self._programs.latest, Compiled) else "onnxruntime"

    def explain(self) -> str:
        """The fused kernels that ran the last call, or what kept the network from compiling."""
        rows = [shape[1:] for shape in self.inputs.values()]
        if self._programs.latest is None and all(row and None not in row for row in rows):
            self.prepare(*([n or 1 for n in shape] for shape in self.inputs.values()))
        if self._programs.latest is None:
            return "That depends on the input's shape. Call the network, or its prepare, first."
        if isinstance(self._programs.latest, Refusal):
            return f"ONNX Runtime runs it: {self._programs.latest.reason}."
        return self._programs.latest.program.description

    def prepare(self, *shapes: Sequence[int], on_compile: Callable[[], object] = bool) -> None:
        """Make it ready for inputs of these shapes, so that the first call need not wait.

        `on_compile` is called before a build, and not if the cache already has the network.
        """
        given = [tuple(whole_number("A length", n, 0) for n in shape) for shape in shapes]
        self._check_count(len(given))
        self._check_shapes(given)
        self._compiled(given, self._precision, on_compile=on_compile)

    def expecting(self, multiply_adds: float) -> "Network":
        """The same network, in a program whose networks have at least so much work ahead in all.

        On the `auto` back end it runs on an NVIDIA card, if that is faster with the card's opening
        included. The card's memory is given back when Python frees this network. A pickle leaves
        the choice to the machine that loads it.
        """
        if not (is_number(multiply_adds) and multiply_adds >= 0):
            raise ValueError(f"multiply_adds must be a number, 0 or more, not {multiply_adds!r}.")
        if multiply_adds <= self._work.value:
            return self
        own = {"_work": Hint(float(multiply_adds)), "_tried_on_card": set()}
        vars(same := object.__new__(Network)).update(vars(self) | own)
        return same

    @sharing_threads
    def __call__(self, *arrays: ArrayLike) -> Any:
        """The output, or a tuple of them, for an array for each input. The threads share the work.

        Several inputs may also come as one tuple, as they do from an earlier stage of a Pipeline.
        """
        given, placement = self._checked(*arrays), self._placement()
        device = next((x.device for x in given if isinstance(x, DeviceArray)), None)
        compiled = self._compiled_if_worth_it(tuple(each.shape for each in given), device=device)
        if isinstance(compiled, OnDevice):
            moved = [self._moved(k, each, compiled.backend) for k, each in enumerate(given)]
            return _result(compiled.results(moved))
        feed = self._copies(given)
        if compiled is None:
            return _result(*_in_order([self._runtime_job(feed, placement, False)], 1))
        program, threads = compiled.program, placement.threads
        n_rows = len(feed[0]) if program.row_wise else 1
        if n_rows * program.work <= _JOB_WORK:
            return _result(compiled(feed, program.batch, 1, Cancellation()))
        # Each thread takes rows of its own. Only threads that are left over share a stage.
        step = max(min(program.batch, parts_of(n_rows, threads)), _JOB_WORK // program.work)
        parts = [[x[k : k + step] for x in feed] for k in range(0, n_rows, step)]
        team, parts = max(threads // len(parts), 1), parts if program.row_wise else [feed]
        done = _in_order((partial(compiled, x, program.batch, team) for x in parts), threads)
        return _result([np.concatenate(x) if x[1:] else x[0] for x in zip(*done, strict=True)])

    def map(self, batches: Iterable[Any], *, same_shapes: bool = False) -> Iterator[Any]:
        """What a call gives for each array in turn, or for each tuple if there are several inputs.

        Each thread takes a batch of its own, which suits small networks better than sharing one,
        and gives the same bits with any number of threads. Only a few batches are read ahead.
        `same_shapes=True` promises that all have one shape, for which the network is specialized.
        """
        placement, seen = self._placement(), list[Shapes]()

        @lru_cache(maxsize=1)
        def compiled_for(shapes: Shapes) -> Compiled | None:
            if same_shapes:
                seen.append(shapes)
                _require_one_shape("batches", seen[0], shapes)
            return self._compiled_if_worth_it(shapes, always=same_shapes)

        def job(batch: Any) -> Job:
            feed = self._copies(self._checked(batch))
            if compiled := compiled_for(tuple(each.shape for each in feed)):
                return partial(compiled, feed, compiled.program.batch, 1)
            return self._runtime_job(feed, placement._replace(threads=1), same_shapes)

        return (_result(each) for each in _in_order(map(job, batches), placement.threads))

    def map_rows(self, rows: Iterable[ArrayLike], *, quantize: bool = False) -> Iterator[Any]:
        """The output for each row, where the network has one input, whose first axis is the batch.

        The rows have one shape. PyCASP puts them in batches, by rule or as tuning has found best.
        `quantize=True` means `precision="int8"` for these rows.
        """
        remaining = iter(rows)
        for first in remaining:
            problem = self._problem(np.shape(first), "int8" if quantize else self._precision)
            chosen = self._tuner().choose(problem)
            if config.settings("Network").autotune and not chosen.seconds:
                chosen = self._tune(problem)
            yield from self._run_rows(problem, chosen.spec, itertools.chain([first], remaining))

    # ---- Choosing the engine ----

    def _compiled_if_worth_it(
        self, shapes: Shapes, *, always: bool = False, device: Device | None = None
    ) -> Compiled | None:
        """Only a few shapes are compiled, and ONNX Runtime runs the rest.

        Shapes that compile with integers or for a GPU do not count, since ONNX Runtime's answers or
        its device would differ.
        """
        rows = "rows", *(shape[1:] for shape in shapes)
        is_new = rows not in self._shapes_tried and shapes not in self._shapes_tried
        if is_new and not always and sum(self._shapes_tried.values()) >= _MAX_SHAPES:
            self._programs.latest = Refusal(
                f"its calls have had over {_MAX_SHAPES} shapes of input"
            )
            return None
        compiled = self._compiled(shapes, self._precision, device=device)
        key = rows if compiled and compiled.program.row_wise else shapes
        is_like_runtime = self._precision == "float32" and not isinstance(compiled, OnDevice)
        self._shapes_tried[key] = not compiled or is_like_runtime
        return compiled

    def _compiled(
        self,
        shapes: Sequence[Shape],
        precision: str,
        width: int | None = None,
        on_compile: Callable[[], object] = bool,
        device: Device | None = None,
    ) -> Compiled | None:
        """`device` is where the inputs lie."""

        def compiled_near(device: Device | None) -> Compiled | Refusal:
            try:
                backend = backends.select_near(device, "Network", self._backend)
            except (BackendError, CompilerError):
                if self._placement().gpu is None or not runtime_has_cuda():
                    raise
                return Refusal("CuPy or nvcc is missing")
            return self._compiled_for(backend, shapes, precision, width, on_compile)

        found: Compiled | Refusal | None = None
        if any(each.type != "tensor(float)" for each in (*self._inputs, *self._outputs)):
            found = Refusal("only inputs and outputs of float32 are compiled")
        elif not shapes or not all(map(math.prod, shapes)):
            found = Refusal("its input is empty")
        elif device is None and (card := self._card()):
            try:
                found = compiled_near(card)
                if isinstance(found, OnDevice) and found not in self._tried_on_card:
                    self._tried_on_card.add(found)
                    weakref.finalize(self, give_back, card).atexit = False
                    found.try_out(shapes)
            except (BackendError, CompilerError) as error:
                warn_of_cpu("A network", str(error))
                self._work, found = Hint(0), None
            found = found if isinstance(found, OnDevice) else None
        self._programs.latest = found = found or compiled_near(device)
        return found if isinstance(found, Compiled) else None

    def _compiled_for(
        self,
        backend: Backend,
        shapes: Sequence[Shape],
        precision: str,
        width: int | None,
        on_compile: Callable[[], object],
    ) -> Compiled | Refusal:
        """Compiled for one row if the network's rows are independent, or else for whole inputs."""
        if not isinstance(backend, CompilingBackend):
            return Refusal(f"the back end is {backend.name}")
        found: Compiled | Refusal = Refusal("the inputs are not a batch", is_about_rows=True)
        width = width or backend.target.dispatch(ruled_width, gpu.ruled_width)
        for row_wise in (True, False)[not self._is_batch(shapes) :]:
            if isinstance(found, Refusal) and found.is_about_rows:
                own = [(1, *shape[1:]) if row_wise else shape for shape in shapes]
                named = tuple(zip(self.inputs, own, strict=True))
                options = Options(backend.target, precision, width, named, row_wise)
                found = self._programs.get(backend, options, on_compile)
        return found

    def _card(self) -> Device | None:
        """The card to which `auto` moves it, if any."""
        is_worth_it = self._work.value >= _WORK_OF_A_CORE_WHILE_A_CARD_OPENS * available_cores()
        return card_for_auto("Network", self._backend) if is_worth_it else None

    def _is_batch(self, shapes: Sequence[Shape]) -> bool:
        """Whether the first axis of every input might be a batch of any length."""
        are_free = all(shape[:1] in [(None,), ()] for shape in self.inputs.values())
        return are_free and len({shape[:1] for shape in shapes}) == 1 and min(map(len, shapes)) > 1

    def _placement(self) -> Placement:
        return Placement.configured(self._backend)

    def _runtime_job(self, feed: Arrays, placement: Placement, same_shapes: bool) -> Job:
        lengths = {
            axis: n
            for tensor, array in zip(self._inputs, feed, strict=True)
            for axis, n in zip(tensor.axes, array.shape, strict=False)
            if same_shapes and isinstance(axis, str)
        }
        named = dict(zip(self.inputs, feed, strict=True))
        return partial(self._sessions.run, self._sessions.on(placement, lengths), named)

    # ---- Rows ----

    def _problem(self, row: Shape, precision: str) -> Problem:
        shapes = list(self.inputs.values())
        if len(shapes) != 1 or not shapes[0]:
            raise ValueError(
                f"map_rows needs a network with one input whose first axis is the batch, but "
                f"{self._path} takes {self.inputs}. Make the batches yourself, and use map."
            )
        shape = (fixed := shapes[0][0]) or 1, *row
        self._check_shapes([shape])
        if (compiled := self._compiled([shape], precision)) is None:
            ruled = Schedule(fixed or _RUNTIME_BATCH, None)
            return Problem(self._sha256, row, precision, ruled, not fixed)
        program = compiled.program
        ruled = Schedule(program.batch if program.row_wise else shape[0], program.width)
        where = compiled.backend.name if isinstance(compiled, OnDevice) else None
        return Problem(self._sha256, row, precision, ruled, program.row_wise, where)

    def _tuner(self) -> Tuner:
        return _tuner(config.settings("Network").cache_dir, self._placement())

    def _tune(self, problem: Problem) -> Choice[Schedule]:
        noise = np.random.default_rng(0).standard_normal(problem.row)
        count = 4 * problem.ruled.batch * self._placement().threads
        rows = [noise if self._dtypes[0].kind == "f" else 0 * noise] * count

        def trial(schedule: Schedule) -> Callable[[], object]:
            # ONNX Runtime keeps one specialized session, so each candidate has a copy of its own.
            own = self if schedule.width else copy_of(self)
            return lambda: list(own._run_rows(problem, schedule, iter(rows)))

        return self._tuner().tune(problem, trial, lambda schedules: None)

    def _run_rows(
        self, problem: Problem, schedule: Schedule, rows: Iterator[ArrayLike]
    ) -> Iterator[Any]:
        (batch, width), placement = schedule, self._placement()
        shape = 1 if problem.takes_any_batch else batch, *problem.row
        compiled = self._compiled([shape], problem.precision, width) if width else None
        step, row_bytes = batch, 4 * math.prod(problem.row) or 1
        if compiled and problem.takes_any_batch:
            step *= max(min(_JOB_WORK // compiled.program.work, _MAX_JOB_ROWS) // batch, 1)
        counts = deque[tuple[int, int]]()

        def checked(row: ArrayLike) -> NDArray[Any]:
            array = real_array(self._input_name(0), row)
            _require_one_shape("rows", problem.row, array.shape)
            return array

        def jobs() -> Iterator[Job]:
            for number in itertools.count():
                room, n = np.empty((step, *problem.row), self._dtypes[0]), 0
                for n, row in enumerate(itertools.islice(rows, step), 1):
                    self._copy(0, checked(row), room[n - 1, ...])
                if not n:
                    return
                is_all = not number and n < step
                room[n:] = room[n - 1]
                feed = [room[:n] if problem.takes_any_batch and (compiled or is_all) else room]
                counts.append((n, len(feed[0])))
                if compiled:
                    yield partial(compiled, feed, batch, placement.threads if is_all else 1)
                else:
                    yield self._runtime_job(feed, placement._replace(threads=1), True)

        def jobs_on_device(compiled: OnDevice) -> Iterator[Job]:
            while whole := compiled.gathered(map(checked, rows), problem.row, batch):
                counts.append((len(whole), len(whole)))
                yield partial(compiled, [self._moved(0, whole, compiled.backend)], len(whole), 1)

        if isinstance(compiled, OnDevice) and problem.takes_any_batch:
            done = _in_order(jobs_on_device(compiled), 1, 2)
        else:
            depth = min(max(_QUEUED_BYTES // (step * row_bytes), 2), _MAX_QUEUED)
            done = _in_order(jobs(), placement.threads, depth)
        for outputs in done:
            n_wanted, n_given = counts.popleft()
            if any(np.shape(each)[:1] != (n_given,) for each in outputs):
                raise ValueError(f"{self._path} does not give a row for each row. Use map.")
            yield from (_result([each[k] for each in outputs]) for k in range(n_wanted))

    # ---- Checking the inputs ----

    def _checked(self, *given: Any) -> list[Any]:
        """The inputs as arrays, on the host or on a device. Their values are not yet checked."""
        if len(given) == 1 != len(self._inputs) and isinstance(given[0], tuple):
            (given,) = given
        self._check_count(len(given))
        arrays = [
            each if isinstance(each, DeviceArray) else real_array(self._input_name(k), each)
            for k, each in enumerate(map(memory.adopt, given))
        ]
        self._check_shapes([each.shape for each in arrays])
        return arrays

    def _copies(self, arrays: Sequence[Any]) -> Arrays:
        """Checked copies, since the caller may fill the same array again for the next batch."""
        feed = list(map(np.empty, (each.shape for each in arrays), self._dtypes))
        for k, array in enumerate(arrays):
            self._copy(k, array, feed[k])
        return feed

    def _moved(self, k: int, array: Any, backend: Backend) -> Any:
        """An input as a GPU takes it. One that is too large to lie there goes a batch at a time."""
        if isinstance(array, DeviceArray) and not backend.holds(array):
            array = array.read()

        def on(device: Device) -> DeviceArray | None:
            if isinstance(array, DeviceArray):
                return (
                    array if array.dtype == np.float32 else memory.take(backend, array, None, "f4")
                )
            return memory.shared_if_room(device, array, np.dtype(np.float32))

        copy = backend.place(on)
        if copy is not None and memory.is_finite(backend, copy):
            return copy
        self._copy(k, array, checked := np.empty(array.shape, np.float32))
        return checked

    def _copy(self, k: int, array: NDArray[Any] | DeviceArray, copy: NDArray[Any]) -> None:
        array = array.read() if isinstance(array, DeviceArray) else array
        with np.errstate(all="ignore"):
            np.copyto(copy, array, "unsafe")
        what, dtype = self._input_name(k), copy.dtype
        if not np.isfinite(copy).all():
            raise ValueError(f"{what} has a value that is NaN, infinite or beyond {dtype}.")
        if dtype.kind != "f" and (copy != array).any():
            raise ValueError(f"{what} takes {dtype}, and was given values that it cannot hold.")

    def _input_name(self, k: int) -> str:
        return f"The input {self._inputs[k].name!r} of {self._path}"

    def _check_count(self, count: int) -> None:
        if count != len(self._inputs):
            names = ", ".join(map(repr, self.inputs))
            raise ValueError(
                f"{self._path} takes an array for each of {names}, and was given {count}."
            )

    def _check_shapes(self, shapes: Sequence[Shape]) -> None:
        for k, (wanted, shape) in enumerate(zip(self.inputs.values(), shapes, strict=True)):
            fits = all(length in (n, None) for n, length in zip(shape, wanted, strict=False))
            # A model that does not state an input's axes looks like one that takes a scalar.
            if wanted and not (fits and len(shape) == len(wanted)):
                raise ValueError(
                    f"{self._input_name(k)} has the shape {wanted}, where None is any length, "
                    f"but was given {shape}."
                )

    def _dtype(self, tensor: Port) -> np.dtype[Any]:
        name, onnx_type, _ = tensor
        element = onnx_type.removeprefix("tensor(").removesuffix(")")
        element = _NUMPY_NAMES.get(element, element)
        if element not in np.sctypeDict:
            raise ValueError(
                f"The input {name!r} of {self._path} is a {onnx_type}, and a Network takes only "
                "arrays of NumPy's numbers. Export the model with such inputs."
            )
        return np.dtype(element)


def tuned() -> Mapping[str, str]:
    """The winner and why, for each network that has been tuned on this machine."""
    return _tuner(config.settings("Network").cache_dir, Placement.configured(None)).tuned()


@cache
def _tuner(cache_dir: Path | None, placement: Placement) -> Tuner:
    """ONNX Runtime needs no back end, so networks have records of their own."""
    return Tuner(Records(Cache(cache_dir), (this_processor(), placement)), Target(0, 0))


def _in_order(
    jobs: Iterable[Job], n_at_once: int, depth: int = _QUEUED_PER_THREAD
) -> Iterator[Arrays]:
    """The jobs' results. They run on other threads, so that this one can take Ctrl-C."""
    pool, cancellation = ThreadPoolExecutor(n_at_once), Cancellation()
    queued: deque[Future[Arrays]] = deque()
    try:
        for job in jobs:
            queued.append(pool.submit(job, cancellation))
            if len(queued) >= depth * n_at_once:
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()
    finally:
        cancellation.cancel()
        pool.shutdown(cancel_futures=True)


def _result(outputs: Sequence[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _require_one_shape(what: str, first: object, shape: object) -> None:
    if shape != first:
        raise ValueError(f"The {what} must have one shape, not {first} and {shape}.")


def _shapes(tensors: Iterable[Port]) -> dict[str, FreeShape]:
    return {t.name: tuple(n if isinstance(n, int) else None for n in t.axes) for t in tensors}
