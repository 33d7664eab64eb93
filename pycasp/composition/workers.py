"""Worker processes, and what passes between them and the program.

A worker reads pickled requests on standard input, and writes a pickled answer to each on standard
output. The first request is a function that sets the process up, and returns the function that is
to answer all later requests. `deferred` sends a worker chains of tasks, and `map` sends it items.
"""

import contextlib
import faulthandler
import functools
import importlib.abc
import importlib.util
import io
import os
import pickle
import platform
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import IO, Any, cast

import cloudpickle
import numpy as np

import pycasp
from pycasp import config
from pycasp.composition.fingerprint import OUR_PACKAGES, is_installed
from pycasp.errors import BackendError, recorded_warnings

_EXIT_SECONDS = 5
_PIPE_BYTES = 1 << 20  # The most that Linux allows. Its usual 64 kB would slow large arrays.


class Worker:
    """A child process, in which a crash or a hang costs only the request that it was working on.

    It ends, with any programs that it has started, when this process does. Unless it `is_quiet`,
    what it prints goes to standard error.
    """

    def __init__(self, environment: Mapping[str, str], *, is_quiet: bool = False) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as workers; workers.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if is_quiet else None,
            cwd=Path(sys.executable).parent,  # Python would import from the working folder.
            env=environment,
            start_new_session=True,
        )
        self._parent = os.getpid()
        self._pipes = cast("list[IO[bytes]]", [self._process.stdin, self._process.stdout])
        if sys.platform == "linux":
            import fcntl

            for pipe in self._pipes:
                with contextlib.suppress(OSError):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    @property
    def is_open(self) -> bool:
        return not self._pipes[0].closed

    def ask(self, request: Any, timeout: float | None = None) -> Any:
        """Raises ChildProcessError if the worker dies, or TimeoutError. Any error closes it."""
        timer = threading.Timer(timeout, self.interrupt) if timeout else None
        try:
            if timer:
                timer.daemon = True
                timer.start()
            _send(self._pipes[0], request)
            return pickle.load(self._pipes[1])
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            self.close()  # This lets it finish dying, so that its status shows the true cause.
            if timer and timer.finished.wait(0.1):
                raise TimeoutError(f"It was stopped after the time-out of {timeout:g} s.") from None
            raise ChildProcessError(_cause_of_death(self._process.returncode)) from None
        except BaseException:
            self.kill()
            raise
        finally:
            if timer:
                timer.cancel()

    def interrupt(self) -> None:
        """Make `ask` give up. Any thread may call this."""
        if self.is_open and self._parent == os.getpid():
            _kill_group(self._process.pid)

    def close(self) -> None:
        """Let the worker exit by itself, so that its files are flushed."""
        if self.is_open:
            with contextlib.suppress(OSError):
                _send(self._pipes[0], None)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            self.kill()

    def kill(self) -> None:
        self.interrupt()
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.close()
        if self._parent == os.getpid():
            self._process.wait()


def serve() -> None:
    """The worker's main function."""
    sys.path[:] = filter(None, sys.path)  # "" would come to mean the user's working folder.
    # The pipes move aside, so that nothing which the user's function prints or reads touches them.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if hasattr(os, "register_at_fork"):  # A child that kept the pipe would hide this one's death.
        os.register_at_fork(after_in_child=lambda: os.dup2(2, answers.fileno()))
    faulthandler.enable()
    waiting: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                waiting.put(pickle.load(requests))
        finally:  # The parent has gone.
            _kill_group(os.getpid())

    threading.Thread(target=listen, daemon=True).start()
    answer = waiting.get()()
    _send(answers, None)
    while (request := waiting.get()) is not None:
        result = answer(request)
        sys.stdout.flush()
        _send(answers, result)


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe, protocol=5)  # This writes large arrays without copying them.
    pipe.flush()


def _kill_group(leader: int) -> None:
    """End a worker, and any compiler or other program that it has started."""
    with contextlib.suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(leader, signal.SIGKILL)
        else:
            os.kill(leader, signal.SIGTERM)


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"Its process exited with status {status}."
    name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
    hint = " It may have run out of memory." if name == "SIGKILL" else ""
    return f"Its process was killed by {name}.{hint}"


