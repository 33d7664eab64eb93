"""A digest of a value that is the same in any process, and covers the code that the value runs.

A pickle will not do. It holds only the name of an importable function, and its bytes depend on line
numbers, on the order of sets and on which objects happen to be shared.

Journals and ledgers hold these digests, so a change to how one is made discards their results.
"""

import contextlib
import dis
import functools
import hashlib
import importlib
import importlib.util
import os
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from pycasp.deferral import Hint
from pycasp.io.files import content_digest, file_digest, file_stamp

OUR_PACKAGES = "pycasp", "pycasp_apps"

# What Python notes on a class for its own use.
_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}


def fingerprint(*values: Any) -> str:
    """A digest of these values, in hexadecimal. A function among them stands for its code too."""
    return Fingerprint(values).digest.hex()[:32]


class Fingerprint:
    """The user's functions and classes are compared by their code, and by all that they refer to.

    A library's are compared by their name, the library's version and their module's source, and
    PyCASP's by all of its source. What cannot be pickled, such as a lock, is compared by its type.
    """

    def __init__(self, value: Any) -> None:
        self.strings: dict[str, None] = {}
        """An ordered set of the strings in the value's data, any of which may name a file."""
        self.code_files: set[str] = set()
        self._known: dict[int, tuple[Any, bytes]] = {}  # Each object is held, to keep its id.
        self._is_data = True
        try:
            self.digest = self._of(value)
        except RecursionError:  # The value is too deep to compare, so let it match no other.
            self.digest = os.urandom(32)

    def _of(self, value: Any) -> bytes:
        if self._is_data and isinstance(value, str | os.PathLike):
            self.strings[os.fsdecode(value)] = None
        if type(value) is str or isinstance(value, PurePath):
            return _hashed(type(value).__name__, str(value).encode(errors="surrogatepass"))
        if value is None or type(value) in (bool, int, float, complex, bytes, bytearray):
            return _hashed("plain", pickle.dumps(value, protocol=5))
        if isinstance(value, pickle.PickleBuffer):
            return _hashed("buffer", value.raw())
        if id(value) not in self._known:
            self._known[id(value)] = value, b"a cycle"
            was_data = self._is_data
            self._is_data &= not isinstance(value, FunctionType | ModuleType | type)
            parts = list(self._parts(value))
            self._is_data = was_data
            self._known[id(value)] = value, _hashed(type(value).__qualname__, b"".join(parts))
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterable[bytes]:
        if type(value) in (list, tuple):
            return map(self._of, value)
        if isinstance(value, set | frozenset):
            return sorted(map(self._of, value))
        if type(value) is dict:
            return (self._of_key(key) + self._of(each) for key, each in value.items())
        return map(self._of, self._ingredients(value))

    def _of_key(self, key: Any) -> bytes:
        """A key names a field, even if a file has the same name."""
        return _hashed("key", ascii(key).encode()) if type(key) is str else self._of(key)

    def _ingredients(self, value: Any) -> Iterable[Any]:
        if isinstance(value, Hint):
            return ()
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, CodeType):
            names = value.co_names, value.co_varnames, value.co_freevars
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            handlers = getattr(value, "co_exceptiontable", None)  # From Python 3.11.
            return value.co_code, value.co_consts, names, shape, handlers
        if isinstance(value, ModuleType):
            own = {name: each for name, each in vars(value).items() if name[:2] != "__"}
            return value.__name__, self._release(value.__name__) or own
        if isinstance(value, type):
            own = {name: each for name, each in vars(value).items() if name not in _BOOKKEEPING}
            return value.__qualname__, self._release(value.__module__) or (value.__bases__, own)
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return value.fget, value.fset
        with contextlib.suppress(Exception):
            if not isinstance(recipe := value.__reduce_ex__(5), str):
                return [list(part) if isinstance(part, Iterator) else part for part in recipe]
        with contextlib.suppress(Exception):
            if not hasattr(value, "__wrapped__"):
                return [cloudpickle.dumps(value), self._release(getattr(value, "__module__", ""))]
        return type(value), getattr(value, "__wrapped__", None)

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        yield function.__defaults__, function.__kwdefaults__, vars(function)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                yield cell.cell_contents
        code, namespace = function.__code__, function.__globals__
        if release := self._release(namespace.get("__name__", "")):
            yield function.__qualname__, code.co_name, release
            return
        self.code_files.add(code.co_filename)
        yield code
        steps = list(_instructions(code))
        names = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
        imports = (step.argval for step in steps if step.opname == "IMPORT_NAME")
        package = namespace.get("__package__")
        modules = filter(None, (_own_module(name, package) for name in imports))
        used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        pending = [*(namespace[name] for name in sorted(used & namespace.keys())), *modules]
        seen = set()
        while pending:  # From the user's modules, take only what the function names.
            if not isinstance(each := pending.pop(), ModuleType) or self._release(each.__name__):
                yield each
            elif each not in seen:
                seen.add(each)
                pending += [vars(each)[name] for name in names if name in vars(each)]

    def _release(self, module: str | None) -> str | None:
        """What stands for a module's code, unless it is the user's own."""
        if _is_users_module(module := module or ""):
            return None
        if (package := module.partition(".")[0]) in OUR_PACKAGES:
            self.code_files.update(_our_files())
            return f"{module} {_our_source()}"
        top, file = sys.modules.get(package), _file_of(module)
        self.code_files.update(filter(None, [file]))
        if package in sys.stdlib_module_names or not file:
            return module
        source = _source(file) if file.endswith(".py") else None
        return f"{module} {source} {getattr(top, '__dict__', {}).get('__version__')}"


