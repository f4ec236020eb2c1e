"""The commands for running unattended, and their options. As in `app`, each imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from prmflow.cli.options import AsJson, Assignments, Engine, Layout, Model, Precision, StepTag
from prmflow.core.errors import InputError

operations = typer.Typer()
models = typer.Typer(help="The model registry.", no_args_is_help=True)

Name = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The registered model. Default: the workspace's.")
]
Reason = Annotated[str | None, typer.Option(metavar="TEXT", help="Recorded on the version.")]


@operations.command()
def doctor(
    assignments: Assignments = None,
    gpus: Annotated[
        str | None,
        typer.Option(
            metavar="NxGB", help="Only print the plan for these GPUs, such as 8x80GB. --set then writes nothing."
        ),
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


@operations.command()
def schedule(
    cron: Annotated[str, typer.Option(metavar="EXPR", help="When to retrain, such as '0 2 * * 1'.")],
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="The expression's time zone.")] = "UTC",
    port: Annotated[
        int,
        typer.Option(
            min=1, max=65535, metavar="N", help="Of the Prefect server that is started if none is configured."
        ),
    ] = 4200,
) -> None:
    """Retrain on a schedule, until stopped."""
    from prmflow.cli import workspaces

    workspaces.schedule(cron, timezone, port)


@operations.command()
def report() -> None:
    """Write the last run's verdict, charts, solutions and trees to report.html."""
    from prmflow.cli import reporting

    reporting.report()


@operations.command()
def serve(
    model: Model = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8000,
    api_key_variable: Annotated[
        str | None, typer.Option(metavar="NAME", help="The environment variable with the key that clients must send.")
    ] = None,
    engine: Engine = "embedded",
    poll: Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="Time between looks at an alias.")] = 5,
    max_bytes: Annotated[int, typer.Option(min=1, metavar="N", help="Largest body of a request.")] = 2**21,
    max_tokens: Annotated[int, typer.Option(min=16, metavar="N", help="Longest solution, with its problem.")] = 4096,
    layout: Layout = None,
    step_tag: StepTag = None,
    precision: Precision = None,
) -> None:
    """Score and rerank over HTTP. An alias is followed, and a version stays."""
    from prmflow.cli import scoring
    from prmflow.serving import server

    options = server.Options(host, port, api_key_variable, poll, max_bytes, max_tokens)
    server.serve(scoring.choose(model, layout, step_tag, precision, engine), options)


@operations.command()
def reproduce(
    version: Annotated[str, typer.Argument(help="A number, an alias, or models:/NAME/VERSION.")],
    into: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder. Default: one under reproduced/.")
    ] = None,
    retrain: Annotated[bool, typer.Option("--retrain", help="Restore the samples and labels, and train anew.")] = False,
    recompute: Annotated[bool, typer.Option("--recompute", help="Restore only the data, and run every stage.")] = False,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="runtime.KEY=VALUE", help="Where the work runs. Repeatable.")
    ] = None,
) -> None:
    """Rebuild a registered version, and say whether the result matches."""
    from prmflow.cli import reproduction

    reproduction.reproduce(version, into, recompute, retrain, settings or [])


@operations.command()
def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be freed.")] = False,
    rollbacks: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Keep only this many earlier champions. Default: all.")
    ] = None,
) -> None:
    """Free old checkpoints, samples and weights."""
    from prmflow.cli import garbage

    garbage.collect_garbage(dry_run, rollbacks)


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
