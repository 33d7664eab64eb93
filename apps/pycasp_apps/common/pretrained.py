"""Pretrained networks: which they are, where they come from, and the checks on them.

A model is the file that the configuration names, or else the one in `model_dir`, or else the one in
the Hugging Face hub's cache, which is downloaded if need be.
"""

import contextlib
import functools
import itertools
import os
import queue
import shlex
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp.config import PATH_VARIABLES, settings
from pycasp_apps.common.files import replacing
from pycasp_apps.common.stamps import sha256, stamp

PROBE_SECONDS = 4.0  # How long an ordinary run waits to hear from the hub.
PATIENT_SECONDS = 30.0  # How long `pycasp models download` does.

_QUICK_BYTES = 1_000_000  # A smaller model compiles too quickly to be worth a message.


class ModelError(pycasp.PyCASPError):
    """A model is missing, damaged or of the wrong shape."""


class NotDownloadedError(ModelError):
    """The hub did not give a model for which the user had named no file."""


class Pretrained(NamedTuple):
    role: str
    credit: str
    repository: str
    filename: str
    revision: str
    size: int
    sha256: str
    takes: tuple[int, ...]
    gives: tuple[int | None, ...]
    """Both shapes are those of one row of a batch. None is any length."""

    @property
    def key(self) -> str:
        """In the configuration."""
        return f"{self.role}_model"

    @property
    def local_name(self) -> str:
        """In a `model_dir`. With the hash in it, one folder can serve several releases."""
        return f"{self.role}-{self.sha256[:8]}.onnx"


SEGMENTATION = Pretrained(
    role="segmentation",
    credit="pyannote segmentation-3.0 (Plaquet and Bredin, 2023), MIT licence",
    repository="onnx-community/pyannote-segmentation-3.0",
    filename="onnx/model.onnx",
    revision="733a93b6473d019a773298e08cefa686894b1854",
    size=5_986_908,
    sha256="057ee564753071c0b09b5b611648b50ac188d50846bff5f01e9f7bbf1591ea25",
    takes=(1, 160_000),
    gives=(589, 7),
)
SPEAKER = Pretrained(
    role="speaker",
    credit="CAM++ of 3D-Speaker (Wang et al., 2023), Apache 2.0 licence",
    repository="csukuangfj/speaker-embedding-models",
    filename="3dspeaker_speech_campplus_sv_zh_en_16k-common_advanced.onnx",
    revision="0743f301363dec56491a490f6d6cbc9d67f9a3bf",
    size=28_281_164,
    sha256="aa3cfc16963a10586a9393f5035d6d6b57e98d358b347f80c2a30bf4f00ceba2",
    takes=(200, 80),  # Exports differ in how they pool what is left over from 200 frames.
    gives=(None,),
)
MODELS = (SEGMENTATION, SPEAKER)

_announced: set[str] = set()
"""The fallbacks that this process has warned of. The hub is not asked again after one."""
_loaded: dict[str, tuple[object, pycasp.Network]] = {}
"""By role: what the network that was used last was made from, and that network."""
_told_of_compiling = threading.Lock()


def load(model: Pretrained, *, backend: str | None = None) -> pycasp.Network:
    """The file is checked at every call, and opened again only if something has changed."""
    path = locate(model) or _from_hub(model, PROBE_SECONDS)
    key = path, _checked_digest(model, path), backend or settings("Network")
    if model.role not in _loaded or _loaded[model.role][0] != key:
        _loaded[model.role] = key, _open(model, path, backend)
    return _loaded[model.role][1]


def load_if_possible(
    model: Pretrained, fallback: str, *, may_download: bool = True
) -> pycasp.Network | None:
    """None if the hub does not give it. The `fallback` is then told, once, as a warning."""
    if (fallback in _announced or not may_download) and locate(model) is None:
        return None
    try:
        return load(model)
    except NotDownloadedError as error:
        _announce(fallback, error)
        return None
    except pycasp.BackendError as error:  # The kernels may still have their GPU.
        _announce("Running the networks on the CPU.", error)
        return load(model, backend="auto")


def shipped(path: Path) -> pycasp.Network:
    """One of our own small networks. They run on the CPU, beside any GPU."""
    backend = settings("Network").backend
    return _shipped(path, "auto" if backend == "cuda" else backend)


@functools.cache
def _shipped(path: Path, backend: str) -> pycasp.Network:
    return pycasp.Network(path, backend=backend)


def locate(model: Pretrained) -> Path | None:
    """The file that would be used, or None if it would have to be downloaded."""
    if named := named_file(model):
        return named
    folder = settings().model_dir
    return folder / model.local_name if folder else _in_hub_cache(model)


def named_file(model: Pretrained) -> Path | None:
    path: Path | None = getattr(settings(), model.key)
    return path


def download(model: Pretrained, folder: Path | None) -> Path:
    """Put an intact copy in the folder, or else in the hub's cache."""
    copy = folder and folder / model.local_name
    if copy and copy.is_file() and sha256(copy) == model.sha256:
        return copy
    path = _in_hub_cache(model)
    if path is None or sha256(path) != model.sha256:
        path = _from_hub(model, PATIENT_SECONDS, replace=path is not None)
        _checked_digest(model, path)
    if not copy:
        return path
    copy.parent.mkdir(parents=True, exist_ok=True)
    with replacing(copy) as file:
        file.write(path.read_bytes())
    return copy


def run(
    model: Pretrained, network: pycasp.Network, rows: Iterable[NDArray[np.float32]]
) -> Iterator[NDArray[np.float32]]:
    """The network's output for each row. They go through it in batches, on all the cores."""
    remaining = iter(rows)
    for first in remaining:
        prepare(network, first.shape)
        for result in network.map_rows(itertools.chain([first], remaining)):
            yield _output(model, network, result)