# What a worker is sent.

_Sources = dict[str, tuple[bytes, bool]]
"""By a module's name, its source and whether it is a package."""


@dataclass(frozen=True)
class Payload:
    """A function, and all that another process needs to run it as this one would."""

    function: bytes
    sources: _Sources
    import_path: list[str]
    folder: str
    configuration: dict[str, Any]
    floating_point_errors: Mapping[str, Any]
    versions: str

    @classmethod
    def of(cls, function: Callable[[Any], Any], found: list[Any] | None = None) -> "Payload":
        """`found` receives every object that is pickled with the function."""
        return cls(
            pickled(function, "The function or one of its keywords", found),
            _own_sources(),
            [path for path in map(os.path.abspath, sys.path) if not is_installed(path)],
            os.fspath(Path.cwd()),
            config.as_mapping(),
            np.geterr(),
            _versions(),
        )

    def open(self, *, has_own_gpu: bool, found: list[Any] | None = None) -> Callable[[Any], Any]:
        """Make this process like the caller's, as far as its node allows, and load the function.

        `found` receives every object that is loaded with the function.
        """
        if _versions() != self.versions:
            raise BackendError(
                f"{sys.executable} has {_versions()}, but the job was sent from {self.versions}. "
                "Install the same on every node, or ship the environment with the job."
            )
        with contextlib.suppress(OSError):  # A node has the folder only on a shared disk.
            os.chdir(self.folder)
        sys.path[:0] = [path for path in self.import_path if path not in sys.path]
        sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _Shipped)]
        sys.meta_path.append(_Shipped(self.sources))
        for name in config.OWN_VARIABLES:
            os.environ.pop(name, None)
        only_gpu = {"cuda_device_id": 0} if has_own_gpu else {}
        config.configure(
            {
                key: value | only_gpu if key in config.COMPONENTS else value
                for key, value in self.configuration.items()
            }
        )
        np.seterr(
            **{k: v for k, v in self.floating_point_errors.items() if v not in ("call", "log")}
        )
        unpickler = pickle.Unpickler(io.BytesIO(self.function))
        function: Callable[[Any], Any] = unpickler.load()
        if found is not None:
            found += unpickler.memo.copy().values()
        return function


def pickled(value: Any, what: str, found: list[Any] | None = None) -> bytes:
    pickler = _FunctionPickler(file := io.BytesIO(), protocol=5)
    try:
        pickler.dump(value)
    except Exception as error:
        raise ValueError(
            f"{what} cannot be sent to another process: {error}. Open files, locks and connections "
            "inside the function instead."
        ) from error
    if found is not None:
        found += (each for _, each in pickler.memo.copy().values())
    return file.getvalue()


class _FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """A function with `functools.cache` would go by name, which only an import can find."""
        if type(value) is functools._lru_cache_wrapper and (
            value.__module__ == "__main__" or "<" in value.__qualname__
        ):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _versions() -> str:
    """Pickled code runs only on the minor version of Python that made it."""
    return f"Python {sys.version_info[0]}.{sys.version_info[1]} and PyCASP {pycasp.__version__}"


def _own_sources() -> _Sources:
    """The modules that are loaded and are not installed, so that a node may lack them."""
    sources: _Sources = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name.partition(".")[0] in ("__main__", "__mp_main__", *OUR_PACKAGES):
            continue
        if isinstance(file, str) and file.endswith(".py") and not is_installed(file):
            with contextlib.suppress(OSError):
                sources[name] = Path(file).read_bytes(), hasattr(module, "__path__")
                while name := name.rpartition(".")[0]:  # A namespace package has no file.
                    sources.setdefault(name, (b"", True))
    return sources


class _Shipped(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """`import` looks here last, since a module on a shared disk has its data files beside it."""

    def __init__(self, sources: _Sources) -> None:
        self._sources = sources

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=self._sources[name][1])

    def exec_module(self, module: ModuleType) -> None:
        source, _ = self._sources[module.__name__]
        module.__file__ = f"<shipped>/{module.__name__}.py"
        exec(compile(source, module.__file__, "exec"), vars(module))


