"""The commands and their options. Each imports its work only when it runs, so that `--help` answers at once."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from prmflow.core.errors import InputError, exit_on_error
from prmflow.core.processes import clean_up_on_sigterm, collect_garbage_rarely, quiet_tools


def _option(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    """An option that takes a value. Without `names`, it is named after its parameter."""
    return typer.Option(*names, metavar=metavar, help=help, **settings)


Model = Annotated[
    str | None,
    _option(
        "M",
        "A folder, a Hub name, models:/NAME@ALIAS, models:/NAME/VERSION, or the URL of `prmflow serve`. "
        "Default: the champion.",
    ),
]
Layout = Annotated[
    str | None,
    _option(
        "NAME",
        "For a model that prmflow did not train: token_classifier, skywork, plus_minus, chat_plus_minus or "
        "qwen. Default: that of a published model.",
    ),
]
StepTag = Annotated[str | None, _option("TEXT", "What ends a step in that layout.")]
Precision = Annotated[
    str | None, _option("KIND", "fp32, bf16, int8, or auto for the fastest here. Default: the model's own.")
]
Engine = Annotated[str, _option("KIND", "What scores: embedded, or vllm by runtime.vllm_command.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Assignments = Annotated[
    list[str] | None, _option("KEY=VALUE", "Write a parameter to params.yaml first. Repeatable.", "--set")
]
Name = Annotated[str | None, _option("NAME", "The registered model. Default: the workspace's.", "--name")]
Reason = Annotated[str | None, _option("TEXT", "Recorded on the version.")]

app = typer.Typer(
    help="Problems with checkable answers in, a registered process reward model out.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(models := typer.Typer(help="The model registry.", no_args_is_help=True), name="models")
app.add_typer(data_files := typer.Typer(help="Data files.", no_args_is_help=True), name="data")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A problem may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    quiet_tools()
    collect_garbage_rarely()
    clean_up_on_sigterm()
    with exit_on_error():
        app(prog_name="prmflow")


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
        _option(
            "NAME",
            "The parameters to start from. With --data, the default is chosen and sized to fit it.",
            show_default=False,
        ),
    ] = "demo",
    data: Annotated[
        list[Path] | None, _option("FILE", "A data file or folder, in place of the preset's problems. Repeatable.")
    ] = None,
    assignments: Assignments = None,
    list_presets: Annotated[bool, typer.Option("--list", help="Print the presets.")] = False,
) -> None:
    """Make a workspace."""
    from prmflow.cli import running

    if list_presets:
        running.print_presets()
    elif folder is None:
        raise InputError("Name the folder to make, as in `prmflow init my-prm`.")
    else:
        source = context.get_parameter_source("preset")
        running.init(folder, None if source and source.name == "DEFAULT" else preset, data or [], assignments or [])


@app.command()
def run(assignments: Assignments = None) -> None:
    """Run what is stale, register the model, promote it if it passes."""
    from prmflow.cli import running

    running.run(assignments or [])


@app.command()
def report() -> None:
    """Write the last run's verdict, charts, solutions and trees to report.html."""
    from prmflow.cli import running

    running.report()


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
    to: Annotated[str, _option("FORMAT", "sft for the best solution, or dpo for a pair.")],
    min_score: Annotated[float, _option("S", "Least score of the best.", min=0, max=1)] = 0,
    min_gap: Annotated[float, _option("G", "Least gap within a pair.", min=0, max=1)] = 0,
    answer_column: Annotated[
        str | None, _option("NAME", "The gold answers. A solution that misses its own is never chosen.")
    ] = None,
    output: Annotated[
        Path | None, _option("FILE", "A .jsonl file. Default: standard output.", "--output", "-o")
    ] = None,
    model: Model = None,
    layout: Layout = None,
    step_tag: StepTag = None,
    precision: Precision = None,
    engine: Engine = "embedded",
) -> None:
    """Pick each problem's best solutions, as training data for TRL."""
    from prmflow.cli import scoring
    from prmflow.search.selection import Selector

    choice = scoring.choose(model, layout, step_tag, precision, engine)
    scoring.select(file, choice, Selector(to, min_score, min_gap, answer_column), output)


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
    from prmflow.cli import scoring

    scoring.solve(question, scoring.choose(model, layout, step_tag, precision, engine))


