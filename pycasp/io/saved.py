"""Saved models: NumPy's .npz, with one more entry, `pycasp`, that holds a JSON header."""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pycasp.io.files import atomic_write


def write(
    path: str | os.PathLike[str],
    kind: str,
    version: int,
    facts: Mapping[str, object],
    arrays: Mapping[str, Any],
) -> None:
    """Save a model of this kind, such as "GMM". The `facts` go into the JSON header."""
    header = json.dumps({"kind": kind, "version": version, **facts})
    with atomic_write(path) as file:
        np.savez(file, pycasp=np.array(header), **arrays)


def read(
    path: str | os.PathLike[str], kind: str, newest_version: int
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """The header and the arrays of a file that `write` made."""
    with Path(path).open("rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("not a whole .npz archive")
            file.seek(0)
            arrays = dict(np.load(file, allow_pickle=False))
            header = json.loads(str(arrays.pop("pycasp")))
            found, version = header["kind"], int(header["version"])
        except Exception as error:  # Damage surfaces as most of zipfile's and NumPy's errors.
            raise damaged(path, kind, error) from error
    if found != kind:
        raise ValueError(f"{os.fspath(path)} holds a saved {found}, not a {kind}.")
    if version > newest_version:
        raise ValueError(
            f"{os.fspath(path)} has format version {version}, and this release reads up to "
            f"{newest_version}. Upgrade PyCASP."
        )
    return header, arrays


def damaged(path: str | os.PathLike[str], kind: str, cause: Exception) -> ValueError:
    """The error to raise for a saved model that cannot be read."""
    reason = f"no entry {cause}" if isinstance(cause, KeyError) else str(cause).rstrip(".")
    return ValueError(f"{os.fspath(path)} is damaged, or was not written by {kind}.save: {reason}.")
