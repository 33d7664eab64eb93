"""What a `map`'s function changes in a worker process: it is brought back, or it is refused.

A change to an item is brought back. The caller and the worker list the item's mutable *parts* in
the same order. The worker sends the new content of each part that has changed, and the caller
changes its own part in place.

A change to what the items share is refused, since each worker has its own copy, and the items would
not see each other's changes as they do in a plain loop.
"""

import bisect
import contextlib
import dataclasses
import functools
import io
import itertools
import os
import pickle
import random
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import cloudpickle
import numpy as np
import xxhash
from numpy.typing import NDArray

from pycasp.composition.fingerprint import is_users_module
from pycasp.composition.memory import checksum
from pycasp.deferral import Constant, Model
from pycasp.errors import warn

_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_UNCHANGING = (*_SCALARS, range, type, types.ModuleType, np.generic, os.PathLike, Constant)
_CONTAINERS = list, deque, dict, set, bytearray

# A shared value that is larger is checked after a worker's first item only. This much takes about
# as long to check as an item takes to travel.
_MAX_RECHECKED_BYTES = 32 << 10

_RETURN_IT = "Have the function return what it makes, or use one worker and no timeout."
_OWN_STREAM = (
    "Give each item its own generator, as with zip(items, rng.spawn(len(items))), or its own seed."
)


class Watch:
    """Finds which of these parts change from now on."""

    def __init__(self, parts: list[Any], ignores: Callable[[Any], bool] = lambda _: False) -> None:
        self.parts, self.n_bytes = parts, 0
        self._ignores = ignores
        self._numbers = {id(part): number for number, part in enumerate(parts)}
        self._stamps = list(map(self._stamp, parts))

    def changed(self) -> list[int]:
        """The numbers of the parts that have changed since the last call."""
        self.n_bytes = 0
        before, self._stamps = self._stamps, list(map(self._stamp, self.parts))
        return [number for number, stamp in enumerate(before) if stamp != self._stamps[number]]

    def new_contents(self) -> dict[int, Any]:
        return {number: _content(self.parts[number]) for number in self.changed()}

    def _stamp(self, part: Any) -> object:
        if self._ignores(part):
            return None
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            self.n_bytes += part.nbytes
            return checksum(part), _is_masked(part) and checksum(np.ma.getmaskarray(part))
        pickler = cloudpickle.Pickler(file := io.BytesIO(), protocol=5)
        pickler.persistent_id = lambda each: self._numbers.get(id(each))
        with contextlib.suppress(Exception):  # What cannot be pickled was never sent anywhere.
            if _is_sparse(part):  # Even reading a sparse matrix may sort and merge its entries.
                (matrix := part.tocsr(copy=True)).sum_duplicates()
                pickler.dump((matrix.shape, matrix.data, matrix.indices, matrix.indptr))
            else:
                pickler.dump(_content(part))
        self.n_bytes += file.tell()
        return xxhash.xxh3_128_digest(file.getbuffer())


def parts_of(item: Any, may_open: Callable[[Any], bool] = lambda _: True) -> list[Any]:
    """All in the item that can change, each once, and in the same order in any process."""
    found: dict[int, Any] = {}
    waiting = [item]
    while waiting:
        value, inside = waiting.pop(), []
        if isinstance(value, _UNCHANGING) or id(value) in found:
            continue
        if isinstance(value, tuple):
            inside = [*value]
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            inside = [getattr(value, "__self__", None)]
        elif isinstance(value, functools.partial):
            inside = [value.func, *value.args, *value.keywords.values()]
        else:
            found[id(value)] = value
            inside = _inside(value) if may_open(value) else []
        if not _SCALARS.issuperset(map(type, inside)):  # This passes over long lists quickly.
            waiting += inside
    return list(found.values())


def _inside(part: Any) -> list[Any]:
    if isinstance(part, dict):
        return [*part, *part.values()]
    if isinstance(part, list | deque):
        return [*part]
    if isinstance(part, np.ndarray):
        return [*part.flat] if part.dtype == object else []
    return [*_attributes(part).values()] if _is_ordinary(part) else []


