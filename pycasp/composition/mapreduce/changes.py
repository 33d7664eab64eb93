"""Bringing back what a function in another process has changed in its item.

Both sides list the item's parts in one order. The worker sends the new content of each part that
has changed, in which other parts appear by their numbers, and the caller changes its own in place.
"""

import contextlib
import functools
import io
import os
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from pycasp.composition.memory import checksum
from pycasp.deferral import Constant, Model

_VALUES = (type(None), int, float, complex, str, bytes, range, type, np.generic, os.PathLike)


class Watch:
    """Of an item, from now on."""

    def __init__(self, item: Any) -> None:
        self._parts = parts_of(item)
        self._numbers = {id(part): number for number, part in enumerate(self._parts)}
        self._before = list(map(self._stamp, self._parts))

    def changes(self) -> bytes:
        """Empty if there are none."""
        pairs = enumerate(zip(self._parts, self._before, strict=True))
        changed = {k: _content(part) for k, (part, stamp) in pairs if self._stamp(part) != stamp}
        return self._pickled(changed) if changed else b""

    def _stamp(self, part: Any) -> object:
        if _is_plain_array(part):
            return checksum(part)
        with contextlib.suppress(Exception):  # What cannot be pickled was never sent anywhere.
            return xxhash.xxh3_128_digest(self._pickled(_content(part)))
        return None

    def _pickled(self, value: Any) -> bytes:
        pickler = cloudpickle.Pickler(file := io.BytesIO(), protocol=5)
        pickler.persistent_id = lambda each: self._numbers.get(id(each))
        pickler.dump(value)
        return file.getvalue()


def parts_of(item: Any) -> list[Any]:
    """All in it that can change, each once."""
    found: dict[int, Any] = {}
    waiting = [item]
    while waiting:
        value = waiting.pop()
        if isinstance(value, (*_VALUES, Constant)) or id(value) in found:
            continue
        if isinstance(value, tuple):
            waiting += value
        elif not callable(value) or _has_only_attributes(value):
            found[id(value)] = value
            if isinstance(value, list):
                waiting += value
            elif isinstance(value, dict) or _has_only_attributes(value):
                waiting += (value if isinstance(value, dict) else vars(value)).values()
    return list(found.values())


def apply(changes: bytes, item: Any, changed_already: set[int]) -> None:
    """Raises ValueError, and changes nothing, if the item cannot be made what the worker's is."""
    parts = parts_of(item)
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": parts.__getitem__})
    contents = [(parts[k], content) for k, content in unpickler(io.BytesIO(changes)).load().items()]
    steps = [_restorer(part, content) for part, content in contents]
    for (part, _), step in zip(contents, steps, strict=True):
        if step is None or id(part) in changed_already:
            cause = "cannot be brought back" if step is None else "another item has changed too"
            raise ValueError(
                f"The function changed a copy of the item's {type(part).__name__}, which {cause}. "
                "Have it return what it makes, or run it with one worker."
            )
    for (part, _), step in zip(contents, steps, strict=True):
        step()  # type: ignore[misc]
        changed_already.add(id(part))


def models_bound_to(function: Callable[..., Any]) -> Iterator[Model]:
    """Those that every item's call shares, so that no change to them could be brought back."""
    while isinstance(function, functools.partial):
        yield from (m for m in parts_of((function.args, function.keywords)) if isinstance(m, Model))
        function = function.func
    if isinstance(owner := getattr(function, "__self__", None), Model):
        yield owner


def _is_plain_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _has_only_attributes(value: Any) -> bool:
    """An instance that pickles as its attributes."""
    kind = type(value)
    methods = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
    is_usual = all(getattr(kind, name, None) is getattr(object, name, None) for name in methods)
    is_usual |= kind is types.SimpleNamespace
    return is_usual and kind.__module__ != "builtins" and hasattr(value, "__dict__")


def _content(part: Any) -> Any:
    """A copy at the top, since the part itself is pickled as its number."""
    if isinstance(part, np.ndarray):
        return part.view()
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    kind: Any
    for kind in (list, dict, set, bytearray):
        if isinstance(part, kind):
            return kind(part)
    return dict(vars(part)) if _has_only_attributes(part) else cloudpickle.dumps(part)


def _restorer(part: Any, content: Any) -> Callable[[], object] | None:
    if isinstance(part, np.ndarray):
        fits = part.flags.writeable and (part.shape, part.dtype) == (content.shape, content.dtype)
        return (lambda: np.copyto(part, content)) if fits else None
    if isinstance(part, np.random.Generator):
        return lambda: setattr(part.bit_generator, "state", content)
    if isinstance(part, list | bytearray):
        return lambda: part.__setitem__(slice(None), content)
    if isinstance(part, dict | set) or _has_only_attributes(part):
        own = part if isinstance(part, dict | set) else vars(part)
        return lambda: (own.clear(), own.update(content))
    new = pickle.loads(content)
    if hasattr(part, "__setstate__"):
        return lambda: part.__setstate__(new.__reduce_ex__(5)[2])
    return (lambda: vars(part).update(vars(new))) if isinstance(part, Model) else None
