"""The commands and their options. Each imports its work only when it runs, so that `--help` answers at once."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from prmflow.cli.operations import operations
from prmflow.cli.options import AsJson, Assignments, Engine, Layout, Model, Precision, StepTag
from prmflow.cli.subcommands import data_files, models
from prmflow.core.errors import InputError, exit_on_error
from prmflow.core.processes import clean_up_on_sigterm, collect_garbage_rarely, quiet_tools

app = typer.Typer(
    help="Problems with checkable answers in, a registered process reward model out.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(operations)
app.add_typer(models, name="models")
app.add_typer(data_files, name="data")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"prmflow {version('prmflow')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def init(
    context: typer.Context,
    folder: Annotated[Path | None, typer.Argument(metavar="DIR", help="A new or empty folder.")] = None,
    preset: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="The parameters to start from. With --data, the default is chosen and sized to fit it.",
            show_default=False,
        ),
    ] = "demo",
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A data file or folder, in place of the preset's problems. Repeatable."),
    ] = None,
    assignments: Assignments = None,
    list_presets: Annotated[bool, typer.Option("--list", help="Print the presets.")] = False,
) -> None:
    """Make a workspace."""
    from prmflow.cli import creation

    if list_presets:
        creation.print_presets()
    elif folder is None:
        raise InputError("Name the folder to make, as in `prmflow init my-prm`.")
    else:
        source = context.get_parameter_source("preset")
        creation.init(folder, None if source and source.name == "DEFAULT" else preset, data or [], assignments or [])


@app.command()
def run(assignments: Assignments = None) -> None:
    """Run what is stale, register the model, promote it if it passes."""
    from prmflow.cli import running as workspaces

    workspaces.run(assignments or [])


@app.command()
def score(
    file: Annotated[Path, typer.Argument(help="Rows of `messages`, or of `problem` with `response` or `steps`.")],
    model: Model = None,
    layout: Layout = None,
    step_tag: StepTag = None,
    precision: Precision = None,
    engine: Engine = "embedded",
) -> None:
    """Score each step of given solutions."""
    from prmflow.cli import scoring

    scoring.score(file, scoring.choose(model, layout, step_tag, precision, engine))


@app.command()
def select(
    file: Annotated[Path, typer.Argument(help="Rows as for `score`, or a `problem` with a list of `responses`.")],
    to: Annotated[str, typer.Option(metavar="FORMAT", help="sft for the best solution, or dpo for a pair.")],
    min_score: Annotated[float, typer.Option(min=0, max=1, metavar="S", help="Least score of the best.")] = 0,
    min_gap: Annotated[float, typer.Option(min=0, max=1, metavar="G", help="Least gap within a pair.")] = 0,
    answer_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The gold answers. A solution that misses its own is never chosen."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="A .jsonl file. Default: standard output.")
    ] = None,
    model: Model = None,
    layout: Layout = None,
    step_tag: StepTag = None,
    precision: Precision = None,
    engine: Engine = "embedded",
) -> None:
    """Pick each problem's best solutions, as training data for TRL."""
    from prmflow.cli import scoring
    from prmflow.cli import scoring as selecting
    from prmflow.search.selection import Selector

    choice = scoring.choose(model, layout, step_tag, precision, engine)
    selecting.select(file, choice, Selector(to, min_score, min_gap, answer_column), output)


@app.command()
def solve(
    question: Annotated[str, typer.Argument(help="The problem, in quotes.")],
    model: Model = None,
    layout: Layout = None,
    step_tag: StepTag = None,
    precision: Precision = None,
    engine: Engine = "embedded",
) -> None:
    """Search for a solution, and show each step's score."""
    from prmflow.cli import scoring, solving

    solving.solve(question, scoring.choose(model, layout, step_tag, precision, engine))


@app.command()
def evaluate(
    file: Annotated[Path, typer.Argument(help="Problems, logs, or solutions with step labels such as ProcessBench's.")],
    model: Model = None,
    layout: Layout = None,
    step_tag: StepTag = None,
    precision: Precision = None,
    engine: Engine = "embedded",
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Most problems to use.")] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Solutions to sample a problem. Default: the file's own, or else as on test."
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="T", help="A step under this is an error. Default: the model's."),
    ] = None,
    tune_on: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Pick the threshold on these other step labels.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model on a file: at picking answers, or at finding first errors."""
    from prmflow.cli import evaluation, scoring

    options = evaluation.EvaluationOptions(limit, samples, threshold, tune_on, as_json)
    evaluation.evaluate(file, scoring.choose(model, layout, step_tag, precision, engine), options)


@app.command()
def grade(
    file: Annotated[Path, typer.Argument(help="JSON Lines with `response`, and `gold` or for code `tests`.")],
    domain: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="math, code or an import path. Default: the workspace's, or math."),
    ] = None,
    sandbox: Annotated[
        str | None,
        typer.Option(
            metavar="KIND", help="limits_only runs code with no bubblewrap, in reach of your files and network."
        ),
    ] = None,
) -> None:
    """Say whether each response is right."""
    from prmflow.cli import data as grading

    grading.grade(file, domain, sandbox)


@app.command()
def review(
    model: Annotated[
        str | None,
        typer.Option(
            metavar="M", help="The model that orders the solutions, as in `score`. Default: the last trained."
        ),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Default: 8420, or any that is free.")
    ] = None,
) -> None:
    """Rate the steps of training solutions, on a page in your browser."""
    from prmflow.cli import reviewing

    reviewing.review(model, port)


@app.command()
def sweep(
    grid: Annotated[list[str], typer.Option(metavar="KEY=A,B", help="A parameter and its values. Repeatable.")],
) -> None:
    """Run each combination of values, and compare them on validation."""
    from prmflow.cli import running as workspaces

    workspaces.sweep(grid)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A problem may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    quiet_tools()
    collect_garbage_rarely()
    clean_up_on_sigterm()
    with exit_on_error():
        app(prog_name="prmflow")
