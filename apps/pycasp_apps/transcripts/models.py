"""Whisper's models: fetching one from the hub, and converting it once to CTranslate2's 8 bits."""

import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import pycasp
from pycasp import settings
from pycasp_apps.common import extras, pretrained
from pycasp_apps.common.pretrained import ModelError, Pretrained
from pycasp_apps.transcripts import encoder

DEFAULT = "openai/whisper-small"
CREDIT = "Whisper (Radford et al., 2023), Apache 2.0 licence"

_ROLE = "speech recognition"
_TOKENIZER = "27fc476bfe7f17299480be2273fc0608e4d5a99aba2ab5dec5374b4482d1a566"
# The revision of each pinned model, the size of its weights, and the SHA-256 of each file.
_PINNED = {
    DEFAULT: (
        "973afd24965f72e36ca33b3055d56a652f456b4d",
        966_995_080,
        {
            "config.json": "e6a2b489da1b5aed65a8eb8d1e7466fa867ad5643a8bc138ba708bd56b2875c4",
            "generation_config.json": (
                "71565b8ef50d0bf7a1193ed4bbed195b94e70c18894d81bba2f1233dcec3ab53"
            ),
            "tokenizer.json": _TOKENIZER,
            "model.safetensors": "1d7734884874f1a1513ed9aa760a4f8e97aaa02fd6d93a3a85d27b2ae9ca596b",
        },
    ),
    "openai/whisper-tiny": (
        "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
        151_061_672,
        {
            "config.json": "ffdccec4f3211f4c63310f2b7098f309fe70f3952cedc5e4d11e43f5b2379b98",
            "generation_config.json": (
                "a5d5325911f16e74001a72fa13d6e208eee51548f994646de1f4b4cc8b35b512"
            ),
            "tokenizer.json": _TOKENIZER,
            "model.safetensors": "7ebd0e69e78190ffe1438491fa05cc1f5c1aa3a4c4db3bc1723adbb551ea2395",
        },
    ),
}
_NEEDED = re.compile(
    r"((generation_|preprocessor_)?config|tokenizer)\.json|vocabulary\.\w+|model\.bin"
    r"|model(-\d+-of-\d+)?\.safetensors"
)
_USUAL_VOCABULARY = 51_865  # That of every multilingual Whisper before large-v3.


def chosen(name: str | os.PathLike[str] | None) -> str:
    """The repository or the folder that is named, or else configured, or else the default."""
    name = os.fspath(name or settings().asr_model or DEFAULT)
    if (folder := Path(name).expanduser()).is_dir():
        return str(folder.resolve())
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        example = f"openai/whisper-{name}" if re.fullmatch(r"[a-z][\w.-]*", name) else DEFAULT
        raise ModelError(
            f"The model {name} is neither a folder nor a repository on the hub. Name one in full, "
            f"as in {example}."
        )
    return name


