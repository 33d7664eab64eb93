"""What a GPU kernel takes, as read from its source. `gpu/kernel.h.mako` says how one is written.

A dialect makes each kernel's entry from its signature, and a launch is checked against it.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pycasp.backends.device import DeviceArray
from pycasp.errors import CompilerError

_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_KERNEL = re.compile(r"^(?:KERNEL|BOUNDED_KERNEL\((.*)\))\s+void (\w+)\(([^)]*)\)", re.MULTILINE)
_STRUCT = re.compile(r"^typedef struct \{([^}]*)\} (\w+);", re.MULTILINE)
_REAL = re.compile(r"^typedef (float|double) real;", re.MULTILINE)
_TYPE = re.compile(r"\s*((?:(?:GLOBAL|LOCAL|const) )*(\w+))\s(.*)", re.DOTALL)
_NAME = re.compile(r"\s*(\*?)(?:restrict )?(\w+)(?:\[(\d+)\])?\s*")
NUMBERS: dict[str, Callable[[Any], np.generic]] = {
    "float": np.float32,
    "double": np.float64,
    "int": np.int32,
    "int64_t": np.int64,
}
_LIMITS = {"int": 1 << 31, "int64_t": 1 << 63}
_WHOLE_NUMBERS, _ANY_NUMBERS = (int, np.integer), (int, float, np.number)
_RESIDENT_BLOCKS = "2"

Value = DeviceArray | int | float | None
"""What a field is given. None is a null pointer."""


class Field(NamedTuple):
    """A number or a pointer, by itself or in a struct."""

    name: str
    type: str
    c_type: str | None
    """Of the number, or of those that it points to. It is None if they are structs."""
    is_array: bool


class Parameter(NamedTuple):
    name: str
    type: str
    initializer: str
    """In terms of its fields."""


@dataclass(frozen=True)
class Signature:
    name: str
    resident_blocks: str
    shared: str | None
    """The type of its shared memory."""
    parameters: tuple[Parameter, ...]
    fields: tuple[Field, ...]

    def bind(self, arguments: Iterable[Any]) -> list[Value]:
        """A value for each field. A struct is given as a tuple. Raises TypeError."""
        given = _flattened(arguments)
        if len(given) != len(self.fields):
            raise TypeError(f"{self.name} takes {len(self.fields)} values, not {len(given)}.")
        return list(map(self._value, self.fields, given))

    def _value(self, field: Field, given: Any) -> Value:
        if field.is_array:
            if given is None:
                return None
            wanted = NUMBERS.get(field.c_type or "")
            if isinstance(given, DeviceArray) and wanted in (None, given.dtype.type):
                return None if 0 in given.shape else given
        elif limit := _LIMITS.get(field.c_type or ""):
            if isinstance(given, _WHOLE_NUMBERS) and -limit <= int(given) < limit:
                return int(given)
        elif isinstance(given, _ANY_NUMBERS):
            return float(given)
        kind = f"an array of {given.dtype}" if isinstance(given, DeviceArray) else repr(given)
        raise TypeError(f"{self.name} takes {field.type} as {field.name}, not {kind}.")


def _flattened(arguments: Iterable[Any]) -> list[Any]:
    values = []
    for argument in arguments:
        if isinstance(argument, tuple):
            values += _flattened(argument)
        else:
            values.append(argument)
    return values


@functools.lru_cache(maxsize=256)
def signatures(source: str) -> Mapping[str, Signature]:
    """Those of a rendered template, by their kernels' names."""
    source = _COMMENT.sub("", source)
    structs = {name: members for members, name in _STRUCT.findall(source)}
    c_types = {name: name for name in NUMBERS} | {"wide": "double"}
    if real := _REAL.search(source):
        c_types["real"] = real[1]
    return {
        name: _signature(name, blocks or _RESIDENT_BLOCKS, declared.split(","), structs, c_types)
        for blocks, name, declared in _KERNEL.findall(source)
    }


def _signature(
    kernel: str,
    blocks: str,
    declarations: list[str],
    structs: Mapping[str, str],
    c_types: Mapping[str, str],
) -> Signature:
    fields: list[Field] = []

    def declared(text: str) -> Iterator[tuple[str, str, str, int]]:
        """Each name, with its whole type, its plain type, and its length if it is an array."""
        types = _TYPE.fullmatch(text)
        for each in types[3].split(",") if types else [""]:
            if not (types and (parts := _NAME.fullmatch(each))):
                raise CompilerError(f"The kernel {kernel} cannot take `{text.strip()}`.")
            yield parts[2], f"{types[1]} {parts[1]}".strip(), types[2], int(parts[3] or 0)

    def initializer(name: str, whole: str, plain: str, length: int) -> str:
        if length:
            parts = [initializer(f"{name}_{k}", whole, plain, 0) for k in range(length)]
        elif (is_array := whole.startswith("GLOBAL")) or whole in c_types:
            fields.append(Field(f"{name}_", whole, c_types.get(plain), is_array))
            return f"ARRAY({whole}, {name}_)" if is_array else f"{name}_"
        elif whole in structs:
            members = (each for text in structs[whole].split(";")[:-1] for each in declared(text))
            parts = [initializer(f"{name}_{each[0]}", *each[1:]) for each in members]
        else:
            raise CompilerError(
                f"The kernel {kernel} cannot take `{whole} {name}`. It can take GLOBAL pointers, "
                f"{', '.join(c_types)}, and structs of those."
            )
        return f"{{{', '.join(parts)}}}"

    given = [each for text in declarations for each in declared(text)]
    shared = given.pop(0)[2] if given[0][1].startswith("LOCAL") else None
    parameters = tuple(Parameter(*each[:2], initializer(*each)) for each in given)
    return Signature(kernel, blocks, shared, parameters, tuple(fields))
