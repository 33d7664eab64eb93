"""What the commands that use a speaker store share."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from pycasp_apps.cli.common import tell

if TYPE_CHECKING:
    from pycasp_apps.verification.verifier import Verifier

false_accept_option = click.option(
    "--false-accept",
    metavar="RATE",
    type=click.FloatRange(0, 0.5, min_open=True),
    default=0.01,
    show_default=True,
    help="The share of strangers that may be accepted.",
)
method_option = click.option(
    "--method",
    type=click.Choice(["auto", "neural", "thesis"]),
    help="neural is the most accurate, and downloads 28 MB once. thesis needs no download. auto is "
    "neural if that can run. The default is what init was given, or else auto.",
)


def is_given(option: str) -> bool:
    source = click.get_current_context().get_parameter_source(option)
    return source is not click.core.ParameterSource.DEFAULT


def open_verifier(store: Path, method: str | None) -> "Verifier":
    """Of a store in which someone is enrolled."""
    from pycasp_apps.verification.gallery import Gallery

    gallery = Gallery(store, method)
    verifier = gallery.everyone()
    if gallery.n_unsaved:
        option = f" --method {method}" if method else ""
        tell(
            f"Worked out {gallery.n_unsaved} of the voiceprints from their stored speech. To save "
            f"that time, run `pycasp verify update{option}` on {store}."
        )
    return verifier
