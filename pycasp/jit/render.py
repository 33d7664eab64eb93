"""Mako templates to source text."""

import contextlib
import functools
import io
import os
import pickle
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import xxhash

from pycasp.errors import CompilerError, ConfigurationError

_TEMPLATES = Path(__file__).parent.parent / "templates"

# Mako parses with `ast`, which in Python 3.11 fails now and then if two threads use it at once.
_one_at_a_time = threading.Lock()


def _unlock_in_child() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


class Source(NamedTuple):
    """Source text that is rendered only if the cache lacks its library."""

    key: str
    """Equal only for equal texts."""
    text: Callable[[], str]

    @classmethod
    def of_text(cls, text: str) -> "Source":
        return cls(text, lambda: text)

    @classmethod
    def of_template(
        cls,
        template: str,
        variables: Mapping[str, object],
        overrides: Path | None = None,
        extra: Path | None = None,
    ) -> "Source":
        """Our own templates read only their variables, so those make the key.

        Other people's may depend on anything, so they are always rendered.
        """
        if not (overrides or extra):
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError, ValueError):
                key = digest((template, variables, _our_templates()))
                return cls(key, lambda: render(template, variables))
        return cls.of_text(render(template, variables, overrides, extra))


def digest(value: object) -> str:
    """24 hexadecimal digits that stand for all of a value, where its repr may leave parts out."""
    pickler = pickle.Pickler(pickled := io.BytesIO(), 4)
    pickler.fast = True  # Equal values then give equal bytes, whichever objects they share.
    pickler.dump(value)
    return xxhash.xxh3_128_hexdigest(pickled.getbuffer())[:24]


def templates_digest(overrides: Path | None) -> str:
    """Of all our templates, and of any that take their places."""
    return _our_templates() + (_folder_digest(overrides) if overrides else "")


@functools.cache
def _our_templates() -> str:
    return _folder_digest(_TEMPLATES)


def _folder_digest(folder: Path) -> str:
    return digest([(path.name, path.read_bytes()) for path in sorted(folder.rglob("*.mako"))])


def render(
    template: str,
    variables: Mapping[str, object],
    overrides: Path | None = None,
    extra: Path | None = None,
) -> str:
    """Render `template`, such as "openmp/gmm_diag.c.mako".

    A file of the same relative name under `overrides` takes the place of ours, whether it is
    the template itself or one that it includes. `extra` holds another package's own templates.
    """
    from mako.lookup import TemplateLookup  # A warm start does without it.

    if overrides is not None and not overrides.is_dir():
        raise ConfigurationError(
            f"template_path is {overrides}, which is not a folder. Correct it, or set it to "
            "null to use PyCASP's own templates."
        )
    folders = [str(folder) for folder in (overrides, extra, _TEMPLATES) if folder is not None]
    lookup = TemplateLookup(folders, strict_undefined=True, input_encoding="utf-8")
    try:
        with _one_at_a_time:
            source: str = lookup.get_template(template).render(**variables)
    except Exception as error:  # A template can hold any Python.
        raise CompilerError(
            f"Cannot render the template {template} from {' or '.join(folders)}: "
            f"{type(error).__name__}: {error}"
        ) from error
    # Mako's own lines leave gaps behind them.
    return re.sub(r"\n{3,}", "\n\n", source).strip() + "\n"
