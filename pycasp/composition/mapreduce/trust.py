"""Unpickling without running a stranger's code.

What this user's PyCASP wrote bears a signature, and may hold anything. The rest may hold only data.
"""

import collections
import contextlib
import datetime
import hmac
import io
import os
import pickle
import re
import secrets
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import platformdirs

from pycasp.config import user_folder
from pycasp.io.rttm import Turn

_KEY_BYTES = 32


class Signer:
    """Its key lies among the user's own files. With nowhere to keep one, it makes a passing one."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(_KEY_BYTES)
        path = user_folder(platformdirs.user_state_path) / "resume.key"
        if not path.is_absolute():  # With no home, it would lie in the working folder.
            return
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            # Appending lets jobs that start together all agree on the first key.
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            with os.fdopen(descriptor, "a+b", buffering=0) as file:
                if file.tell() < _KEY_BYTES:
                    file.write(self._key)
                file.seek(0)
                self._key = (file.read(_KEY_BYTES) + self._key)[:_KEY_BYTES]

    def signature(self, message: bytes) -> bytes:
        return hmac.digest(self._key, message, "sha256")

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        return hmac.compare_digest(self.signature(message), signature)


def load_data(message: bytes) -> Any:
    """Numbers, text, containers, paths, times, turns and arrays. Anything else raises."""
    return _DataUnpickler(io.BytesIO(message)).load()


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _MAKERS[f"{module.partition('.')[0]}.{name}"]


class _DataType:
    """Stands in for a dtype, whose own pickle can turn an array's bytes into pointers."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufcSU]\d+", code):
            raise pickle.UnpicklingError(f"{code} is not a plain type")
        self._dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._dtype = self._dtype.newbyteorder(state[1])

    def array(self, buffer: Any) -> Any:
        return np.frombuffer(bytearray(buffer), self._dtype)


_MAKERS: dict[str, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in (complex, range, slice, set, frozenset)},
    **{f"datetime.{name}": getattr(datetime, name) for name in ("date", "datetime", "timedelta")},
    "collections.Counter": collections.Counter,
    "collections.OrderedDict": collections.OrderedDict,
    "pathlib.PosixPath": Path,
    "pathlib.WindowsPath": Path,
    "pathlib.PurePosixPath": PurePosixPath,
    "pathlib.PureWindowsPath": PureWindowsPath,
    "pycasp.Turn": Turn,
    "numpy.dtype": _DataType,
    "numpy.scalar": lambda kind, data: _DataType.array(kind, data)[0],
    "numpy._frombuffer": lambda data, kind, shape, order: _DataType.array(kind, data).reshape(
        shape, order=order
    ),
}
