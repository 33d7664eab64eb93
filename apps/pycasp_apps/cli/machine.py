"""The commands about this machine: what PyCASP runs on it, tuning, the cache and the models."""

import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import pycasp
from pycasp_apps.cli.common import Command, Group, tell, warn

# Diarization's models have up to 32 components. The thesis's start with 5, and can merge to 80.
_DIARIZATION_COMPONENTS = (5, 10, 20, 40, 80)
_TUNABLE = ("gmm", "kmeans", "svm", "features", "functions", "networks")


def _shape_options(command: Callable[..., None]) -> Callable[..., None]:
    counts: dict[str, Any] = {"type": click.IntRange(min=1), "multiple": True, "show_default": True}
    for option in (
        click.option(
            "--dtype",
            type=click.Choice(["float32", "float64"]),
            default="float32",
            help="The type of the data. The default is float32.",
        ),
        click.option(
            "--cvtype",
            type=click.Choice(["diag", "full"]),
            default="diag",
            help="The GMM's type of covariance. The default is diag.",
        ),
        click.option(
            "--components",
            metavar="M",
            default=_DIARIZATION_COMPONENTS,
            **counts,
            help="The number of a GMM's components. You can repeat this option.",
        ),
        click.option(
            "--features",
            metavar="D",
            default=[19],
            **counts,
            help="The number of features in a row. You can repeat this option.",
        ),
    ):
        command = option(command)
    return command


def _shapes(features: list[int], components: list[int], cvtype: str, dtype: str) -> list[Any]:
    from pycasp.experimental import gmm_shape

    pairs = itertools.product(features, components)
    return list(dict.fromkeys(gmm_shape(cvtype, dtype, *pair) for pair in pairs))


@click.command(cls=Command)
@_shape_options
def info(**shape: Any) -> None:
    """Show the back end, compiler, cache and kernels in use.

    It shows which kernel is chosen, and why, for the GMMs that diarization uses and for every size
    that has been tuned. Use the options to ask about a GMM of another size.
    """
    from pycasp import experimental

    for name, value in experimental.describe().items():
        click.echo(f"{name:<15}{value}")
    for problem, choice in experimental.choices(_shapes(**shape)).items():
        click.echo(f"\n{problem}\n  {choice}")


@click.command(cls=Command)
@click.argument("what", nargs=-1, type=click.Choice(_TUNABLE))
@_shape_options
@click.option(
    "--rows",
    type=click.IntRange(min=1024),
    default=4000,
    show_default=True,
    help="The number of training rows to tune the SVM for.",
)
@click.pass_context
def tune(context: click.Context, /, what: tuple[str, ...], **sizes: Any) -> None:
    """Find the fastest kernels for this machine, and keep them.

    It tunes the components that you name, or else all of them. By default it uses the sizes that
    diarization uses, and leaves out networks that have not been downloaded. If you give sizes and
    name no component, it tunes the GMM, or with --rows the SVM.
    """
    from pycasp import experimental

    sources = {name: context.get_parameter_source(name) for name in sizes}
    given = {name for name, source in sources.items() if source is not ParameterSource.DEFAULT}
    for name in what or (["svm" if "rows" in given else "gmm"] if given else _TUNABLE):
        is_network = name == "networks"
        results = _tune_networks(bool(what)) if is_network else experimental.tune(name, **sizes)
        try:
            _print_timings(results)
        except experimental.NoFloat64Error as error:
            if what or given:
                raise
            warn(f"{name} is left out. {error}")


def _print_timings(results: Iterator[tuple[str, Any]]) -> None:
    for problem, choice in results:
        click.echo(problem)
        for spec, seconds in sorted(choice.seconds.items(), key=lambda item: item[1]):
            mark = "*" if spec == str(choice.spec) else " "
            click.echo(f"{mark} {spec:<40}{seconds * 1e3:9.2f} ms")
        click.echo(f"  {choice.reason}\n")


