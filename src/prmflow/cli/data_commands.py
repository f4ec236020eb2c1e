"""The `data` commands and their options. As in `app`, each imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

data_files = typer.Typer(help="Data files.", no_args_is_help=True)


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
    from prmflow.cli import showing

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
    from prmflow.cli import conversion

    conversion.convert(source, target, to, neutral)