def prepare(network: pycasp.Network, row: tuple[int, ...]) -> None:
    """For rows of this shape. The first time that this means a wait, the user is told why."""

    def tell() -> None:
        found = stamp(network.path)  # A cluster's node has no such file, and tells nobody.
        if found and found.size > _QUICK_BYTES and _told_of_compiling.acquire(False):
            message = "Compiling for this machine. That takes a few seconds, and is done only once."
            print(message, file=sys.stderr)

    declared, *_ = network.inputs.values()
    network.prepare((next(iter(declared), None) or 1, *row), on_compile=tell)


@contextlib.contextmanager
def preparing(model: Pretrained, network: pycasp.Network | None) -> Iterator[None]:
    """A block beside which a network is compiled, or loaded from the cache."""
    with ThreadPoolExecutor(1) as beside:
        if network is not None and settings("Network").threads != 1:
            beside.submit(prepare, network, model.takes)  # Any fault shows again when it is run.
        yield


def _announce(fallback: str, cause: Exception) -> None:
    if fallback not in _announced:
        _announced.add(fallback)
        warnings.warn(f"{fallback} {cause}", pycasp.PyCASPWarning, stacklevel=4)


def _output(model: Pretrained, network: pycasp.Network, result: Any) -> NDArray[np.float32]:
    output: NDArray[np.float32] = result[0] if isinstance(result, tuple) else result
    if not _agree(output.shape, model.gives):
        raise _wrong_shape(model, network, f"gave {(None, *output.shape)}")
    if not np.isfinite(output).all():
        raise ModelError(f"{network.path} gave NaN or infinity, so it may be damaged.")
    return output


def _open(model: Pretrained, path: Path, backend: str | None) -> pycasp.Network:
    try:
        network = pycasp.Network(path, backend=backend, precision="int8")
    except ValueError as error:
        raise ModelError(str(error)) from None
    inputs, (output, *_) = list(network.inputs.values()), network.outputs.values()
    is_batch = len(inputs) == 1 and inputs[0][:1] in [(None,), (1,)]
    if not (is_batch and _agree(inputs[0][1:], model.takes) and _agree(output[1:], model.gives)):
        raise _wrong_shape(
            model, network, f"takes {' and '.join(map(str, inputs))} and gives {output}"
        )
    return network


def _agree(found: tuple[int | None, ...], wanted: tuple[int | None, ...]) -> bool:
    pairs = zip(found, wanted, strict=False)
    return len(found) == len(wanted) and all(a == b or None in (a, b) for a, b in pairs)


def _wrong_shape(model: Pretrained, network: pycasp.Network, finding: str) -> ModelError:
    return ModelError(
        f"{network.path} is not a {model.role} model, which takes {(None, *model.takes)} and gives "
        f"{(None, *model.gives)}, where None is any length. It {finding}. Name another file."
    )


def _checked_digest(model: Pretrained, path: Path) -> str:
    """The file's hash, which must be the pinned one unless the user named the file."""
    folder = f" {shlex.quote(str(path.parent))}" if path.parent == settings().model_dir else ""
    fix = f"Run `pycasp models download{folder}` to get it."
    if is_named := path == named_file(model):
        fix = f"Correct {PATH_VARIABLES[model.key]}, or {model.key} in the configuration."
    try:
        digest = sha256(path)
    except OSError as error:
        message = f"Cannot read the {model.role} model {path}: {error.strerror}. {fix}"
        raise ModelError(message) from None
    if not is_named and digest != model.sha256:
        raise ModelError(f"The {model.role} model {path} is damaged: its hash is wrong. {fix}")
    return digest


def _hub() -> ModuleType:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # It reads this when it is imported.
    import huggingface_hub.constants

    return huggingface_hub


def _in_hub_cache(model: Pretrained) -> Path | None:
    """By the cache's documented layout. Asking the client would import all its HTTP code."""
    repository = f"models--{model.repository.replace('/', '--')}"
    path = Path(
        _hub().constants.HF_HUB_CACHE, repository, "snapshots", model.revision, model.filename
    )
    return path if path.is_file() else None


def _from_hub(model: Pretrained, wait: float, *, replace: bool = False) -> Path:
    hub = _hub()
    place = {"repo_id": model.repository, "filename": model.filename, "revision": model.revision}
    try:
        if hub.constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        _probe(hub, hub.hf_hub_url(**place), wait)
        size = f"{model.size / 1e6:.0f} MB"
        print(f"Downloading the {model.role} model ({size}) from the hub.", file=sys.stderr)
        return Path(hub.hf_hub_download(**place, force_download=replace))
    except Exception as error:  # The client lets through those of whichever HTTP library it uses.
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"the hub answered {status}" if status else str(error).partition("\n")[0]
        raise NotDownloadedError(
            f"The {model.role} model cannot be downloaded ({cause.rstrip('.')}). Run `pycasp "
            "models download FOLDER` on a machine that reaches the hub, and set PYCASP_MODEL_DIR "
            "to a copy of that folder."
        ) from error


def _probe(hub: ModuleType, url: str, wait: float) -> None:
    """Raises unless the hub offers the file in time. Its client would go on trying for minutes.

    The question is put on another thread, since no time-out covers looking up a host's name.
    """
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(hub.get_hf_file_metadata(url, timeout=2 * wait))
        except Exception as error:
            answers.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        answer = answers.get(timeout=wait)
    except queue.Empty:
        raise TimeoutError(f"the hub did not answer in {wait:g} s") from None
    if isinstance(answer, Exception):
        raise answer
