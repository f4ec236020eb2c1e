"""The options that several commands have."""

from typing import Annotated

import typer

Model = Annotated[
    str | None,
    typer.Option(
        metavar="M",
        help="A folder, a Hub name, models:/NAME@ALIAS, models:/NAME/VERSION, or the URL of `prmflow serve`. "
        "Default: the champion.",
    ),
]
Layout = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="For a model that prmflow did not train: token_classifier, skywork, plus_minus, chat_plus_minus or "
        "qwen. Default: that of a published model.",
    ),
]
StepTag = Annotated[str | None, typer.Option(metavar="TEXT", help="What ends a step in that layout.")]
Precision = Annotated[
    str | None,
    typer.Option(metavar="KIND", help="fp32, bf16, int8, or auto for the fastest here. Default: the model's own."),
]
Engine = Annotated[str, typer.Option(metavar="KIND", help="What scores: embedded, or vllm by runtime.vllm_command.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Write a parameter to params.yaml first. Repeatable."),
]