@app.command()
def evaluate(
    file: Annotated[Path, typer.Argument(help="Problems, logs, or solutions with step labels such as ProcessBench's.")],
    model: Model = None,
    layout: Layout = None,
    step_tag: StepTag = None,
    precision: Precision = None,
    engine: Engine = "embedded",
    limit: Annotated[int | None, _option("N", "Most problems to use.", min=1)] = None,
    samples: Annotated[
        int | None, _option("N", "Solutions to sample a problem. Default: the file's own, or else as on test.", min=1)
    ] = None,
    threshold: Annotated[
        float | None, _option("T", "A step under this is an error. Default: the model's.", min=0, max=1)
    ] = None,
    tune_on: Annotated[Path | None, _option("FILE", "Pick the threshold on these other step labels.")] = None,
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
        str | None, _option("NAME", "math, code or an import path. Default: the workspace's, or math.")
    ] = None,
    sandbox: Annotated[
        str | None, _option("KIND", "limits_only runs code with no bubblewrap, in reach of your files and network.")
    ] = None,
) -> None:
    """Say whether each response is right."""
    from prmflow.cli import data

    data.grade(file, domain, sandbox)


@app.command()
def review(
    model: Annotated[
        str | None, _option("M", "The model that orders the solutions, as in `score`. Default: the last trained.")
    ] = None,
    port: Annotated[int | None, _option("N", "Default: 8420, or any that is free.", min=0, max=65535)] = None,
) -> None:
    """Rate the steps of training solutions, on a page in your browser."""
    from prmflow.pages.review import site

    site.review(model, port)


@app.command()
def sweep(grid: Annotated[list[str], _option("KEY=A,B", "A parameter and its values. Repeatable.")]) -> None:
    """Run each combination of values, and compare them on validation."""
    from prmflow.cli import running

    running.sweep(grid)


@app.command()
def serve(
    model: Model = None,
    host: Annotated[str, _option("ADDRESS", "Where to listen.")] = "127.0.0.1",
    port: Annotated[int, _option("N", "0 takes any free port.", min=0, max=65535)] = 8000,
    api_key_variable: Annotated[
        str | None, _option("NAME", "The environment variable with the key that clients must send.")
    ] = None,
    engine: Engine = "embedded",
    poll: Annotated[float, _option("SECONDS", "Time between looks at an alias.", min=0.1)] = 5,
    max_bytes: Annotated[int, _option("N", "Largest body of a request.", min=1)] = 2**21,
    max_tokens: Annotated[
        int | None, _option("N", "Read at most this far. Default: the model's context.", min=16)
    ] = None,
    layout: Layout = None,
    step_tag: StepTag = None,
    precision: Precision = None,
    policy_url: Annotated[str | None, _option("URL", "An OpenAI-compatible server. Chats get its best reply.")] = None,
    policy_key_variable: Annotated[
        str | None, _option("NAME", "The environment variable with that server's key.")
    ] = None,
    samples: Annotated[int, _option("N", "Most replies to sample for a chat.", min=1, max=256)] = 16,
    selection: Annotated[str, _option("KIND", "How a reply is picked: weighted_vote or best_of_n.")] = "weighted_vote",
) -> None:
    """Score, rerank and answer chats over HTTP. An alias is followed, and a version stays."""
    if policy_key_variable and not policy_url:
        raise InputError("--policy-key-variable is for a policy. Give its address with --policy-url.")
    from prmflow.cli import scoring
    from prmflow.serving import server

    policy = None if policy_url is None else server.PolicyOptions(policy_url, policy_key_variable, samples, selection)
    options = server.ServerOptions(host, port, api_key_variable, poll, max_bytes, max_tokens, policy)
    server.serve(scoring.choose(model, layout, step_tag, precision, engine), options)


