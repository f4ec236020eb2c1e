"""The `data` and `models` commands and their options. As in `app`, each imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from prmflow.cli.options import AsJson

data_files = typer.Typer(help="Data files.", no_args_is_help=True)

models = typer.Typer(help="The model registry.", no_args_is_help=True)

Name = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The registered model. Default: the workspace's.")
]
Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Recorded on the version.")]


@data_files.command()
def show(
    file: Annotated[Path, typer.Argument(help="A problem file, or a folder of them.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print every problem, one JSON object a line.")] = False,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Try a parameter, without writing it. Repeatable."),
    ] = None,
) -> None:
    """Show how a file is understood, and which rows cannot be used."""
    from prmflow.cli import data as showing

    showing.show(file, as_json, assignments or [])


@data_files.command()
def convert(
    source: Annotated[Path, typer.Argument(metavar="IN", help="Step labels, in a format that is detected.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="A .jsonl, .json or .parquet file.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help="trl, math-shepherd or processbench.")],
    neutral: Annotated[
        str, typer.Option(metavar="AS", help="What neutral becomes: positive or negative.")
    ] = "positive",
) -> None:
    """Convert step labels to another format."""
    from prmflow.cli import data as conversion

    conversion.convert(source, target, to, neutral)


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
    from prmflow.cli import versions as side_by_side

    side_by_side.compare(a, b, as_json, name)
