"""The `models` commands and their options. As in `app`, each imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from prmflow.cli.options import AsJson

models = typer.Typer(help="The model registry.", no_args_is_help=True)

Name = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The registered model. Default: the workspace's.")
]
Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Recorded on the version.")]


@models.command("list")
def list_models(as_json: AsJson = False, name: Name = None) -> None:
    """List the registered versions, with their aliases and decisions."""
    from prmflow.cli import versions

    versions.print_versions(as_json, name)


@models.command()
def history(as_json: AsJson = False, name: Name = None) -> None:
    """List each change of champion."""
    from prmflow.cli import versions

    versions.print_history(as_json, name)


@models.command()
def promote(
    version: Annotated[int | None, typer.Argument(min=1, help="Default: the challenger.")] = None,
    reason: Reason = None,
    name: Name = None,
) -> None:
    """Make a version the champion, whatever the gate said."""
    from prmflow.cli import versions

    versions.promote(version, reason, name)


@models.command()
def rollback(reason: Reason = None, name: Name = None) -> None:
    """Restore the champion before this one."""
    from prmflow.cli import versions

    versions.rollback(reason, name)


@models.command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    model: Annotated[
        str | None,
        typer.Option(metavar="M", help="models:/NAME@ALIAS, models:/NAME/VERSION or a folder. Default: the champion."),
    ] = None,
) -> None:
    """Write a calibrated model and its card to a folder, ready for `hf upload`."""
    from prmflow.cli import versions

    versions.export_model(folder, model)


@models.command()
def compare(
    a: Annotated[str, typer.Argument(help="A version's number, an alias, or anything that --model takes.")],
    b: Annotated[str, typer.Argument(help="The same.")],
    as_json: AsJson = False,
    name: Name = None,
) -> None:
    """Measure two models on the same held-out data, and show where they disagree most."""
    from prmflow.cli import side_by_side

    side_by_side.compare(a, b, as_json, name)
