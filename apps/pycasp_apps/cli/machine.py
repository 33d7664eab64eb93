"""The commands about this machine: what PyCASP runs on it, tuning, the cache and the models."""

import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from pycasp_apps.cli.common import Command, configuration_options, tell, warn

# Diarization's models have up to 32 components. The thesis's start with 5, and can merge to 80.
_DIARIZATION_COMPONENTS = (5, 10, 20, 40, 80)
_TUNABLE = ("gmm", "kmeans", "svm", "features", "functions", "networks")


def _shape_options(command: Callable[..., None]) -> Callable[..., None]:
    counts: dict[str, Any] = {"type": click.IntRange(min=1), "multiple": True, "show_default": True}
    for option in (
        click.option("--dtype", type=click.Choice(["float32", "float64"]), default="float32"),
        click.option("--cvtype", type=click.Choice(["diag", "full"]), default="diag"),
        click.option("--components", metavar="M", default=_DIARIZATION_COMPONENTS, **counts),
        click.option("--features", metavar="D", default=[19], **counts),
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
    """Show the back end, compiler and cache in use, and which kernels are chosen and why.

    The kernels are those for diarization's GMMs, or for the shape given, and for any that has been
    tuned.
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
    "--rows", type=click.IntRange(min=1024), default=4000, show_default=True, help="The SVM's rows."
)
@click.pass_context
def tune(context: click.Context, /, what: tuple[str, ...], **sizes: Any) -> None:
    """Time the ways to run each component, and use the fastest on this machine from now on.

    It tunes those that you name, or else all of them, for diarization's sizes. Networks that have
    not been downloaded are left out unless you name them. Sizes with no name are the GMM's, and
    --features and --components may be repeated.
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


@click.group(params=configuration_options())
def cache() -> None:
    """List or clear the compiled kernels and the results of tuning."""


@cache.command("list", cls=Command)
def list_cache() -> None:
    """Show each entry's size, last use and path."""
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


@cache.command(cls=Command)
def clear() -> None:
    """Remove every entry, and nothing else that the folder holds."""
    from pycasp import experimental

    store = experimental.cache()
    click.echo(
        f"Entries removed from {click.format_filename(store.folder)}: {store.clear()}", err=True
    )


@click.group(params=configuration_options())
def models() -> None:
    """List or download the pretrained networks that diarization uses."""


@models.command("list", cls=Command)
def list_models() -> None:
    """Show each model's source, and the file that would be used. Nothing is downloaded."""
    from pycasp_apps.common import pretrained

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
        click.echo("\n" * bool(n) + model.role)
        for name, value in facts.items():
            if value:
                click.echo(f"  {name:<8}{value}")


@models.command(cls=Command)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), required=False)
def download(folder: Path | None) -> None:
    """Download the models that are missing or damaged, and print where they are.

    They go in FOLDER, or else in the configured model_dir, or else in the Hugging Face cache. For a
    machine without the internet, copy FOLDER there and set PYCASP_MODEL_DIR to it.
    """
    from pycasp import experimental
    from pycasp_apps.common import pretrained

    has_failed = False
    for model in pretrained.MODELS:
        try:
            path = pretrained.download(model, folder or experimental.settings().model_dir)
            click.echo(click.format_filename(path))
        except pretrained.ModelError as error:
            has_failed = True
            tell(f"Error: {error}")
    if has_failed:
        raise click.exceptions.Exit(1)