@app.command()
def schedule(
    cron: Annotated[str, _option("EXPR", "When to retrain, such as '0 2 * * 1'.")],
    timezone: Annotated[str, _option("ZONE", "The expression's time zone.")] = "UTC",
    port: Annotated[
        int, _option("N", "Of the Prefect server that is started if none is configured.", min=1, max=65535)
    ] = 4200,
) -> None:
    """Retrain on a schedule, until stopped."""
    from prmflow.cli import running

    running.schedule(cron, timezone, port)


@app.command()
def doctor(
    assignments: Assignments = None,
    gpus: Annotated[
        str | None, _option("NxGB", "Only print the plan for these GPUs, such as 8x80GB. --set then writes nothing.")
    ] = None,
    test: Annotated[
        bool, typer.Option("--test", help="Train, sample and score with a tiny model here. Needs no workspace.")
    ] = False,
) -> None:
    """Check the set-up, plan the use of the GPUs, and estimate the next run's cost."""
    if test and (assignments or gpus is not None):
        raise InputError("--test tries this machine as it is. Give --gpus and --set in a call of their own.")
    from prmflow.cli import doctor

    if test:
        doctor.self_test()
    elif gpus is not None:
        doctor.plan_for(gpus, assignments or [])
    else:
        doctor.doctor(assignments or [])


@app.command()
def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be freed.")] = False,
    rollbacks: Annotated[
        int | None, _option("N", "Keep only this many earlier champions. Default: all.", min=0)
    ] = None,
) -> None:
    """Free old checkpoints, samples and weights."""
    from prmflow.cli import versions

    versions.collect_garbage(dry_run, rollbacks)


@app.command()
def reproduce(
    version: Annotated[str, typer.Argument(help="A number, an alias, or models:/NAME/VERSION.")],
    into: Annotated[Path | None, _option("DIR", "A new folder. Default: one under reproduced/.")] = None,
    retrain: Annotated[bool, typer.Option("--retrain", help="Restore the samples and labels, and train anew.")] = False,
    recompute: Annotated[bool, typer.Option("--recompute", help="Restore only the data, and run every stage.")] = False,
    settings: Annotated[
        list[str] | None, _option("runtime.KEY=VALUE", "Where the work runs. Repeatable.", "--set")
    ] = None,
) -> None:
    """Rebuild a registered version, and say whether the result matches."""
    from prmflow.cli import versions

    versions.reproduce(version, into, recompute, retrain, settings or [])


@data_files.command()
def show(
    file: Annotated[Path, typer.Argument(help="A problem file, or a folder of them.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print every problem, one JSON object a line.")] = False,
    assignments: Annotated[
        list[str] | None, _option("KEY=VALUE", "Try a parameter, without writing it. Repeatable.", "--set")
    ] = None,
) -> None:
    """Show how a file is understood, and which rows cannot be used."""
    from prmflow.cli import data

    data.show(file, as_json, assignments or [])


@data_files.command()
def convert(
    source: Annotated[Path, typer.Argument(metavar="IN", help="Step labels, in a format that is detected.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="A .jsonl, .json or .parquet file.")],
    to: Annotated[str, _option("FORMAT", "trl, math-shepherd or processbench.")],
    neutral: Annotated[str, _option("AS", "What neutral becomes: positive or negative.")] = "positive",
) -> None:
    """Convert step labels to another format."""
    from prmflow.cli import data

    data.convert(source, target, to, neutral)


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
        str | None, _option("M", "models:/NAME@ALIAS, models:/NAME/VERSION or a folder. Default: the champion.")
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
    from prmflow.cli import versions

    versions.compare(a, b, as_json, name)
