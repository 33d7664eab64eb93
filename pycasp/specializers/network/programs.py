"""A model's compiled programs: finding each in the cache, or else building and checking it.

A warm start ends here, so the compiler, `onnx` and ONNX Runtime are imported only for a build.
"""

import functools
import math
import pickle
import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import config
from pycasp.backends.base import Buffer
from pycasp.backends.openmp_backend import OpenMPBackend
from pycasp.errors import CompilerError, FallbackWarning, warn
from pycasp.io import files
from pycasp.jit.cache import Cache
from pycasp.jit.render import digest
from pycasp.specializers.network.runtime import Sessions, external_locations
from pycasp.specializers.network.spec import LINE, Options, Program, Shape, Unsupported

if TYPE_CHECKING:
    import onnx

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

# How far an output may be from ONNX Runtime's, as a share of its norm. On the seeded input, the two
# diarization models are within 3e-6 in float32. With 8 bits the deeper is within 0.05, or 0.09
# where weights have only 7.
TOLERANCES = {"float32": 1e-3, "int8": 0.25}

_WORK_FOR_A_THREAD = 1 << 22  # In a stage. With less, the threads would mostly wait for each other.


class Refusal(NamedTuple):
    reason: str
    is_about_rows: bool = False
    """Whether the network might compile for whole inputs, although it does not row by row."""


