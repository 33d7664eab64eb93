"""ONNX Runtime, set up to follow our configuration and to keep to itself."""

import contextlib
import ctypes
import functools
import json
import os
import re
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from pycasp import config
from pycasp.backends.threads import available_cores
from pycasp.errors import BackendError
from pycasp.jit.cache import Cache

# Its official builds report on their use to Microsoft, unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

VERSION: str = onnxruntime.__version__

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL = 4  # It would also print each error that it raises.

# What it puts before the cause of an error: codes, and places in its own source.
_PREAMBLE = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(cc|h):\d+ .*?\)( const)? ")


Lengths = dict[str, int]
"""Of free axes, by the names that a model gives them."""


class Tensor(NamedTuple):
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
        gpu = settings.cuda_device_id if (backend or settings.backend) == "cuda" else None
        return cls(settings.threads or available_cores(), gpu)


class Sessions:
    """A model's inference sessions: one for each placement on which this process has run it."""

    def __init__(self, content: bytes, path: Path) -> None:
        self._content, self._path = content, path
        self._open: dict[tuple[Placement, bool], tuple[Lengths, Any]] = {}
        _everyone.add(self)

    @functools.cached_property
    def digest(self) -> str:
        hashed = xxhash.xxh3_128(self._content)
        hashed.update(VERSION.encode())
        return hashed.hexdigest()[:24]

    @functools.cached_property
    def quantized(self) -> "Sessions":
        """Those of the model with 8-bit weights, which is made once and kept in the cache."""

        def make() -> bytes:
            from pycasp.specializers.network.quantization import quantized  # Slow to import.

            return quantized(self._content)

        recipe = Path(__file__).with_name("quantization.py").read_bytes()
        name = f"quantized-{xxhash.xxh3_128_hexdigest(recipe + self.digest.encode())[:24]}"
        return Sessions(Cache(config.settings("Network").cache_dir).made(name, make), self._path)

    def apart(self) -> "Sessions":
        """Of the same model, so that several specialized sessions can be open at once."""
        return Sessions(self._content, self._path)

    def signature(self, placement: Placement) -> tuple[list[Tensor], list[Tensor]]:
        """Its inputs and outputs. Even a session that is not optimised is slow to open, so on the
        CPU they are noted in the cache."""
        cache, note = Cache(config.settings("Network").cache_dir), f"network-{self.digest}"
        if placement.gpu is None:
            with contextlib.suppress(ValueError, TypeError):
                inputs, outputs = json.loads(cache.read_note(note))
                return [Tensor(*each) for each in inputs], [Tensor(*each) for each in outputs]
        session = self._start(placement._replace(threads=1), {}, optimise=False)
        inputs, outputs = (
            [Tensor(each.name, each.type, each.shape) for each in side]
            for side in (session.get_inputs(), session.get_outputs())
        )
        cache.write_note(note, json.dumps([inputs, outputs]))
        return inputs, outputs

    def on(self, placement: Placement, lengths: Lengths) -> Any:
        """With `lengths`, the session is specialized for them. Only the last such is kept."""
        key = placement, bool(lengths)
        if key not in self._open or self._open[key][0] != lengths:
            self._open[key] = lengths, self._start(placement, lengths, optimise=True)
        return self._open[key][1]

    def abandon(self) -> None:
        """A forked child lacks their threads, and would wait for them even to free a session."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._open))
        self._open = {}

    def _start(self, placement: Placement, lengths: Lengths, *, optimise: bool) -> Any:
        providers: list[Any] = [_CPU]
        if placement.gpu is not None:
            if _CUDA not in onnxruntime.get_available_providers():
                raise BackendError(
                    "Networks need ONNX Runtime's GPU build to run on the cuda back end. Run "
                    "`pip uninstall onnxruntime && pip install onnxruntime-gpu`, or set another "
                    "back end under `Network:` in the configuration."
                )
            providers.insert(0, (_CUDA, {"device_id": placement.gpu}))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = placement.threads, _FATAL
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for name, length in lengths.items():
            options.add_free_dimension_override_by_name(name, length)
        # Idle threads would spin on the cores that the next kernel wants.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", os.fspath(self._path.parent)
        )
        try:
            session = onnxruntime.InferenceSession(
                self._content, options, providers, enable_fallback=False
            )
        except Exception as error:  # Its own classes have no narrower base.
            if placement.gpu is not None:
                self.signature(Placement(1, None))  # Whether the fault is the model's.
                raise BackendError(f"{self._path} cannot run on the GPU: {cause(error)}") from None
            raise ValueError(
                f"{self._path} is damaged, or is not an ONNX model that ONNX Runtime "
                f"{VERSION} can run: {cause(error)} Download or export it again."
            ) from None
        if placement.gpu is not None and _CUDA not in session.get_providers():
            raise BackendError(
                f"ONNX Runtime could not start on GPU {placement.gpu}. Check that the versions of "
                "CUDA and cuDNN that it needs are installed."
            )
        return session


def run_options() -> Any:
    """Setting its `terminate` stops the runs that were given it."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = _FATAL
    return options


def cause(error: Exception) -> str:
    """ONNX Runtime's message, as one sentence."""
    return " ".join(_PREAMBLE.sub("", str(error)).split()).rstrip(".") + "."


def _after_fork() -> None:
    for sessions in _everyone:
        sessions.abandon()


_everyone: "weakref.WeakSet[Sessions]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
