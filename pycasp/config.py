"""YAML files and the environment, resolved into frozen settings.

Each source is read into a layer, {section: {key: value}}, whose section "" holds the top-level
keys. Layers are applied weakest first, and within a layer a component's section goes on top.
"""

import codecs
import difflib
import functools
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs
import yaml

from pycasp import deferral, limits
from pycasp.errors import ConfigurationError

# They are found by their files, so that adding one changes nothing here.
_PACKAGE = Path(__file__).parent
COMPONENTS = sorted(path.parent.name for path in _PACKAGE.glob("specializers/*/__init__.py"))
_BACKENDS = sorted(
    {"auto"}
    | {p.stem.removesuffix("_backend").replace("_", "-") for p in _PACKAGE.glob("*/*_backend.py")}
)
_MAP = "MapReduce"  # Its keys are checked by `map`, since most of them are mrjob's.
# The keys that name a path on this machine, and the environment variable that overrides each.
PATH_VARIABLES = {
    key: f"PYCASP_{key.upper()}"
    for key in ("cache_dir", "model_dir", "segmentation_model", "speaker_model")
}
# A process that is configured with `as_mapping` must unset these, which would override it.
OWN_VARIABLES = (
    "PYCASP_BACKEND",
    "PYCASP_CONFIG",
    "PYCASP_ENCODING",
    "PYCASP_ASR_MODEL",
    *PATH_VARIABLES.values(),
)
_VARIABLES = ("OMP_NUM_THREADS", "CC", *OWN_VARIABLES)
_MAX_THREADS = 1024  # OpenMP ends the process when it cannot start the threads asked for.

_Layer = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Settings:
    """What one component runs with. None leaves the choice to PyCASP."""

    backend: str = "auto"
    autotune: bool = False
    template_path: Path | None = None
    cuda_device_id: int = 0
    opencl_device_id: int = 0
    threads: int | None = None
    cache_dir: Path | None = None
    compiler: str | None = None
    encoding: str | None = field(default=None, compare=False)
    """Of text files that are not Unicode."""
    model_dir: Path | None = field(default=None, compare=False)
    segmentation_model: Path | None = field(default=None, compare=False)
    speaker_model: Path | None = field(default=None, compare=False)
    asr_model: str | None = field(default=None, compare=False)
    """A Whisper repository on the hub, or a folder."""
    files: tuple[Path, ...] = field(default=(), compare=False)
    """The configuration files that were read, weakest first."""


_configured: tuple[_Layer, tuple[Path, ...]] | None = None


def configure(path_or_mapping: str | os.PathLike[str] | Mapping[str, Any] | None) -> None:
    """Use a YAML file, or a mapping with the same keys, for every later call in this process.

    It replaces what an earlier call gave; None forgets that. Environment variables and the
    `backend` argument of a component still come first.
    """
    global _configured
    deferral.settle()
    if path_or_mapping is None:
        _configured = None
    elif isinstance(path_or_mapping, Mapping):
        _configured = _parse(path_or_mapping, "The configuration", Path()), ()
    elif isinstance(path_or_mapping, str | os.PathLike):
        path = Path(path_or_mapping).expanduser().absolute()
        _configured = _read(path), (path,)
    else:
        raise ConfigurationError(
            f"configure takes a path or a mapping, not {type(path_or_mapping).__name__}."
        )
    _resolve.cache_clear()


def settings(component: str = "") -> Settings:
    """The settings now in force for a component, or the top-level ones."""
    return _resolve(component.lower(), *(os.environ.get(name, "").strip() for name in _VARIABLES))


def map_options() -> dict[str, Any]:
    """The configuration's MapReduce section."""
    layers, _ = _layers(os.environ.get("PYCASP_CONFIG", "").strip())
    return {key: value for layer in layers for key, value in layer.get(_MAP, {}).items()}