def _content(part: Any) -> Any:
    """What `_restore` needs. It is a new object, since the part itself is pickled as its number."""
    if isinstance(part, np.ndarray):
        return part.view()
    if _is_random(part) and hasattr(part, "bit_generator"):
        return {"state": part.bit_generator.state, "n_spawned": _n_spawned(part)}
    if isinstance(part, _CONTAINERS):
        elements = part.items() if isinstance(part, dict) else part
        return bytes(part) if isinstance(part, bytearray) else list(elements), _attributes(part)
    return ((), _attributes(part)) if _is_ordinary(part) else cloudpickle.dumps(part)


def _can_restore(part: Any, content: Any) -> bool:
    if isinstance(part, np.ndarray):
        return part.flags.writeable and (part.shape, part.dtype) == (content.shape, content.dtype)
    has_state = hasattr(part, "__setstate__") or isinstance(part, Model) or _is_sparse(part)
    return has_state or not isinstance(content, bytes)


def _restore(part: Any, content: Any) -> None:
    if isinstance(part, np.ndarray):
        np.copyto(np.asarray(part), np.asarray(content))
        if _is_masked(part):
            part.mask = content.mask  # type: ignore[attr-defined]
    elif isinstance(content, dict):
        part.bit_generator.state = content["state"]
        if (n_new := content["n_spawned"] - _n_spawned(part)) > 0:
            part.spawn(n_new)  # Or its next children would repeat those that the worker made.
    elif isinstance(content, bytes) and hasattr(part, "__setstate__"):
        part.__setstate__(pickle.loads(content).__reduce_ex__(5)[2])
    elif isinstance(content, bytes):
        vars(part).update(vars(pickle.loads(content)))
    else:
        elements, attributes = content
        if isinstance(part, _CONTAINERS):
            part.clear()
            if isinstance(part, dict):
                for key, value in elements:  # A Counter's `update` would add.
                    part[key] = value
            else:
                (part.update if isinstance(part, set) else part.extend)(elements)
        else:
            for name in _attributes(part).keys() - attributes.keys():
                object.__delattr__(part, name)
        for name, value in attributes.items():
            if name in _slots(type(part)):
                object.__setattr__(part, name, value)
            else:
                vars(part)[name] = value


def _n_spawned(generator: Any) -> int:
    return getattr(generator.bit_generator.seed_seq, "n_children_spawned", 0)


def _is_ordinary(value: Any) -> bool:
    """Whether it is an instance that is pickled as its attributes."""
    kind = type(value)
    has_slots = dataclasses.is_dataclass(kind) and "__slots__" in vars(kind)
    if has_slots or kind is types.SimpleNamespace:
        return True
    methods = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
    return (
        all(getattr(kind, name, None) is getattr(object, name, None) for name in methods)
        and kind.__module__ != "builtins"
        and (hasattr(value, "__dict__") or bool(_slots(kind)))
        and not _is_sparse(value)
    )


def _attributes(value: Any) -> dict[str, Any]:
    """In the order of their names. A cached property is left out, since reading it sets it."""
    kind = type(value)
    found = {name: getattr(value, name) for name in _slots(kind) if hasattr(value, name)}
    found |= getattr(value, "__dict__", {})
    return {
        name: found[name]
        for name in sorted(found, key=str)
        if not isinstance(getattr(kind, str(name), None), functools.cached_property)
    }


def _slots(kind: type) -> frozenset[str]:
    members = (
        pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items()
    )
    return frozenset(name for name, each in members if isinstance(each, types.MemberDescriptorType))


def _is_masked(array: NDArray[Any]) -> bool:
    return type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray)


def _is_sparse(value: Any) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(value))


def _is_random(value: Any) -> bool:
    return _module_of(value).startswith("numpy.random") or isinstance(value, random.Random)


def _module_of(value: Any) -> str:
    return str(type(value).__module__)  # It is not a string for some of Cython's types.


def is_stream(value: Any) -> bool:
    """Whether it is a random generator or an iterator, which every use changes."""
    return _is_random(value) or isinstance(value, Iterator)


# The caller's side.


def check_keywords(keywords: Mapping[str, Any]) -> None:
    """Refuse, before any work, a keyword that is there to be drawn from."""
    for name, value in keywords.items():
        if is_stream(value) and (hasattr(value, "random") or isinstance(value, Iterator)):
            raise ValueError(f"The keyword {name} is {_shared_stream(value)}")


def _shared_stream(stream: Any) -> str:
    kind, fix = "a random generator", _OWN_STREAM
    if not _is_random(stream):
        kind, fix = "an iterator", "Put its values in the items, as with zip."
    return f"{kind} that all the items share, so each worker would repeat the same values. {fix}"


