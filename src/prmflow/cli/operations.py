"""The commands for running unattended, and their options. As in `app`, each imports its work only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from prmflow.cli.options import Assignments, Engine, Layout, Model, Precision, StepTag
from prmflow.core.errors import InputError

operations = typer.Typer()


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
    from prmflow.cli import running as scheduling

    scheduling.schedule(cron, timezone, port)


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
    max_tokens: Annotated[
        int | None, typer.Option(min=16, metavar="N", help="Read at most this far. Default: the model's context.")
    ] = None,
    layout: Layout = None,
    step_tag: StepTag = None,
    precision: Precision = None,
    policy_url: Annotated[
        str | None, typer.Option(metavar="URL", help="An OpenAI-compatible server. Chats get its best reply.")
    ] = None,
    policy_key_variable: Annotated[
        str | None, typer.Option(metavar="NAME", help="The environment variable with that server's key.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Most replies to sample for a chat.")] = 16,
    selection: Annotated[
        str, typer.Option(metavar="KIND", help="How a reply is picked: weighted_vote or best_of_n.")
    ] = "weighted_vote",
) -> None:
    """Score, rerank and answer chats over HTTP. An alias is followed, and a version stays."""
    if policy_key_variable and not policy_url:
        raise InputError("--policy-key-variable is for a policy. Give its address with --policy-url.")
    from prmflow.cli import scoring
    from prmflow.serving import server

    policy = None if policy_url is None else server.PolicyOptions(policy_url, policy_key_variable, samples, selection)
    options = server.ServerOptions(host, port, api_key_variable, poll, max_bytes, max_tokens, policy)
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
    from prmflow.cli import versions as reproduction

    reproduction.reproduce(version, into, recompute, retrain, settings or [])


@operations.command()
def gc(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be freed.")] = False,
    rollbacks: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Keep only this many earlier champions. Default: all.")
    ] = None,
) -> None:
    """Free old checkpoints, samples and weights."""
    from prmflow.cli import versions as garbage

    garbage.collect_garbage(dry_run, rollbacks)
