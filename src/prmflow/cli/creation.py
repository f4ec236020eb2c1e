"""`prmflow init`."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from prmflow.config.data_stages import Limits
from prmflow.config.document import list_presets
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.problem import count_logged
from prmflow.core.processes import own_command
from prmflow.core.progress import counted, listed, note
from prmflow.core.tree import OUTCOME
from prmflow.data.splits import Splits
from prmflow.workspace.creation import create_workspace
from prmflow.workspace.folder import Workspace
from prmflow.workspace.needs import needs_policy
from prmflow.workspace.preflight import warn_if_validation_is_small
from prmflow.workspace.sizing import Survey, questions_in


def print_presets() -> None:
    for name, description in list_presets().items():
        print(f"{name:<13}{description}")


def init(folder: Path, preset: str | None, data: Sequence[Path], assignments: Sequence[str] = ()) -> None:
    created = create_workspace(folder, preset, data, assignments)
    made = f"Made a workspace from the preset {created.preset}. Its parameters are in {folder / 'params.yaml'}."
    command = "run"
    if created.unread:
        command = f"data show {shlex.quote(str(created.unread[0]))}"
        print(made, "It cannot use its data yet. Fix the file or set the parameter that the warning names, then check:")
    elif created.survey:
        print(made)
        _print_first_run(Workspace(folder), created.survey, preset)
        print("Next:")
    else:
        print(made, "Next:")
    print(f"  cd {shlex.quote(str(folder))} && {own_command()} {command}")


def _print_first_run(workspace: Workspace, survey: Survey, chosen: str | None) -> None:
    from prmflow.workspace.estimate import duration, first_run_seconds

    params = workspace.params()
    try:
        splits, whole = survey.splits(params), survey.splits(params, Limits())
    except InputError as error:
        note(f"warning: {error}")
        return
    lines = [*_data_lines(survey, splits, whole), *_model_lines(survey, params)]
    with suppress(InputError):  # A GPU that torch cannot use.
        time = f"roughly {duration(first_run_seconds(workspace, params, splits))} on this machine, plus downloads"
        if whole is not splits:
            time += f"; {duration(first_run_seconds(workspace, params, whole))} with no limit"
        lines.append(("time", time))
    print("\n".join(f"  {name:<12}{line}" for name, line in lines))

    if limits := ", ".join(f"{name} {limit}" for name, limit in params.prepare.limit if limit):
        why = "the preset's, and is not sized to your data as it is without --preset" if chosen else "to save time"
        print(f"prepare.limit ({limits}) is {why}.")
        print("It also holds for data that you add later. To use all of a split, set its limit to null.")
    else:
        print("Data that you add later is used too. For a shorter run, set prepare.limit.train.")
    print(f"`{own_command()} doctor --set KEY=VALUE` changes a parameter, and estimates the time again.")
    warn_if_validation_is_small(len(splits.problems["validation"]), splits.labelled["validation"], params)


def _data_lines(survey: Survey, splits: Splits, whole: Splits) -> Iterator[tuple[str, str]]:
    for name, trees in splits.labelled.items():
        if not (used := questions_in(splits, name)):
            continue
        steps = sum(label.source != OUTCOME for tree in trees for label in tree.labels)
        held = listed({"logs": sum(len(tree.logs) for tree in trees), "labelled steps": steps})
        line = counted(used, "problems") + (f", with {held}" if held else "")
        left_out = questions_in(whole, name) - used
        yield name, f"{line}; prepare.limit leaves out {left_out} more" if left_out > 0 else line
    collection = survey.collection
    counts = {"duplicates": collection.duplicates, **whole.left_out, "unusable_rows": len(collection.skipped)}
    if unused := listed(counts | {"logged solutions (see generate.logged)": count_logged(collection.problems)}):
        yield "not used", unused


def _model_lines(survey: Survey, params: Params) -> Iterator[tuple[str, str]]:
    policy, train = params.policy, params.train
    if needs_policy(params):
        yield "policy", f"{policy.model}, with up to {policy.max_tokens} tokens a sample (policy.max_tokens)"
    mode = "frozen" if train.mode == "frozen" else "fine-tuned"
    cut = ", which some of your solutions may exceed" if survey.labelled_tokens(1) > train.max_length else ""
    yield "backbone", f"{train.backbone}, {mode}, reading up to {train.max_length} tokens (train.max_length){cut}"