def as_mapping() -> dict[str, Any]:
    """What `configure` needs to run the components as they run here, with a node's own threads."""
    keys = [key for key, _ in _COMPONENT_KEYS.values()]
    return {key: getattr(settings(), key) for key in ("encoding", "asr_model", *PATH_VARIABLES)} | {
        component: {key: getattr(settings(component), key) for key in keys}
        for component in COMPONENTS
    }


def backend_name(value: object) -> str:
    """The standard spelling of a back end's name."""
    name = str(value).strip().lower()
    if name == "cilk":  # The thesis's name for its CPU back end.
        return "openmp"
    if name not in _BACKENDS:
        raise ConfigurationError(f"Unknown back end {value!r}. {suggest(name, _BACKENDS)}")
    return name


def user_folder(find: Callable[..., Path]) -> Path:
    """Our folder by one of platformdirs' functions. With no home, it is relative: "~/..."."""
    try:
        return find("pycasp", appauthor=False)
    except RuntimeError:  # Older releases leave the "~" as it is.
        return Path("~/pycasp")


def _layers(config: str) -> tuple[list[_Layer], list[Path]]:
    user_file = user_folder(platformdirs.user_config_path) / "config.yaml"
    # With no home, the path stays relative, and the working folder must never be searched.
    found = user_file.is_absolute() and os.access(user_file, os.F_OK)
    files = [user_file] if found else []
    if config and _configured is None:
        files.append(Path(config).expanduser().absolute())
    layers = [_read(path) for path in files]
    if _configured is not None:
        layers.append(_configured[0])
        files.extend(_configured[1])
    return layers, files


@functools.lru_cache(maxsize=64)
def _resolve(component: str, *variables: str) -> Settings:
    """The values of `_VARIABLES` are arguments, so that the cache follows changes to them."""
    environment = dict(zip(_VARIABLES, variables, strict=True))
    layers, files = _layers(environment["PYCASP_CONFIG"])
    values: dict[str, Any] = {}
    for layer in layers:
        values |= layer.get("", {}) | layer.get(component, {})
    if backend := environment["PYCASP_BACKEND"]:
        values["backend"] = _check("PYCASP_BACKEND", backend_name, backend)
    if model := environment["PYCASP_ASR_MODEL"]:
        values["asr_model"] = model
    if encoding := environment["PYCASP_ENCODING"]:
        values["encoding"] = _check("PYCASP_ENCODING", _encoding, encoding)
    for key, variable in PATH_VARIABLES.items():
        if path := environment[variable]:
            values[key] = _check(variable, _path, path).absolute()
    if threads := environment["OMP_NUM_THREADS"]:  # It may list a count for each level of nesting.
        values["threads"] = _check("OMP_NUM_THREADS", _thread_count, threads.split(",")[0])
    return Settings(**values, compiler=environment["CC"] or None, files=tuple(files))


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        first = {key.value.lower(): key for key in reversed(keys)}
        for key in keys:
            if first[key.value.lower()] is not key:
                problem = f"{key.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _read(path: Path) -> _Layer:
    try:
        with path.open("rb") as file:
            content = file.read(limits.MAX_YAML_BYTES + 1)
        if len(content) > limits.MAX_YAML_BYTES:
            raise ValueError(f"it passes the limit of {limits.MAX_YAML_BYTES:,} bytes")
        document = yaml.load(content, _Loader)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot read the configuration file {path}: {error.strerror}."
        ) from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Write one `key: value` to a line, and indent with spaces."
        if "\N{NO-BREAK SPACE}".encode() in content:  # From a web page, and invisible.
            advice = "Replace the file's no-break spaces with ordinary ones."
        raise ConfigurationError(f"{path}{line}: {error.problem}. {advice}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigurationError(f"{path} cannot be read as YAML in UTF-8: {reason}.") from error
    return _parse(document, str(path), path.parent)


def _parse(document: object, where: str, folder: Path, section: str = "") -> _Layer:
    """Check one mapping. Paths in it are relative to `folder`."""
    layer: _Layer = {section: {}}
    if document is None:
        return layer
    if not isinstance(document, Mapping):
        raise ConfigurationError(
            f"{where}: expected `key: value` lines, such as `backend: openmp`."
        )
    known = list(_COMPONENT_KEYS) if section else [*_KEYS, *COMPONENTS, _MAP]
    for typed, value in document.items():
        key = str(typed).strip().lower()
        if not section and key in COMPONENTS:
            layer |= _parse(value, f"{where}, under {typed}", folder, key)
        elif not section and key == _MAP.lower():
            if not isinstance(value, Mapping | None):
                raise ConfigurationError(f"{where}: {_MAP} takes lines such as `runner: local`.")
            layer[_MAP] = {str(k).strip().lower(): v for k, v in (value or {}).items()}
        elif key not in known:
            advice = "It belongs at the top level." if key in _KEYS else suggest(key, known)
            raise ConfigurationError(f"{where}: unknown key {typed!r}. {advice}")
        elif value is not None:
            name, convert = _KEYS[key]
            value = _check(f"{where}: {key}", convert, value)
            value = (folder / value).absolute() if convert is _path else value
            if (earlier := layer[section].setdefault(name, value)) != value:
                raise ConfigurationError(
                    f"{where}: `{typed}: {value}` conflicts with an earlier key, which sets "
                    f"{name} to {earlier}. Keep only one of them."
                )
    return layer


def _check(where: str, convert: Callable[[object], Any], value: object) -> Any:
    try:
        if isinstance(value, list | dict):
            raise ConfigurationError(f"Expected a single value, not a {type(value).__name__}.")
        return convert(value)
    except ConfigurationError as error:
        raise ConfigurationError(f"{where}: {error}") from None


def suggest(word: str, known: Collection[str], otherwise: str = "") -> str:
    spelling = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word, spelling, n=1) or [n for n in spelling if word in n]
    if near:
        return f"Did you mean {spelling[near[0]]!r}?"
    return otherwise or f"Choose from {', '.join(known)}."