def place_of(name: str, model_dir: Path | None = None) -> Path:
    """The folder that holds the converted model, or will."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    if (Path(name) / "model.bin").is_file():
        return Path(name)
    if Path(name).is_absolute():
        files = sorted((x.name, *_stamp(x)) for x in Path(name).iterdir() if _NEEDED.match(x.name))
        return Path(HF_ASSETS_CACHE, "pycasp", f"whisper-{pycasp.fingerprint(name, files)}")
    version = f"-{_PINNED[name][0][:8]}" if name in _PINNED else ""
    parent = model_dir or settings().model_dir or Path(HF_ASSETS_CACHE, "pycasp")
    return parent / f"{name.replace('/', '--')}{version}"


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns


def ready(name: str) -> Path:
    """The converted model, which is first fetched unless the models come from a `model_dir`."""
    if (place := place_of(name)).is_dir():
        return place
    if place.parent == settings().model_dir:
        raise ModelError(
            f"{place.parent} lacks the model {name}. On a machine that reaches the hub, run "
            f"`pycasp models download --asr {name} FOLDER`, and copy what it adds."
        )
    return download(name, None)


def download(name: str, model_dir: Path | None) -> Path:
    """Fetch and convert the model unless that is done. Its folder appears whole."""
    extras.require("faster_whisper", "Recognising speech")
    if (place := place_of(name, model_dir)).is_dir():
        return place
    place.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".pycasp-", dir=place.parent) as work:
        if Path(name).is_absolute():
            files = {path.name: path for path in Path(name).iterdir() if _NEEDED.match(path.name)}
        else:  # As for the other models, nothing is written outside a folder that was named.
            cache = Path(work, "hub") if model_dir else None
            files = pretrained.download_all(_files_on_hub(name), cache)
        (draft := Path(work, "model")).mkdir()
        if "model.bin" in files:
            for file, path in files.items():
                shutil.copyfile(path, draft / file)
        else:
            _convert(name, files, draft)
        if not place.exists():  # Another process may have been quicker.
            draft.rename(place)
    return place


def _files_on_hub(name: str) -> list[Pretrained]:
    file = functools.partial(Pretrained, _ROLE, CREDIT, name, takes=(), gives=())
    if name in _PINNED:
        revision, size, hashes = _PINNED[name]
        return [file(k, revision, size * k.startswith("model"), x) for k, x in hashes.items()]
    revision, sizes = pretrained.files_of(file("", "", 0, ""), _NEEDED)
    if not any(each.startswith("model") for each in sizes):
        raise _not_whisper(name, "it has no model.safetensors, and no model.bin of CTranslate2")
    return [file(k, revision, size, "") for k, size in sizes.items()]


def _convert(name: str, files: Mapping[str, Path], folder: Path) -> None:
    """From the files of Hugging Face's transformers, with NumPy alone."""
    import safetensors
    from ctranslate2.specs import WhisperSpec
    from tokenizers import Tokenizer

    try:
        config = json.loads(files["config.json"].read_bytes())
        if config.get("model_type") != "whisper":
            raise _not_whisper(name, f"it is of the type {config.get('model_type')}")
        if "generation_config.json" in files:
            config |= json.loads(files["generation_config.json"].read_bytes())
        if "tokenizer.json" not in files and config["vocab_size"] == _USUAL_VOCABULARY:
            usual = [x for x in _files_on_hub(DEFAULT) if x.filename == "tokenizer.json"]
            files = {**files, **pretrained.download_all(usual, None)}
        tokenizer = Tokenizer.from_file(str(files["tokenizer.json"]))
        shard: Any = functools.partial(safetensors.safe_open, framework="np")
        shards = [path for file, path in files.items() if file.endswith(".safetensors")]
        places = {key.removeprefix("model."): (x, key) for x in shards for key in shard(x).keys()}  # noqa: SIM118

        def weight(key: str) -> Any:
            """To save memory, the file is opened anew, and weights have Whisper's own 16 bits."""
            path, stored = places[key]
            return shard(path).get_tensor(stored).astype(np.float16)

        sizes = "encoder_layers encoder_attention_heads decoder_layers decoder_attention_heads"
        spec = WhisperSpec(*(config[key] for key in sizes.split()))
        encoder.save(folder, weight, config["encoder_layers"], config["encoder_attention_heads"])
        _fill(spec, weight)
    except KeyError as error:
        raise _not_whisper(name, f"it lacks {error}") from None
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise _not_whisper(name, f"a file cannot be read: {error}") from None

    ids = tokenizer.get_vocab()
    tokens = sorted(ids, key=ids.__getitem__)[: config["vocab_size"]]
    tokens += (f"<|{0.02 * k:.2f}|>" for k in range(config["vocab_size"] - len(tokens)))
    spec.register_vocabulary(tokens)
    spec.config.suppress_ids = config.get("suppress_tokens") or []
    spec.config.suppress_ids_begin = config.get("begin_suppress_tokens") or []
    spec.config.lang_ids = [k for k, x in enumerate(tokens) if re.fullmatch(r"<\|[a-z]{2,3}\|>", x)]
    # Without a list of the heads that follow the sound, Whisper takes those of the later layers.
    layers, heads = range(config["decoder_layers"]), range(config["decoder_attention_heads"])
    later = [(layer, head) for layer in layers[len(layers) // 2 :] for head in heads]
    spec.config.alignment_heads = config.get("alignment_heads") or later
    spec.validate()
    spec.optimize(quantization="int8_float32")
    spec.save(str(folder))
    tokenizer.save(str(folder / "tokenizer.json"))
    features = {"feature_size": config["num_mel_bins"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(features))


def _fill(spec: Any, weight: Callable[[str], Any]) -> None:
    def linear(target: Any, *names: str) -> None:
        """Several layers that take the same input become one. A key's layer has no bias."""
        target.weight = np.concatenate(matrices := [weight(f"{x}.weight") for x in names])
        zeros = np.zeros(len(matrices[0]), np.float16)
        biases = [zeros if x.endswith("k_proj") else weight(f"{x}.bias") for x in names]
        target.bias = np.concatenate(biases)

    def norm(target: Any, name: str) -> None:
        target.gamma, target.beta = weight(f"{name}.weight"), weight(f"{name}.bias")

    def attention(target: Any, name: str, *groups: str) -> None:
        for layer, group in zip(target.linear, [*groups, "out"], strict=True):
            linear(layer, *(f"{name}.{part}_proj" for part in group.split()))
        norm(target.layer_norm, f"{name}_layer_norm")

    linear(spec.encoder.conv1, "encoder.conv1")
    linear(spec.encoder.conv2, "encoder.conv2")
    embeddings = weight("decoder.embed_tokens.weight")
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = embeddings
    for side, stack in ("encoder", spec.encoder), ("decoder", spec.decoder):
        stack.position_encodings.encodings = weight(f"{side}.embed_positions.weight")
        norm(stack.layer_norm, f"{side}.layer_norm")
        for number, layer in enumerate(stack.layer):
            name = f"{side}.layers.{number}"
            attention(layer.self_attention, f"{name}.self_attn", "q k v")
            if side == "decoder":
                attention(layer.attention, f"{name}.encoder_attn", "q", "k v")
            linear(layer.ffn.linear_0, f"{name}.fc1")
            linear(layer.ffn.linear_1, f"{name}.fc2")
            norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")


def _not_whisper(name: str, cause: str) -> ModelError:
    return ModelError(f"{name} is not a Whisper model that can be used: {cause}. Name another.")
