"""Pretrained networks: which they are, where they come from, and the checks on them.

A model is the file that the configuration names, or else the one in `model_dir`, or else the one in
the Hugging Face hub's cache, which is downloaded if need be.
"""

import contextlib
import functools
import itertools
import queue
import re
import shlex
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

import pycasp
from pycasp import settings
from pycasp.io import atomic_write, file_sha256, file_stamp

PROBE_SECONDS = 4.0  # How long an ordinary run waits to hear from the hub.
PATIENT_SECONDS = 30.0  # How long `pycasp models download` waits.
RATE_LIMIT_SECONDS = 300.0  # The hub's window for a rate limit, which that command waits out.

_QUICK_BYTES = 1_000_000  # A smaller model compiles too quickly to be worth a message.
_BRIEF_BYTES = 10_000_000
_MAX_PAUSE_SECONDS = 30

# Xet, the client's own protocol for large files, ignores HF_ENDPOINT and every time-out.
_CLIENT_SETTINGS = {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
_FROM_ELSEWHERE = (
    "Run `pycasp models download{} FOLDER` on a machine that reaches the hub, and set "
    "PYCASP_MODEL_DIR to a copy of that folder."
)

Answer = TypeVar("Answer")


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
        """The key that names its file in the configuration."""
        return f"{self.role}_model"

    @property
    def local_name(self) -> str:
        """Its name in a `model_dir`. The hash lets one folder serve several releases."""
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
"""By role, the network that was used last, after the file and settings that it was made from."""
_told_of_compiling = threading.Lock()
_using_client = threading.Lock()


def load(model: Pretrained, *, backend: str | None = None) -> pycasp.Network:
    """The file is checked at every call, and opened again only if something has changed."""
    path = locate(model) or _from_hub(model, PROBE_SECONDS, PROBE_SECONDS)
    key = path, _checked_digest(model, path), backend or settings("Network")
    if model.role not in _loaded or _loaded[model.role][0] != key:
        _loaded[model.role] = key, _open(model, path, backend)
    return _loaded[model.role][1]


def load_if_possible(
    model: Pretrained, fallback: str, *, may_download: bool = True
) -> pycasp.Network | None:
    """None if the model cannot be downloaded. A warning then says `fallback`, once."""
    if (fallback in _announced or not may_download) and locate(model) is None:
        return None
    try:
        return load(model)
    except NotDownloadedError as error:
        _announce(fallback, error)
        return None


def shipped(path: Path) -> pycasp.Network:
    """One of our own small networks. They run on the CPU, beside any GPU."""
    backend = settings("Network").backend
    return _shipped(path, backend if backend in ("openmp", "numpy") else "auto")


@functools.cache
def _shipped(path: Path, backend: str) -> pycasp.Network:
    return pycasp.Network(path, backend=backend)


def locate(model: Pretrained) -> Path | None:
    """The file that would be used, or None if it would have to be downloaded."""
    if named := named_file(model):
        return named
    if folder := settings().model_dir:
        return folder / model.local_name
    return cached if file_stamp(cached := _in_hub_cache(model)) else None


def named_file(model: Pretrained) -> Path | None:
    path: Path | None = getattr(settings(), model.key)
    return path


def download(model: Pretrained, folder: Path | None) -> Path:
    """Put an intact copy in the folder, or else in the hub's cache."""

    def is_intact(path: Path) -> bool:
        return bool(file_stamp(path)) and file_sha256(path) == model.sha256

    def fetched(cache: Path | None) -> Path:
        if is_intact(path := _in_hub_cache(model)):
            return path
        replace = cache is None and bool(file_stamp(path))
        path = _from_hub(model, PATIENT_SECONDS, RATE_LIMIT_SECONDS, cache=cache, replace=replace)
        if not is_intact(path):
            raise _arrived_damaged(model)
        return path

    if folder is None:
        return fetched(None)
    if not is_intact(copy := folder / model.local_name):
        folder.mkdir(parents=True, exist_ok=True)
        with (
            atomic_write(copy) as file,
            tempfile.TemporaryDirectory(prefix=".pycasp-", dir=folder) as cache,
        ):
            file.write(fetched(Path(cache)).read_bytes())
    return copy


def download_all(files: Sequence[Pretrained], cache: Path | None) -> dict[str, Path]:
    """The files of one repository, by name. Those that have a hash are checked against it."""
    found = {}
    for file in sorted(files, key=lambda file: file.size):  # A fault shows before the long wait.
        if not file_stamp(path := _in_hub_cache(file)):
            path = _from_hub(file, PATIENT_SECONDS, PROBE_SECONDS, cache=cache)
        if file.sha256 and file_sha256(path) != file.sha256:
            path = _from_hub(file, PATIENT_SECONDS, PROBE_SECONDS, cache=cache, replace=True)
            if file_sha256(path) != file.sha256:
                raise _arrived_damaged(file)
        found[file.filename] = path
    return found


def files_of(model: Pretrained, wanted: re.Pattern[str]) -> tuple[str, dict[str, int]]:
    """The newest revision of a model's repository, and the size of each wanted file in it."""

    def ask(hub: ModuleType) -> tuple[str, dict[str, int]]:
        info = hub.model_info(model.repository, timeout=PATIENT_SECONDS)
        names = [each.rfilename for each in info.siblings if wanted.fullmatch(each.rfilename)]
        urls = (hub.hf_hub_url(model.repository, name, revision=info.sha) for name in names)
        sizes = (hub.get_hf_file_metadata(url).size or 0 for url in urls)
        return info.sha, dict(zip(names, sizes, strict=True))

    try:
        with _client() as hub:
            return ask(hub)
    except Exception as error:  # The client lets its HTTP library's errors through.
        answer = getattr(error, "response", None)
        cause = (
            str(error).partition("\n")[0]
            if answer is None
            else f"the hub answered {answer.status_code}"
        )
        raise _not_downloaded(model, cause, f"Check the name {model.repository}.") from error


def _arrived_damaged(model: Pretrained) -> ModelError:
    return ModelError(
        f"The {model.role} model arrived damaged: its hash is wrong. Try again, and check any "
        "proxy or HF_ENDPOINT that it came through."
    )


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
    """Compile the network for rows of this shape. The first long wait is explained to the user."""

    def tell() -> None:
        found = file_stamp(network.path)  # A cluster's node has no such file, and tells nobody.
        if found and found.size > _QUICK_BYTES and _told_of_compiling.acquire(False):
            message = "Compiling for this machine. That takes a few seconds, and is done only once."
            print(message, file=sys.stderr)

    declared, *_ = network.inputs.values()
    network.prepare((next(iter(declared), None) or 1, *row), on_compile=tell)


@contextlib.contextmanager
def preparing(model: Pretrained, network: pycasp.Network | None) -> Iterator[None]:
    """While the block runs, another thread compiles the network or loads it from the cache."""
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
        fix = f"Correct PYCASP_{model.key.upper()}, or {model.key} in the configuration."
    try:
        digest = file_sha256(path)
    except OSError as error:
        message = f"Cannot read the {model.role} model {path}: {error.strerror}. {fix}"
        raise ModelError(message) from None
    if not is_named and digest != model.sha256:
        raise ModelError(f"The {model.role} model {path} is damaged: its hash is wrong. {fix}")
    return digest


def _in_hub_cache(model: Pretrained) -> Path:
    """Its path by the cache's documented layout. Asking the client would import its HTTP code."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = f"models--{model.repository.replace('/', '--')}"
    return Path(HF_HUB_CACHE, repository, "snapshots", model.revision, model.filename)


@contextlib.contextmanager
def _client() -> Iterator[ModuleType]:
    """The hub's client, with our settings until the block ends.

    It reads the environment only when it is imported, which the user's program may have done.
    """
    import huggingface_hub.constants

    with _using_client:
        constants = vars(huggingface_hub.constants)
        before = {name: constants[name] for name in _CLIENT_SETTINGS}
        constants.update(_CLIENT_SETTINGS)
        try:
            yield huggingface_hub
        finally:
            constants.update(before)


def _from_hub(
    model: Pretrained,
    wait: float,
    patience: float,
    *,
    cache: Path | None = None,
    replace: bool = False,
) -> Path:
    """It waits `wait` seconds for an answer, and `patience` seconds for a rate limit to end."""
    deadline, tries = time.monotonic() + patience, itertools.count()
    while True:
        try:
            with _client() as hub:
                return _fetch(hub, model, wait, cache, replace)
        except NotDownloadedError:
            raise
        except Exception as error:  # The client lets its HTTP library's errors through.
            answer = getattr(error, "response", getattr(error.__cause__, "response", None))
            if answer is None:
                raise _not_downloaded(model, str(error).partition("\n")[0]) from error
            if answer.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                raise _not_downloaded(model, f"the hub answered {answer.status_code}") from error
            pause = min(2 ** next(tries), _MAX_PAUSE_SECONDS)
            if (asked := answer.headers.get("Retry-After", "")).isdecimal():
                pause = max(pause, int(asked))
            if time.monotonic() + pause > deadline:
                fix = "Try again in a few minutes, or set HF_TOKEN, which has a limit of its own."
                raise _not_downloaded(model, "the hub has had too many requests", fix) from error
        print(f"The hub has had too many requests. Asking again in {pause} s.", file=sys.stderr)
        time.sleep(pause)


def _fetch(
    hub: ModuleType, model: Pretrained, wait: float, cache: Path | None, replace: bool
) -> Path:
    if hub.constants.HF_HUB_OFFLINE:
        raise ConnectionError("HF_HUB_OFFLINE is set")
    place = {"repo_id": model.repository, "filename": model.filename, "revision": model.revision}
    token = _in_time(functools.partial(_probe, hub, hub.hf_hub_url(**place), wait), wait)
    size = f"{model.size / 1e6:.0f} MB"
    if model.takes or model.size > _BRIEF_BYTES:  # Not for each small file of a model with many.
        print(f"Downloading the {model.role} model ({size}) from the hub.", file=sys.stderr)
    try:
        return Path(
            hub.hf_hub_download(**place, token=token, cache_dir=cache, force_download=replace)
        )
    except OSError as error:
        if error.errno is None:  # The client's errors about the network are of this class too.
            raise
        folder = cache.parent if cache else hub.constants.HF_HUB_CACHE
        fix = "Choose another folder." if cache else "Set HF_HUB_CACHE to another folder."
        raise _not_downloaded(model, f"cannot write in {folder}: {error.strerror}", fix) from error


def _not_downloaded(model: Pretrained, cause: str, fix: str = "") -> ModelError:
    fix = fix or _FROM_ELSEWHERE.format("" if model.takes else f" --asr {model.repository}")
    return NotDownloadedError(
        f"The {model.role} model cannot be downloaded ({cause.rstrip('.')}). {fix}"
    )


def _probe(hub: ModuleType, url: str, wait: float) -> bool | None:
    """Ask for the file's first byte, since a firewall may pass the hub and block its storage.

    Gives the client's `token` argument that got it: False for no token, or None for the user's.
    The hub refuses a stale token even for a public file, so the user's is the second choice.
    """

    def ask(headers: dict[str, str]) -> Any:
        options = {"timeout": 2 * wait, "follow_redirects": True}
        headers |= {"Range": "bytes=0-0"}
        with hub.get_session().stream("GET", url, headers=headers, **options) as answer:
            return answer

    if (answer := ask(hub.utils.build_hf_headers(token=False))).is_success:
        return False
    if "authorization" in (headers := hub.utils.build_hf_headers()):
        second = ask(headers)
        if second.is_success or second.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            answer = second
    answer.raise_for_status()
    return None


def _in_time(ask: Callable[[], Answer], wait: float) -> Answer:
    """Call `ask` on another thread, and give up after `wait` seconds.

    The client would go on trying for minutes, and no time-out covers looking up a host's name.
    """
    answers: queue.SimpleQueue[Answer | Exception] = queue.SimpleQueue()

    def relay() -> None:
        try:
            answers.put(ask())
        except Exception as error:
            answers.put(error)

    threading.Thread(target=relay, daemon=True).start()
    try:
        answer = answers.get(timeout=wait)
    except queue.Empty:
        raise TimeoutError(f"the hub did not answer in {wait:g} s") from None
    if isinstance(answer, Exception):
        raise answer
    return answer