def is_numpy_seeded() -> bool:
    """Whether `np.random.seed` has been called, which discards the generator's own seed."""
    return "numpy.random" in sys.modules and _numpy_generator().seed_seq is None


def _numpy_generator() -> Any:
    return np.random.get_bit_generator()  # type: ignore[attr-defined]


class SentItems:
    """The caller's own items, to which the changes that workers report are applied."""

    def __init__(self, items: Mapping[int, Any], in_function: Iterable[Any]) -> None:
        self.parts = {index: parts_of(item) for index, item in items.items()}
        self._everything = [*itertools.chain(*self.parts.values())]
        if self._everything:
            self._everything += (each for each in in_function if not isinstance(each, _UNCHANGING))

    def apply(self, index: int, contents: Mapping[int, Any]) -> None:
        """Raises ValueError, and changes nothing, if the result would not be the plain loop's."""
        changes = [(self.parts[index][number], content) for number, content in contents.items()]
        for part, content in changes:
            if self._n_holders[id(part)] > 1 and is_stream(part):
                raise ValueError(f"The item holds {_shared_stream(part)}")
            if self._n_holders[id(part)] > 1 or self._overlaps_another(part):
                fault = "is shared with another item or the function. Give each item its own copy."
            elif not _can_restore(part, content):
                fault = f"cannot be brought back from a worker. {_RETURN_IT}"
            else:
                continue
            raise ValueError(
                f"The function changed the item's {type(part).__name__}, which {fault}"
            )
        for part, content in changes:
            _restore(part, content)

    @functools.cached_property
    def _n_holders(self) -> Counter[int]:
        return Counter(map(id, self._everything))

    @functools.cached_property
    def _spans(self) -> tuple[list[NDArray[Any]], list[int], list[int]]:
        """The arrays in the order of their addresses, their starts, and the furthest end so far."""
        arrays = sorted((a for a in self._everything if isinstance(a, np.ndarray)), key=_bounds)
        starts, ends = zip(*map(_bounds, arrays), strict=True)
        return arrays, list(starts), list(itertools.accumulate(ends, max))

    def _overlaps_another(self, part: Any) -> bool:
        if not isinstance(part, np.ndarray):
            return False
        (arrays, starts, ends), (start, end) = self._spans, _bounds(part)
        near = arrays[bisect.bisect_right(ends, start) : bisect.bisect_left(starts, end)]
        return any(other is not part and np.shares_memory(part, other) for other in near)


def _bounds(array: NDArray[Any]) -> tuple[int, int]:
    reaches = [stride * (n - 1) for stride, n in zip(array.strides, array.shape, strict=True)]
    start = array.ctypes.data + sum(min(reach, 0) for reach in reaches)
    return start, start + sum(map(abs, reaches)) + array.itemsize


# The worker's side.