def _hashed(kind: str, data: bytes | memoryview) -> bytes:
    hashed = hashlib.sha256(f"{kind}\0".encode())
    hashed.update(data)
    return hashed.digest()


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _own_module(name: str, package: str | None) -> ModuleType | None:
    """A module that a function imports as it runs. Libraries, which may be slow, are left out."""
    for spelling in [name, *([f"{package}.{name}".rstrip(".")] if package else [])]:
        with contextlib.suppress(Exception):  # The module may exist only on the nodes.
            spec = importlib.util.find_spec(top := spelling.partition(".")[0])
            is_own = spec and not is_installed(spec.origin or "")
            if top in OUR_PACKAGES or (is_own and top not in sys.stdlib_module_names):
                return importlib.import_module(spelling)
    return None


@functools.cache
def _source(file: str) -> str | None:
    return content_digest(file, file_stamp(file))


@functools.cache
def _our_files() -> list[str]:
    specs = filter(None, map(importlib.util.find_spec, OUR_PACKAGES))
    paths = (path for spec in specs for path in Path(spec.origin or "").parent.rglob("*"))
    return sorted(str(path) for path in paths if path.suffix in (".py", ".mako", ".npz"))


@functools.cache
def _our_source() -> str:
    """The version would not do, since a clone keeps it from one commit to the next."""
    return _hashed("source", "".join(map(file_digest, _our_files())).encode()).hex()


# Telling the user's code from that of libraries.


def is_users_module(name: object) -> bool:
    return isinstance(name, str) and _is_users_module(name)


@functools.cache
def _is_users_module(name: str) -> bool:
    package, file = name.partition(".")[0], _file_of(name)
    is_library = is_installed(file) if file else package in sys.stdlib_module_names
    return package == "__main__" or not (is_library or package in OUR_PACKAGES)


def _file_of(module: str) -> str | None:
    package_file = getattr(sys.modules.get(module.partition(".")[0]), "__file__", None)
    return getattr(sys.modules.get(module), "__file__", package_file)


def is_installed(path: str) -> bool:
    return (path + os.sep).startswith(_installations()) or "site-packages" in Path(path).parts


@functools.cache
def _installations() -> tuple[str, ...]:
    standard = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))
    folders = *standard, *site.getsitepackages(), site.getusersitepackages()
    return tuple(folder + os.sep for folder in folders)
