"""Loading a compiled library, and calling it with numbers and arrays.

A source declares its own interface. Each function marked EXPORT can be called, and takes its
arrays as the structs of `arrays.h.mako`, so that a pointer never travels without its shape and
cffi refuses an array of the wrong element type.
"""

import math
import os
import re
from pathlib import Path
from typing import Any, cast

import _cffi_backend
import numpy as np
from numpy.typing import NDArray

_ARRAY_TYPE = re.compile(r"^typedef struct \{[^}]*\} \w+_array;", re.MULTILINE)
_EXPORT = re.compile(r"^EXPORT ([^{;]+)", re.MULTILINE)
_ELEMENTS = {
    np.dtype(np.float32): "float[]",
    np.dtype(np.float64): "double[]",
    np.dtype(np.int64): "int64_t[]",
    np.dtype(np.int32): "int32_t[]",
    np.dtype(np.int16): "int16_t[]",
    np.dtype(np.int8): "int8_t[]",
    np.dtype(np.uint8): "uint8_t[]",
}

# Unloading the last library that uses OpenMP would unmap the code that its idle threads run.
_NEVER_UNLOADED: list[Any] = []


def write_interface(source: str, path: Path) -> None:
    """As a Python module, so that loading the library needs no parser of C."""
    import cffi

    ffi, prototypes = cffi.FFI(), [f"{prototype};" for prototype in _EXPORT.findall(source)]
    ffi.cdef("\n".join([*_ARRAY_TYPE.findall(source), *prototypes]))
    ffi.set_source(path.stem, None)
    ffi.compile(str(path.parent))


class Library:
    """A loaded shared library. Raises OSError if the system will not load it."""

    def __init__(self, path: Path, interface: Path, source: str) -> None:
        self.source = source
        exec(interface.read_bytes(), module := dict[str, Any]())
        self._ffi: _cffi_backend.FFI = module["ffi"]
        self._elements = {dtype: self._ffi.typeof(name) for dtype, name in _ELEMENTS.items()}
        self._handle = self._ffi.dlopen(str(path), getattr(_cffi_backend, "RTLD_NODELETE", 0))
        _NEVER_UNLOADED.append(self._handle)

    def call(self, function: str, *arguments: Any) -> Any:
        """Call a function, without the GIL. A returned C string comes back as text."""
        converted = [self._array(a) if isinstance(a, np.ndarray) else a for a in arguments]
        result = getattr(self._handle, function)(*converted)
        if isinstance(result, self._ffi.CData):
            return os.fsdecode(self._ffi.string(result))
        return result

    def _array(self, array: NDArray[Any]) -> tuple[object, int, int]:
        """With more than two axes, the first gives the rows and all the others the columns."""
        flags, shape = array.flags, array.shape
        if not (flags.c_contiguous and flags.aligned and shape):
            raise TypeError(
                "A kernel takes only aligned, row-major arrays of one axis or more. Pass a copy "
                "from np.ascontiguousarray."
            )
        if (element := self._elements.get(array.dtype)) is None:
            raise TypeError(
                f"A kernel cannot take an array of {array.dtype}. Convert it to one of "
                f"{', '.join(map(str, _ELEMENTS))}."
            )
        return self._ffi.from_buffer(element, cast("bytes", array)), shape[0], math.prod(shape[1:])
