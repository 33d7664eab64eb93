"""pycasp models"""

from pathlib import Path

import click

from pycasp_apps.cli.common import Command, configuration_options, tell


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
