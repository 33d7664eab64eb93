"""What a task is sent: the function, its modules, the configuration, and copies of HDFS files."""

import contextlib
import functools
import importlib.abc
import importlib.util
import os
import pickle
import site
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

import pycasp
from pycasp import config
from pycasp.errors import BackendError
from pycasp.io import hdfs

OUR_PACKAGES = "pycasp", "pycasp_apps"

Sources = dict[str, tuple[bytes, bool]]
"""By a module's name, its source and whether it is a package."""


Copies = Mapping[str, str | OSError]

_ITEMS_AT_ONCE = 16  # They share the start of a JVM, and the node's temporary folder.


@dataclass(frozen=True)
class Payload:
    function: bytes
    sources: Sources
    import_path: list[str]
    folder: str
    configuration: dict[str, Any]
    versions: str

    @classmethod
    def of(cls, function: Callable[[Any], Any]) -> "Payload":
        return cls(
            pickled(function, "The function or one of its keywords"),
            _own_sources(),
            [path for path in map(os.path.abspath, sys.path) if not is_installed(path)],
            os.fspath(Path.cwd()),
            config.as_mapping(),
            _versions(),
        )

    def open(self, *, has_own_gpu: bool) -> Callable[[Any], Any]:
        """Make this process like the caller's, as far as its node allows, and give the function."""
        if _versions() != self.versions:
            raise BackendError(
                f"{sys.executable} has {_versions()}, but the job was sent from {self.versions}. "
                "Install the same on every node, or ship the environment with the job."
            )
        with contextlib.suppress(OSError):  # It is there only on a shared disk.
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
        return self.loaded()

    def loaded(self) -> Callable[[Any], Any]:
        function: Callable[[Any], Any] = pickle.loads(self.function)
        return function


def pickled(value: Any, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value, protocol=5))
    except Exception as error:
        raise ValueError(
            f"{what} cannot be sent to another process: {error}. Open files, locks and connections "
            "inside the function instead."
        ) from error


def _versions() -> str:
    """Pickled code runs only on the minor version of Python that made it."""
    return f"Python {sys.version_info[0]}.{sys.version_info[1]} and PyCASP {pycasp.__version__}"


@functools.cache
def _installations() -> tuple[str, ...]:
    standard = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))
    folders = *standard, *site.getsitepackages(), site.getusersitepackages()
    return tuple(folder + os.sep for folder in folders)


def is_installed(path: str) -> bool:
    return (path + os.sep).startswith(_installations()) or "site-packages" in Path(path).parts


def _own_sources() -> Sources:
    """The modules that are loaded and are not installed, so that a node may lack them."""
    sources: Sources = {}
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
    """Where `import` looks last, since a module on a shared disk has its data files beside it."""

    def __init__(self, sources: Sources) -> None:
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


def uris_in(item: Any) -> list[str]:
    return [part for part in (item if isinstance(item, tuple) else [item]) if hdfs.is_hdfs(part)]


def staged(uris: Sequence[list[str]], command: Sequence[str] | None) -> Iterator[Copies]:
    """The copies for each item in turn, which may be gone once the next are asked for."""
    for first in range(0, len(uris), _ITEMS_AT_ONCE):
        some = uris[first : first + _ITEMS_AT_ONCE]
        if not any(some):
            yield from ({} for _ in some)
            continue
        with tempfile.TemporaryDirectory(prefix="pycasp-") as folder:
            copies = hdfs.fetch([uri for own in some for uri in own], Path(folder), command)
            yield from ({uri: copies[uri] for uri in own} for own in some)


def localised(item: Any, copies: Copies) -> Any:
    """The item, with its copies' paths. Raises OSError if one could not be made."""
    if not copies:
        return item
    for copy in copies.values():
        if isinstance(copy, OSError):
            raise copy
    if not isinstance(item, tuple):
        return copies[item]
    parts = [copies[part] if hdfs.is_hdfs(part) else part for part in item]
    return getattr(item, "_make", tuple)(parts)
