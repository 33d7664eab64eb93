"""The two engines that run a model: its compiled programs, and ONNX Runtime.

A program is found in the cache, or else is built and checked against ONNX Runtime, its twin. ONNX
Runtime also runs whatever is not compiled. A warm start needs neither it, nor `onnx`, nor the
compiler, so each is imported when first used.
"""

import contextlib
import ctypes
import functools
import itertools
import json
import math
import os
import pickle
import re
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from pycasp import config
from pycasp.backends.base import Backend, Buffer
from pycasp.backends.compiling import CompilingBackend
from pycasp.backends.device import DeviceArray, DeviceFullError
from pycasp.backends.threads import available_cores
from pycasp.composition import memory
from pycasp.errors import BackendError, CompilerError, FallbackWarning, warn
from pycasp.io import files
from pycasp.jit.cache import Cache
from pycasp.jit.render import digest
from pycasp.specializers.network import gpu
from pycasp.specializers.network.spec import LINE, Options, Program, Shape, Unsupported
from pycasp.specializers.shapes import parts_of

# ONNX Runtime's official builds report their use to Microsoft, unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Lengths = dict[str, int]
"""The lengths of free axes, by the names that a model gives them."""

# How far an output may be from ONNX Runtime's, as a share of its norm. On the seeded input, the two
# diarization models are within 3e-6 in float32. With 8 bits the deeper is within 0.05, or 0.09
# where weights have only 7.
TOLERANCES = {"float32": 1e-3, "int8": 0.25}
_GPU_TOLERANCES = TOLERANCES | {"int8": 0.02}

_WORK_FOR_A_THREAD = 1 << 22  # In a stage. With less, the threads would mostly wait for each other.

_UPLOADED_BYTES = 1 << 19  # Enough to be worth a copy to a GPU.

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL = 4  # The log level. At a lower one, ONNX Runtime also prints each error that it raises.
_LOCATION = "location"  # The key under which a tensor names the file that holds its values.

# What ONNX Runtime puts before the cause of an error: codes, and places in its own source.
_PREAMBLE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(cc|h):\d+ .*?\)( const)? ")


class Cancellation:
    """Stops the runs that were given it, of either engine, between two of their stages."""

    def __init__(self) -> None:
        self.flag = np.zeros(1, np.int64)
        self.run_options: set[Any] = set()

    def cancel(self) -> None:
        self.flag[0] = 1
        for options in list(self.run_options):
            options.terminate = True


# ---- Compiled programs ----


class Refusal(NamedTuple):
    """Why a model is left to ONNX Runtime."""

    reason: str
    is_about_rows: bool = False
    """Whether the network might compile for whole inputs, although it does not row by row."""


class Compiled(ABC):
    """A program that is ready to run."""

    def __init__(self, backend: Backend, program: Program, weights: Bytes) -> None:
        self.backend, self.program, self._weights = backend, program, weights
        self._edges = [0, *itertools.accumulate(map(math.prod, program.output_shapes))]

    @abstractmethod
    def __call__(
        self, inputs: Sequence[Any], batch: int, threads: int, cancellation: Cancellation
    ) -> list[Floats]:
        """`batch` samples go through each stage together."""

    def _count(self, inputs: Sequence[Any]) -> int:
        return len(inputs[0]) if self.program.row_wise else 1

    def _shapes(self, n: int) -> list[Shape]:
        return [(n, *x[1:]) if self.program.row_wise else x for x in self.program.output_shapes]

    def _split(self, outputs: Floats) -> list[Floats]:
        parts = zip(self._shapes(len(outputs)), self._edges, self._edges[1:], strict=False)
        return [outputs[:, start:stop].reshape(shape) for shape, start, stop in parts]