# What comes back from the user's function.


@dataclass(frozen=True)
class Outcome:
    """What became of one item of a `map`."""

    index: int
    """The item's place in the data."""
    item: Any
    value: Any = None
    error: Exception | None = None
    warnings: tuple[Warning, ...] = ()
    node: str = field(default_factory=platform.node)


class RemoteTraceback(Exception):
    """Stands as the cause of an error from another process, to show where it was raised."""


def attempt(function: Callable[[Any], Any], index: int, item: Any) -> Outcome:
    value, failure = None, None
    with recorded_warnings() as caught:
        try:
            value = function(item)
        except Exception as error:
            failure = error
        except SystemExit as error:
            failure = RuntimeError(f"The function called exit({error.code!r}).")
    return Outcome(index, item, value, failure, tuple(caught.values()))


def encode(outcome: Outcome, parts: Sequence[Any] = (), locked: Sequence[Any] = ()) -> bytes:
    """The outcome without its item, which the caller has.

    The item's `parts` go as their numbers, for `unpickled` to replace with the caller's own.
    `locked` are the arrays that were made read-only in this process.
    """
    error, trace = outcome.error, ""
    if error is not None:
        trace = "".join(traceback.format_exception(error)) if error.__traceback__ else ""
        error = _portable(error, RuntimeError)
    issued = tuple(_portable(warning, UserWarning) for warning in outcome.warnings)
    pickler = _ResultPickler(file := io.BytesIO(), locked)
    if numbers := {id(part): number for number, part in enumerate(parts)}:
        pickler.persistent_id = lambda each: numbers.get(id(each))
    try:
        pickler.dump((outcome.value, error, trace, issued, outcome.node))
    except Exception as cause:
        error = ValueError(f"The result cannot be pickled: {cause}. Return plain values or arrays.")
        return encode(replace(outcome, value=None, error=error))
    return file.getvalue()


def decode(
    message: bytes, index: int, item: Any, loads: Callable[[bytes], Any] = pickle.loads
) -> Outcome:
    try:
        value, error, trace, issued, node = loads(message)
        if trace:
            error.__cause__ = RemoteTraceback(f"on {node}\n{trace}")
    except Exception as cause:
        return Outcome(index, item, error=ValueError(f"The result cannot be unpickled: {cause}."))
    return Outcome(index, item, value, error, issued, node)


def unpickled(message: bytes, parts: Sequence[Any]) -> Any:
    """Load a pickle in which each of `parts` appears as its number."""
    return _PartsUnpickler(message, parts).load()


class _PartsUnpickler(pickle.Unpickler):
    def __init__(self, message: bytes, parts: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(message))
        self._parts = parts

    def persistent_load(self, number: int) -> Any:
        return self._parts[number]


class _ResultPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], locked: Sequence[Any]) -> None:
        super().__init__(file, protocol=5)
        self._locked = locked

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            return _class_in_main, (value.__qualname__, cloudpickle.dumps(value))
        is_read_only = type(value) is np.ndarray and not value.flags.writeable
        if is_read_only and any(np.may_share_memory(value, array) for array in self._locked):
            return value.copy("K").__reduce_ex__(5)  # In the plain loop it would be writeable.
        return super().reducer_override(value)


def _class_in_main(name: str, copy: bytes) -> Any:
    """The program's own class, if it has one. Loading the copy would overwrite its attributes."""
    with contextlib.suppress(AttributeError):
        found: Any = functools.reduce(getattr, name.split("."), sys.modules["__main__"])
        if isinstance(found, type) and (found.__module__, found.__qualname__) == ("__main__", name):
            return found
    return pickle.loads(copy)


def _portable(error: Exception, stand_in: type[Exception]) -> Exception:
    """An exception whose constructor does not take its own `args` is lost in pickling."""
    with contextlib.suppress(Exception):
        if str(pickle.loads(cloudpickle.dumps(error))) == str(error):
            return error
    return stand_in(f"{type(error).__name__}: {error}")
