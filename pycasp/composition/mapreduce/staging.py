"""Items that name files in HDFS, which a function is given as copies on its own node."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pycasp.io import hdfs

Copies = Mapping[str, str | OSError]

_ITEMS_AT_ONCE = 16  # They share the start of a JVM, and the node's temporary folder.


def uris_in(item: Any) -> list[str]:
    return [part for part in (item if isinstance(item, tuple) else [item]) if hdfs.is_uri(part)]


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
    parts = [copies[part] if hdfs.is_uri(part) else part for part in item]
    return getattr(item, "_make", tuple)(parts)
