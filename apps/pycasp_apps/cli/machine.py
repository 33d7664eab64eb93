"""The commands about this machine: what PyCASP runs on it, tuning, and the cache."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import click

from pycasp_apps.cli.common import Command, configuration_options

# Diarization's models have up to 32 components. The thesis's start with 5, and can merge to 80.
_DIARIZATION_COMPONENTS = (5, 10, 20, 40, 80)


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
@_shape_options
def tune(**shape: Any) -> None:
    """Time the GMM's kernels, and use the fastest on this machine from now on.

    By default it tunes diarization's shapes. --features and --components may be repeated.
    """
    from pycasp import experimental

    for problem in _shapes(**shape):
        choice = experimental.tune(problem)
        click.echo(problem)
        for name, seconds in sorted(choice.seconds.items(), key=lambda item: item[1]):
            mark = "*" if name == str(choice.spec) else " "
            click.echo(f"{mark} {name:<40}{seconds * 1e3:9.2f} ms")
        click.echo(f"  {choice.reason}\n")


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