class OnHost(Compiled):
    def __init__(
        self, backend: Backend, program: Program, weights: Bytes, arenas: list[Bytes]
    ) -> None:
        super().__init__(backend, program, weights)
        self._constants, self._arenas = _aligned_copy(program.constants), arenas

    def __call__(
        self, inputs: Sequence[Floats], batch: int, threads: int, cancellation: Cancellation
    ) -> list[Floats]:
        program, n = self.program, self._count(inputs)
        flat = [each.reshape(n, -1) for each in inputs]
        outputs, batch = np.empty((n, self._edges[-1]), np.float32), min(batch, n)
        team = min(max(batch * program.work // program.n_stages // _WORK_FOR_A_THREAD, 1), threads)
        arena = self._arena(n_bytes := batch * program.sample_bytes)
        arguments = (
            *(team, program.calls, self._constants, self._weights),
            *(arena[:n_bytes].reshape(batch, -1), program.input_offset, program.output_offset),
            *(np.hstack(flat) if len(flat) > 1 else flat[0], outputs, cancellation.flag),
        )
        self.backend.launch(program.spec, "network_run", *map(Buffer, arguments))
        self._arenas.append(arena)
        return self._split(outputs)

    def _arena(self, n_bytes: int) -> Bytes:
        """Memory for the activations. An earlier run's is reused, since fresh pages are slow."""
        try:
            arena = self._arenas.pop()
        except IndexError:
            return _aligned(n_bytes)
        return arena if len(arena) >= n_bytes else _aligned(n_bytes)


class OnDevice(Compiled):
    """Its inputs may be on the device already. Its weights stay there while there is room."""

    _one_at_a_time = threading.Lock()  # Or each thread would hold an arena while it waited.

    def __call__(
        self, inputs: Sequence[Any], batch: int, threads: int, cancellation: Cancellation
    ) -> list[Floats]:
        return self._split(self._run(inputs, batch, cancellation).read())

    def results(self, inputs: Sequence[Any]) -> Sequence[Floats | DeviceArray]:
        """Like a call, but a network's only output stays on the device."""
        outputs = self._run(inputs, self.program.batch, Cancellation())
        shape, *others = self._shapes(len(outputs))
        return self._split(outputs.read()) if others else [outputs.reshape(*shape)]

    def try_out(self, shapes: Sequence[Shape]) -> None:
        """Raises BackendError now, unless the device has room for a batch and can run a sample."""
        program, is_batch = self.program, self.program.row_wise
        n_samples = self._fitting(program.batch) if is_batch else 1
        self.backend.empty((n_samples, program.sample_bytes), np.uint8)
        zeros = [np.zeros((1, *x[1:]) if is_batch else x, np.float32) for x in shapes]
        self(zeros, 1, 1, Cancellation())

    def gathered(self, rows: Iterator[NDArray[Any]], shape: Shape, batch: int) -> DeviceArray:
        """The next batch. Its rows go up a few at a time, so it is never in the host's memory."""
        whole, n = self._empty(self._fitting(batch), *shape), 0
        room = np.empty((_UPLOADED_BYTES // whole[:1].nbytes, *shape), np.float32)
        first = 0  # Of the rows that wait in the room. Long ones go straight up.
        for row in itertools.islice(rows, len(whole)):
            with np.errstate(over="ignore"):
                if len(room):
                    room[n - first] = row
                part = room if len(room) else row.astype(np.float32, copy=False)[None]
            if (n := n + 1) - first == len(part):
                whole[first:n].write(part)
                first = n
        whole[first:n].write(room[: n - first])
        return whole[:n]

    def _empty(self, *shape: int) -> DeviceArray:
        return cast("DeviceArray", self.backend.empty(shape, np.float32))

    def _fitting(self, batch: int) -> int:
        room = min(self.backend.work_space(0), gpu.MAX_ARENA_BYTES)
        return max(min(batch, room // self.program.sample_bytes), 1)

    def _run(self, inputs: Sequence[Any], batch: int, cancellation: Cancellation) -> DeviceArray:
        backend, program, n = self.backend, self.program, self._count(inputs)
        constants = np.frombuffer(program.constants, np.uint8)
        tables: Sequence[NDArray[Any]] = program.grids, program.calls.astype(np.int32), constants
        fixed: Sequence[Buffer | int] = (
            *memory.cached(backend, self, None, lambda: list(map(backend.upload, tables))),
            memory.share_constant(backend, self._weights),
            *(program.sample_bytes, program.input_offset, program.output_offset),
        )
        flat = [each.reshape(n, math.prod(each.shape) // n) for each in inputs]
        outputs, done = self._empty(n, self._edges[-1]), 0
        batch = self._fitting(batch)
        while done < n and not cancellation.flag[0]:
            count = parts_of(n - done, parts_of(n - done, batch))  # The batches are of one size.
            rows: list[Any] = [each[done : done + count] for each in (outputs, *flat)]
            try:
                with self._one_at_a_time:
                    given = (Buffer(x) if backend.holds(x) else backend.upload(x) for x in rows)
                    backend.launch(program.spec, "network_run", *fixed, *given)
                done += count
            except DeviceFullError:  # Other programs may hold most of its memory.
                if not (batch := count // 2):
                    raise
        return outputs


class Programs:
    """A model's compiled programs: one for each shape of input and each set of options."""

    def __init__(self, sessions: "Sessions", named_backend: str | None) -> None:
        self._sessions, self._path, self._named_backend = sessions, sessions.path, named_backend
        self._found: dict[object, Compiled | Refusal] = {}
        self._weights = weakref.WeakValueDictionary[str, Bytes]()
        self._arenas: list[Bytes] = []
        self.latest: Compiled | Refusal | None = None
        """What the last call found."""

    def get(
        self,
        backend: CompilingBackend[Any],
        options: Options,
        before_building: Callable[[], object],
    ) -> Compiled | Refusal:
        if (key := (backend, options)) not in self._found:
            cache = Cache(config.settings("Network").cache_dir)
            parts = self._sessions.sha256, self._external_digests(cache), options
            name = f"program-{digest((parts, backend.toolchain_digest(), _compiler_digest()))}"
            if (found := self._load(cache, name, backend)) is None:
                before_building()
                try:
                    found = self._build(cache, name, backend, options)
                except CompilerError as error:
                    named = self._named_backend or config.settings("Network").backend
                    if named == backend.name or not backend.target.shares_host_memory:
                        raise
                    warn(f"{self._path} runs on ONNX Runtime. {error}", FallbackWarning)
                    found = Refusal("the C compiler failed")
            self._found[key] = found
        return self._found[key]

    def _load(self, cache: Cache, name: str, backend: Backend) -> Compiled | Refusal | None:
        if (entry := cache.read_data(name)) is None:
            return None
        program: Program | Refusal = pickle.loads(entry)
        if isinstance(program, Refusal):
            return program
        if (weights := self._weights.get(program.weights)) is None:
            if (packed := cache.read_data(program.weights)) is None:
                return None
            weights = self._weights[program.weights] = _aligned_copy(packed)
        return self._ready(backend, program, weights)

    def _ready(self, backend: Backend, program: Program, weights: Bytes) -> Compiled:
        if backend.target.shares_host_memory:
            return OnHost(backend, program, weights, self._arenas)
        return OnDevice(backend, program, weights)

    def _build(
        self, cache: Cache, name: str, backend: Backend, options: Options
    ) -> Compiled | Refusal:
        """The tolerance for integers could hide a small mistake, so float32 is checked first.

        A GPU rounds far less, and is slower to compile for.
        """
        from pycasp.specializers.network.compiler import compile_model, load_model

        is_cpu = backend.target.shares_host_memory
        first, tolerances = (
            ("float32", TOLERANCES) if is_cpu else (options.precision, _GPU_TOLERANCES)
        )
        try:
            model, twin = load_model(*self._sessions.without_links()), None
            for precision in dict.fromkeys([first, options.precision]):
                program, packed = compile_model(model, options._replace(precision=precision))
                compiled = self._ready(backend, program, _aligned_copy(packed))
                twin = twin or self._reference_run(options)
                ours = compiled(twin[0], program.batch, 1, Cancellation())
                self._check(ours, twin[1], precision, tolerances[precision])
        except Unsupported as error:
            refusal = Refusal(str(error), options.row_wise and not error.is_final)
            cache.write_data(name, pickle.dumps(refusal))
            return refusal
        if cache.read_data(program.weights) is None:
            cache.write_data(program.weights, packed)
        cache.write_data(name, pickle.dumps(program))
        return compiled

    def _reference_run(self, options: Options) -> tuple[list[Floats], list[Floats]]:
        """Inputs, and ONNX Runtime's outputs for them. Some networks take only positive values."""
        rng, session = np.random.default_rng(0), self._sessions.plain()
        shapes = dict(options.inputs)
        full = [(2, *shape[1:]) if options.row_wise else shape for shape in shapes.values()]
        noise = [np.asarray(rng.standard_normal(shape), np.float32) for shape in full]
        for inputs in (noise, [np.asarray(abs(each) + 0.1, np.float32) for each in noise]):
            try:
                outputs = self._sessions.run(session, dict(zip(shapes, inputs, strict=True)))
            except ValueError as error:
                raise Unsupported(f"it could not be checked, since {error}".rstrip(".")) from None
            if all(np.isfinite(each).all() for each in outputs):
                return inputs, outputs
        raise Unsupported("it could not be checked, since it gives NaN or infinity", is_final=True)

    def _check(
        self, ours: list[Floats], theirs: list[Floats], precision: str, tolerance: float
    ) -> None:
        for found, wanted in zip(ours, theirs, strict=True):
            error: Any = math.inf
            if found.shape == wanted.shape:
                exact = wanted.astype(np.float64).ravel()
                error = np.linalg.norm(found.ravel() - exact) / (np.linalg.norm(exact) + 1e-6)
            if not error <= tolerance:
                reason = f"its {precision} build differed from ONNX Runtime by {error:.1%}"
                warn(f"{self._path} runs on ONNX Runtime, because {reason}.", FallbackWarning)
                raise Unsupported(reason, is_final=True)

    def _external_digests(self, cache: Cache) -> list[str | None]:
        """The digests of any files beside the model that hold its weights."""
        name = f"external-{self._sessions.sha256[:24]}"
        if (listed := cache.read_data(name)) is None:
            import onnx

            entries = external_locations(onnx.load_from_string(self._sessions.content))
            places = sorted({entry.value for entry in entries})
            cache.write_data(name, listed := pickle.dumps(places))
        paths = [self._path.parent / place for place in pickle.loads(listed)]
        return [files.content_digest(path, files.file_stamp(path)) for path in paths]


@functools.cache
def _compiler_digest() -> str:
    """A program is kept only for the code that made it, and the NumPy that pickled its arrays."""
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("*.py")), folder.parent / "shapes.py"]
    return digest([np.__version__, *map(Path.read_bytes, files)])


def _aligned(n_bytes: int) -> Bytes:
    room = np.zeros(n_bytes + LINE, np.uint8)
    return room[-room.ctypes.data % LINE :][:n_bytes]


def _aligned_copy(content: Any) -> Bytes:
    (copy := _aligned(len(content)))[:] = np.frombuffer(content, np.uint8)
    return copy


# ---- ONNX Runtime ----


class Port(NamedTuple):
    """One of a model's inputs or outputs."""

    name: str
    type: str
    axes: list[int | str | None]
    """A length, or else a name or None if it is free."""


class Placement(NamedTuple):
    threads: int
    gpu: int | None

    @classmethod
    def configured(cls, backend: str | None) -> "Placement":
        """Every back end but `cuda` stands for the CPU."""
        settings = config.settings("Network")
        number = settings.cuda_device_id if (backend or settings.backend) == "cuda" else None
        return cls(settings.threads or available_cores(), number)


class Sessions:
    """A model's inference sessions: one for each placement on which this process has run it."""

    def __init__(self, content: bytes, path: Path, sha256: str) -> None:
        self.content, self.path, self.sha256 = content, path, sha256
        self._open: dict[tuple[Placement, bool], tuple[Lengths, Any]] = {}
        _all_sessions.add(self)

    def signature(self) -> tuple[list[Port], list[Port]]:
        """The inputs and outputs. They are cached, since a session is slow to open."""
        cache, note = Cache(config.settings("Network").cache_dir), f"network-{self.sha256[:24]}"
        with contextlib.suppress(ValueError, TypeError):
            inputs, outputs = json.loads(cache.read_note(note))
            return [Port(*each) for each in inputs], [Port(*each) for each in outputs]
        session = self.plain()
        inputs, outputs = (
            [Port(each.name, each.type, each.shape) for each in side]
            for side in (session.get_inputs(), session.get_outputs())
        )
        cache.write_note(note, json.dumps([inputs, outputs]))
        return inputs, outputs

    def on(self, placement: Placement, lengths: Lengths) -> Any:
        """With `lengths`, the session is specialized for them. Only the last of those is kept."""
        key = placement, bool(lengths)
        if key not in self._open or self._open[key][0] != lengths:
            self._open[key] = lengths, self._start(placement, lengths, optimise=True)
        return self._open[key][1]

    def plain(self) -> Any:
        """A session that opens quickly, since it runs the graph as it is written, on one thread."""
        return self._start(Placement(1, None), {}, optimise=False)

    def run(
        self, session: Any, feed: dict[str, NDArray[Any]], cancellation: Cancellation | None = None
    ) -> list[NDArray[Any]]:
        import onnxruntime

        options, cancellation = onnxruntime.RunOptions(), cancellation or Cancellation()
        cancellation.run_options.add(options)
        options.log_severity_level, options.terminate = _FATAL, bool(cancellation.flag[0])
        try:
            return list(session.run(None, feed, options))
        except Exception as error:  # Its own classes have no narrower base.
            shapes = " and ".join(str(array.shape) for array in feed.values())
            message = f"{self.path} cannot run on the shape {shapes}: {_cause(error)}"
            raise ValueError(message) from None
        finally:
            cancellation.run_options.remove(options)

    def without_links(self) -> tuple[bytes, Path]:
        """The model, and the folder from which it names any files that hold its weights.

        ONNX Runtime and `onnx` refuse a file that is a link, as every file in the Hugging Face
        cache is. So the model that they get names the files to which the links lead.
        """
        entries = []
        if _LOCATION.encode() in self.content:  # Most have no such files, and need no parsing.
            import onnx
            from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

            with contextlib.suppress(DecodeError):  # ONNX Runtime says what is wrong.
                entries = list(external_locations(model := onnx.load_from_string(self.content)))
        if not entries:
            return self.content, self.path.parent
        files = {name: self._weights_file(name) for name in {each.value for each in entries}}
        folder = Path(os.path.commonpath([file.parent for file in files.values()]))
        for entry in entries:
            entry.value = files[entry.value].relative_to(folder).as_posix()
        return model.SerializeToString(), folder

    def _weights_file(self, name: str) -> Path:
        if Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(
                f"{self.path} asks for weights from {name}, which is outside its own folder. "
                "Export it again, with its weights beside it."
            )
        if not (file := self.path.parent / name).is_file():
            raise ValueError(
                f"{self.path} keeps its weights in {file}, which is missing. Download or copy "
                "that file too."
            )
        return file.resolve()

    def _start(self, placement: Placement, lengths: Lengths, *, optimise: bool) -> Any:
        import onnxruntime

        providers: list[Any] = [_CPU]
        if placement.gpu is not None:
            if not runtime_has_cuda():
                # Both builds have the same files. If pip thinks that the usual one is gone, it puts
                # that back whenever PyCASP is installed.
                raise BackendError(
                    f"{self.path} is not compiled (its explain() says why), so on the cuda back "
                    "end it needs ONNX Runtime's GPU build. Leave onnxruntime installed, and run "
                    '`pip install --force-reinstall "onnxruntime-gpu[cuda,cudnn]=='
                    f'{onnxruntime.__version__}"`. Or set another back end under `Network:` in the '
                    "configuration."
                )
            onnxruntime.preload_dlls()  # Those of NVIDIA's wheels are on no search path.
            providers.insert(0, (_CUDA, {"device_id": placement.gpu}))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = placement.threads, _FATAL
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for name, length in lengths.items():
            options.add_free_dimension_override_by_name(name, length)
        # Idle threads would spin on the cores that the next kernel wants.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        content, folder = self.without_links()
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", os.fspath(folder)
        )
        try:
            session = onnxruntime.InferenceSession(
                content, options, providers, enable_fallback=False
            )
        except Exception as error:  # Its own classes have no narrower base.
            if placement.gpu is not None:
                raise BackendError(f"{self.path} cannot run on the GPU: {_cause(error)}") from None
            raise ValueError(
                f"{self.path} is damaged, or is not an ONNX model that ONNX Runtime "
                f"{onnxruntime.__version__} can run: {_cause(error)} Download or export it again."
            ) from None
        if placement.gpu is not None and _CUDA not in session.get_providers():
            raise BackendError(
                f"ONNX Runtime could not start on GPU {placement.gpu}. Check that the versions of "
                "CUDA and cuDNN that it needs are installed."
            )
        return session


def runtime_has_cuda() -> bool:
    import onnxruntime

    return _CUDA in onnxruntime.get_available_providers()


def external_locations(message: Any) -> Iterator[Any]:
    """For each tensor in this part of a model that lies in a file, the entry with its name."""
    for field, value in message.ListFields():
        if field.name == "external_data":
            yield from (each for each in value if each.key == _LOCATION)
        elif field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from external_locations(part)


def _cause(error: Exception) -> str:
    """ONNX Runtime's message, as one sentence."""
    return " ".join(_PREAMBLE.sub("", str(error)).split()).rstrip(".") + "."


def _after_fork() -> None:
    """A forked child lacks the sessions' threads, and would wait for them even to free one."""
    for sessions in _all_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(sessions._open))
        sessions._open = {}


_all_sessions: "weakref.WeakSet[Sessions]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