def _tune_networks(may_download: bool) -> Iterator[tuple[str, Any]]:
    from pycasp import experimental
    from pycasp_apps.common import pretrained

    for model in pretrained.MODELS:
        if may_download or pretrained.locate(model):
            for problem, choice in experimental.tune_network(pretrained.load(model), model.takes):
                yield f"{problem}: the {model.role} model", choice


@click.group(cls=Group, runs_kernels=False)
def cache() -> None:
    """List or clear compiled kernels and tuning results."""


@cache.command("list", runs_kernels=False)
def list_cache() -> None:
    """Show the size, the last use and the path of each entry."""
    from pycasp import experimental

    store, total = experimental.cache(), 0
    contents = store.contents()
    for path in contents:
        used, size = store.usage(path)
        total += size
        date = time.strftime("%Y-%m-%d %H:%M", time.localtime(used))
        click.echo(f"{size / 1e3:7.0f} kB  {date}  {click.format_filename(path)}")
    folder = click.format_filename(store.folder)
    click.echo(f"Entries in {folder}: {len(contents)}, {total / 1e6:.1f} MB", err=True)


@cache.command(runs_kernels=False)
def clear() -> None:
    """Remove every entry from the cache.

    Any other files in the cache's folder are left alone.
    """
    from pycasp import experimental

    store = experimental.cache()
    click.echo(
        f"Entries removed from {click.format_filename(store.folder)}: {store.clear()}", err=True
    )


@click.group(cls=Group, runs_kernels=False)
def models() -> None:
    """List or download the pretrained networks."""


@models.command("list", runs_kernels=False)
def list_models() -> None:
    """Show where each model comes from, and whether it is ready.

    Nothing is downloaded.
    """
    from pycasp_apps.common import pretrained
    from pycasp_apps.transcripts import models as whisper

    for n, model in enumerate(pretrained.MODELS):
        state = "not downloaded"
        if path := pretrained.locate(model):
            try:
                pretrained.load(model, backend="auto")
                state = "ready, as named by you" if pretrained.named_file(model) else "ready"
            except pretrained.ModelError as error:
                state = str(error)
        facts = {
            "what": model.credit,
            "source": f"huggingface.co/{model.repository}, {model.size / 1e6:.0f} MB",
            "file": path and click.format_filename(path),
            "state": state,
        }
        _show_model("\n" * bool(n) + model.role, facts)

    place = whisper.place_of(name := whisper.chosen(None))
    facts = {
        "what": f"{whisper.CREDIT}, for `pycasp transcribe`",
        "source": name if Path(name).is_absolute() else f"huggingface.co/{name}",
        "file": click.format_filename(place) if place.is_dir() else None,
        "state": "ready" if place.is_dir() else "not fetched until it is needed",
    }
    _show_model("\nspeech recognition", facts)


def _show_model(title: str, facts: dict[str, Any]) -> None:
    click.echo(title)
    for name, value in facts.items():
        if value:
            click.echo(f"  {name:<8}{value}")


@models.command(runs_kernels=False)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), required=False)
@click.option(
    "--asr",
    metavar="NAME",
    help="Also get this Whisper model for `pycasp transcribe`, such as openai/whisper-small.",
)
def download(folder: Path | None, asr: str | None) -> None:
    """Download the models that are missing or damaged.

    They go in FOLDER, or else in the configured model_dir, or else in the Hugging Face cache, and
    their paths are printed. For a machine without the internet, copy FOLDER there and set
    PYCASP_MODEL_DIR to it.
    """
    from pycasp_apps.common import pretrained

    has_failed = False
    for model in pretrained.MODELS:
        try:
            path = pretrained.download(model, folder or pycasp.settings().model_dir)
            click.echo(click.format_filename(path))
        except pretrained.ModelError as error:
            has_failed = True
            tell(f"Error: {error}")
    if asr is not None:
        from pycasp_apps.transcripts import models as whisper

        path = whisper.download(whisper.chosen(asr), folder or pycasp.settings().model_dir)
        click.echo(click.format_filename(path))
    if has_failed:
        raise click.exceptions.Exit(1)