class Compiled:
    """A program that is ready to run."""

    def __init__(
        self, backend: OpenMPBackend, program: Program, weights: Bytes, arenas: list[Bytes]
    ) -> None:
        self.program, self._backend, self._weights, self._arenas = program, backend, weights, arenas
        self._constants = _aligned_copy(program.constants)
        self._edges = [0, *accumulate(map(math.prod, program.output_shapes))]

    def __call__(
        self,
        inputs: Sequence[Floats],
        batch: int = 1,
        threads: int = 1,
        cancelled: NDArray[np.int64] | None = None,
    ) -> list[Floats]:
        """`batch` samples go through each stage together. Setting `cancelled[0]` stops the run."""
        program = self.program
        n = len(inputs[0]) if program.row_wise else 1
        flat = [each.reshape(n, -1) for each in inputs]
        outputs, batch = np.empty((n, self._edges[-1]), np.float32), min(batch, n)
        team = min(max(batch * program.work // program.n_stages // _WORK_FOR_A_THREAD, 1), threads)
        arena = self._arena(n_bytes := batch * program.sample_bytes)
        arguments = (
            *(team, program.calls, self._constants, self._weights),
            *(arena[:n_bytes].reshape(batch, -1), program.input_offset, program.output_offset),
            *(np.hstack(flat) if len(flat) > 1 else flat[0], outputs),
            np.zeros(1, np.int64) if cancelled is None else cancelled,
        )
        self._backend.launch(program.spec, "network_run", *map(Buffer, arguments))
        self._arenas.append(arena)
        return [
            outputs[:, start:stop].reshape((n, *shape[1:]) if program.row_wise else shape)
            for (start, stop), shape in zip(
                pairwise(self._edges), program.output_shapes, strict=True
            )
        ]

    def _arena(self, n_bytes: int) -> Bytes:
        """One that an earlier run has left, since fresh pages are slow."""
        try:
            arena = self._arenas.pop()
        except IndexError:
            return _aligned(n_bytes)
        return arena if len(arena) >= n_bytes else _aligned(n_bytes)


class Programs:
    def __init__(self, sessions: Sessions, named_backend: str | None) -> None:
        self._sessions, self._path, self._named_backend = sessions, sessions.path, named_backend
        self._found: dict[object, Compiled | Refusal] = {}
        self._weights = weakref.WeakValueDictionary[str, Bytes]()
        self._arenas: list[Bytes] = []

    def get(
        self,
        backend: OpenMPBackend,
        shapes: dict[str, Shape],
        row_wise: bool,
        options: Options,
        before_building: Callable[[], object],
    ) -> Compiled | Refusal:
        key = backend, *shapes.values(), row_wise, options
        if key not in self._found:
            cache = Cache(config.settings("Network").cache_dir)
            parts = self._sessions.sha256, self._external_digests(cache), shapes, row_wise, options
            name = f"program-{digest((parts, backend.toolchain_digest(), _compiler_digest()))}"
            if (found := self._load(cache, name, backend)) is None:
                before_building()
                try:
                    found = self._build(cache, name, backend, shapes, row_wise, options)
                except CompilerError as error:
                    if (self._named_backend or config.settings("Network").backend) == backend.name:
                        raise
                    warn(f"{self._path} runs on ONNX Runtime. {error}", FallbackWarning)
                    found = Refusal("the C compiler failed")
            self._found[key] = found
        return self._found[key]

    def _load(self, cache: Cache, name: str, backend: OpenMPBackend) -> Compiled | Refusal | None:
        if (entry := cache.read_data(name)) is None:
            return None
        program: Program | Refusal = pickle.loads(entry)
        if isinstance(program, Refusal):
            return program
        if (weights := self._weights.get(program.weights)) is None:
            if (packed := cache.read_data(program.weights)) is None:
                return None
            weights = self._weights[program.weights] = _aligned_copy(packed)
        return Compiled(backend, program, weights, self._arenas)

    def _build(
        self,
        cache: Cache,
        name: str,
        backend: OpenMPBackend,
        shapes: dict[str, Shape],
        row_wise: bool,
        options: Options,
    ) -> Compiled | Refusal:
        """The tolerance for integers could hide a small mistake, so float32 is checked first."""
        from pycasp.specializers.network.emission import compile_model

        try:
            model, twin = self._model(), None
            for precision in dict.fromkeys(["float32", options.precision]):
                own = options._replace(precision=precision)
                program, packed = compile_model(model, shapes, row_wise, own)
                compiled = Compiled(backend, program, _aligned_copy(packed), self._arenas)
                twin = twin or self._seeded_run(shapes, row_wise)
                self._check(compiled(twin[0], program.batch), twin[1], precision)
        except Unsupported as error:
            refusal = Refusal(str(error), row_wise and not error.is_final)
            cache.write_data(name, pickle.dumps(refusal))
            return refusal
        if cache.read_data(program.weights) is None:
            cache.write_data(program.weights, packed)
        cache.write_data(name, pickle.dumps(program))
        return compiled

    def _seeded_run(
        self, shapes: dict[str, Shape], row_wise: bool
    ) -> tuple[list[Floats], list[Floats]]:
        """Inputs, and ONNX Runtime's outputs for them. Some networks take only positive values."""
        rng, session = np.random.default_rng(0), self._sessions.plain()
        full = [(2, *shape[1:]) if row_wise else shape for shape in shapes.values()]
        noise = [np.asarray(rng.standard_normal(shape), np.float32) for shape in full]
        for inputs in (noise, [np.asarray(abs(each) + 0.1, np.float32) for each in noise]):
            try:
                outputs = self._sessions.run(session, dict(zip(shapes, inputs, strict=True)))
            except ValueError as error:
                raise Unsupported(f"it could not be checked, since {error}".rstrip(".")) from None
            if all(np.isfinite(each).all() for each in outputs):
                return inputs, outputs
        raise Unsupported("it could not be checked, since it gives NaN or infinity", is_final=True)

    def _check(self, ours: list[Floats], theirs: list[Floats], precision: str) -> None:
        for found, wanted in zip(ours, theirs, strict=True):
            error = math.inf
            if found.shape == wanted.shape:
                exact = wanted.astype(np.float64).ravel()
                error = float(
                    np.linalg.norm(found.ravel() - exact) / (np.linalg.norm(exact) + 1e-6)
                )
            if not error <= TOLERANCES[precision]:
                reason = f"its {precision} build differed from ONNX Runtime by {error:.1%}"
                warn(f"{self._path} runs on ONNX Runtime, because {reason}.", FallbackWarning)
                raise Unsupported(reason, is_final=True)

    def _external_digests(self, cache: Cache) -> list[str | None]:
        """Of any files beside the model that hold its weights."""
        name = f"external-{self._sessions.sha256[:24]}"
        if (listed := cache.read_data(name)) is None:
            import onnx

            entries = external_locations(onnx.load_from_string(self._sessions.content))
            places = sorted({entry.value for entry in entries})
            cache.write_data(name, listed := pickle.dumps(places))
        paths = [self._path.parent / place for place in pickle.loads(listed)]
        return [files.content_digest(path, files.file_stamp(path)) for path in paths]

    def _model(self) -> "onnx.ModelProto":
        """With its weights in it."""
        import onnx
        import onnx.inliner

        content, folder = self._sessions.without_links()
        model = onnx.load_from_string(content)
        try:
            onnx.load_external_data_for_model(model, str(folder))
        except (onnx.checker.ValidationError, ValueError) as error:
            reason = f"its weights could not be read: {error}".rstrip(".")
            raise Unsupported(reason, is_final=True) from None
        return onnx.inliner.inline_local_functions(model) if model.functions else model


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