def _switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false"):
        raise ConfigurationError(f"Expected true or false, not {value!r}.")
    return text == "true"


def _whole_number(value: object, low: int, high: int) -> int:
    text = str(value).strip()
    if not (text.isdecimal() and low <= float(text) <= high):
        raise ConfigurationError(f"Expected a whole number from {low} to {high}, not {value!r}.")
    return int(text)


def _thread_count(value: object) -> int:
    return _whole_number(value, 1, _MAX_THREADS)


def _asr_model(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(
            f"Expected a repository such as openai/whisper-base, or a folder, not {value!r}."
        )
    return str(value)


def _encoding(value: object) -> str:
    name = str(value).strip()
    try:
        "".encode(name)  # Unlike the lookup, this refuses codecs that are not for text.
    except (LookupError, ValueError):
        raise ConfigurationError(
            f"Expected an encoding such as windows-1251, gbk or shift_jis, not {value!r}."
        ) from None
    return codecs.lookup(name).name


def _path(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in str(value):
        raise ConfigurationError(f"Expected a path, not {value!r}.")
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise ConfigurationError(f"{value} names an unknown home. Give the whole path.") from None


# The key in a file: its field in Settings, and the function that checks its value.
_COMPONENT_KEYS: dict[str, tuple[str, Callable[[object], Any]]] = {
    "backend": ("backend", backend_name),
    "name_of_backend_to_use": ("backend", backend_name),  # The thesis's name for it.
    "autotune": ("autotune", _switch),
    "template_path": ("template_path", _path),
    "cuda_device_id": ("cuda_device_id", lambda value: _whole_number(value, 0, 1023)),
    "opencl_device_id": ("opencl_device_id", lambda value: _whole_number(value, 0, 1023)),
}
_KEYS = _COMPONENT_KEYS | {
    "threads": ("threads", _thread_count),
    "encoding": ("encoding", _encoding),
    "asr_model": ("asr_model", _asr_model),
    **{key: (key, _path) for key in PATH_VARIABLES},
}
