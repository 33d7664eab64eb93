"""pycasp denoise"""

from pathlib import Path

import click

from pycasp_apps.cli.common import Command, force_option
from pycasp_apps.common.results import Results, check_places


@click.command(cls=Command)
@click.argument("source", metavar="IN", type=Path)
@click.argument("destination", metavar="OUT", type=Path)
@click.option(
    "--reduction",
    metavar="DB",
    type=float,
    default=20,
    show_default=True,
    help="Turn the noise down by at most this many decibels. A smaller value sounds more natural.",
)
@force_option
def denoise(source: Path, destination: Path, reduction: float, force: bool) -> None:
    """Remove steady noise, such as hiss, hum or a fan, from speech.

    IN is an audio or video file. OUT gets the same sample rate, length and channels. Its extension
    sets its format: .wav, .flac, .aiff, .caf, .w64, .ogg, .opus or .mp3.
    """
    from pycasp_apps import denoising
    from pycasp_apps.common import audio_files

    if not reduction >= 0:
        raise click.BadParameter("give 0 decibels or more.", param_hint="--reduction")
    if destination.suffix.lower() not in audio_files.FORMATS:
        raise click.UsageError(f"OUT must end in one of {', '.join(audio_files.FORMATS)}.")
    check_places([(source, destination)], [source])
    (results := Results(force=force)).claim([destination], {destination: source})

    sound = audio_files.read(source)
    blocks = denoising.denoise(sound.blocks, sound.rate, reduction)
    with results.writing(destination) as file, audio_files.writing(file, destination, sound) as add:
        for block in blocks:
            add(block)
