"""Telling whether files, or whatever else a result was made from, have changed."""

from typing import Any

from pycasp.io.stamps import Stamp, content, digest, sha256, stamp, stamps

__all__ = ["Stamp", "content", "digest", "fingerprint", "sha256", "stamp", "stamps"]


def fingerprint(*values: Any) -> str:
    """A function among them stands for its code too."""
    from pycasp.composition.mapreduce.fingerprint import Fingerprint

    return Fingerprint(values).digest.hex()[:32]
