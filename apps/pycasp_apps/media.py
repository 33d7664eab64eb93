"""What the applications need of a recording besides its mono samples."""

from pycasp.io.containers import open_container

__all__ = ["open_container"]