class SharedValues:
    """What a worker's items share: the function's keywords and outer names, and all in them.

    `loaded` is every object that came with the function, and `modules` names the user's modules.
    """

    def __init__(
        self, function: Any, loaded: list[Any], modules: Iterable[str], *, is_seeded: bool
    ) -> None:
        is_partial = type(function) is functools.partial
        self._function = function if is_partial else functools.partial(function)
        self._is_seeded = is_seeded
        self._functions = [  # Those that were copied. An imported one's globals have a __spec__.
            each
            for each in loaded
            if type(each) is types.FunctionType
            and "__spec__" not in each.__globals__
            and is_users_module(each.__globals__.get("__name__"))
        ]
        spaces = (getattr(sys.modules.get(name), "__dict__", {}) for name in modules)
        imported = [value for space in spaces for value in space.values()]
        self._models = [
            (each, each._shallow_copy()) for each in (*loaded, *imported) if isinstance(each, Model)
        ]
        self._streams = [*filter(is_stream, loaded), *filter(_is_random, imported)]
        self._stream_states = list(map(_state, self._streams))
        self._numpy_state = self._fresh_numpy_state()
        self._watched = {key: (value, _watch(value)) for key, value in self._named_values()}
        self._ignored: set[tuple[int, str]] = set()
        parts = (part for _, watch in self._watched.values() for part in watch.parts)
        arrays = (part for part in parts if isinstance(part, np.ndarray))
        self.locked = [array for array in arrays if array.flags.writeable]
        for array in self.locked:
            array.flags.writeable = False

    def call(self, item: Any) -> Any:
        """The function's value. Raises ValueError if it changed what the items share."""
        try:
            value = self._function(item)
        except ValueError as error:
            if self.locked and "read-only" in str(error):
                raise ValueError(
                    f"{str(error).rstrip('.')}. In a worker, the arrays among the keywords and "
                    f"outer names are read-only. {_RETURN_IT}"
                ) from error
            raise
        finally:
            faults = [*self._changed_models(), *self._used_streams(), *self._changed_values()]
        if faults:
            raise ValueError(faults[0])
        return value

    def _changed_models(self) -> Iterator[str]:
        for model, before in self._models:
            if not model._has_state_of(before):
                vars(model).update(vars(before))
                yield (
                    f"The function changed a copy of the {type(model).__name__} that all the items "
                    f"share. Put a model in each item. {_RETURN_IT}"
                )

    def _used_streams(self) -> Iterator[str]:
        before, self._stream_states = self._stream_states, list(map(_state, self._streams))
        for stream, old, new in zip(self._streams, before, self._stream_states, strict=True):
            if old != new:
                yield f"The function drew from {_shared_stream(stream)}"
        if self._is_seeded and self._numpy_state != _state(_numpy_generator()):
            if not is_numpy_seeded():  # A function that seeds it again gives the same anywhere.
                yield (
                    "The function drew from np.random, whose seed in the program cannot be shared "
                    "between workers. Call np.random.seed in the function, with each item's seed."
                )
            self._numpy_state = self._fresh_numpy_state()

    def _fresh_numpy_state(self) -> bytes | None:
        if not self._is_seeded:
            return None
        np.random.set_bit_generator(generator := np.random.MT19937())  # type: ignore[attr-defined]
        return _state(generator)

    def _changed_values(self) -> Iterator[str]:
        """A change to an outer name or an object may only fill a cache, so it gets a warning."""
        for key, value in self._named_values():
            if key in self._ignored:
                continue
            before, watch = self._watched.get(key) or (key, Watch([]))
            changed, name = [watch.parts[number] for number in watch.changed()], key[1]
            is_output = name.startswith("the keyword") and isinstance(value, _CONTAINERS)
            if changed and (is_output or any(isinstance(part, np.ndarray) for part in changed)):
                yield f"The function changed a copy of {name}, which all items share. {_RETURN_IT}"
            elif value is not before or not all(is_stream(part) for part in changed):
                self._ignored.add(key)
                warn(
                    f"The function changed {name}. The change stays in its worker, where neither "
                    f"the program nor the other workers see it. {_RETURN_IT}"
                )
            elif watch.n_bytes > _MAX_RECHECKED_BYTES:
                self._ignored.add(key)

    def _named_values(self) -> Iterator[tuple[tuple[int, str], Any]]:
        """Each value, with the id of its holder and the words that name it in a message."""
        whole = self._function
        yield (0, "the object that it is bound to"), whole.func
        yield (0, "an argument that is bound to it"), whole.args
        yield from (((0, f"the keyword {name}"), value) for name, value in whole.keywords.items())
        for function in self._functions:
            for name, value in function.__globals__.items():
                if not name.startswith("__"):
                    yield (id(function.__globals__), f"the outer name {name}"), value
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for name, cell in cells:
                with contextlib.suppress(ValueError):  # The cell is empty.
                    yield (id(cell), f"the outer name {name}"), cell.cell_contents
            for number, defaults in enumerate([function.__defaults__, function.__kwdefaults__]):
                yield (id(function) + number, f"a default of {function.__name__}"), defaults


def _watch(shared: Any) -> Watch:
    """A library's object is watched as a whole, since it may need its own arrays writeable.

    Functions and models are watched by other means, and the applications' objects have caches.
    """

    def may_open(value: Any) -> bool:
        module = _module_of(value)
        return module in ("builtins", "collections", "types", "numpy") or is_users_module(module)

    def ignores(part: Any) -> bool:
        is_of_application = _module_of(part).startswith("pycasp_apps")
        return is_of_application or isinstance(part, types.FunctionType | Model)

    return Watch(parts_of(shared, may_open), ignores)


def _state(stream: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        return bytes(cloudpickle.dumps(stream))
    return None
