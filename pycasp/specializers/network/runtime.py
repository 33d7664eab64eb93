"""ONNX Runtime, set up to follow our configuration and to keep to itself.

It is the compiler's twin, and runs whatever is not compiled. It is imported when first needed.
"""

import contextlib
import ctypes
import json
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pycasp import config
from pycasp.backends.threads import available_cores
from pycasp.errors import BackendError
from pycasp.jit.cache import Cache

# Its official builds report on their use to Microsoft, unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL = 4  # It would also print each error that it raises.
_LOCATION = "location"  # The key under which a tensor names the file that holds its values.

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


class Cancellation:
    """Stops the runs that were given it, of either engine, between two of their stages."""

    def __init__(self) -> None:
        self.flag = np.zeros(1, np.int64)
        self.run_options: set[Any] = set()

    def cancel(self) -> None:
        self.flag[0] = 1
        for options in list(self.run_options):
            options.terminate = True


class Sessions:
    """A model's inference sessions: one for each placement on which this process has run it."""

    def __init__(self, content: bytes, path: Path, sha256: str) -> None:
        self.content, self.path, self.sha256 = content, path, sha256
        self._open: dict[tuple[Placement, bool], tuple[Lengths, Any]] = {}
        _everyone.add(self)

    def signature(self, placement: Placement) -> tuple[list[Tensor], list[Tensor]]:
        """Its inputs and outputs. Even a session that is not optimised is slow to open, so on the
        CPU they are noted in the cache."""
        cache, note = Cache(config.settings("Network").cache_dir), f"network-{self.sha256[:24]}"
        if placement.gpu is None:
            with contextlib.suppress(ValueError, TypeError):
                inputs, outputs = json.loads(cache.read_note(note))
                return [Tensor(*each) for each in inputs], [Tensor(*each) for each in outputs]
        session = self.plain(placement.gpu)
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

    def plain(self, gpu: int | None = None) -> Any:
        """One that is quick to open, since it runs the graph as it is written, on one thread."""
        return self._start(Placement(1, gpu), {}, optimise=False)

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

    def abandon(self) -> None:
        """A forked child lacks their threads, and would wait for them even to free a session."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._open))
        self._open = {}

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
                self.signature(Placement(1, None))  # Whether the fault is the model's.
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
    for sessions in _everyone:
        sessions.abandon()


_everyone: "weakref.WeakSet[Sessions]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
