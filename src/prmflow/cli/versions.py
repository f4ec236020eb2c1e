"""The commands on registered versions: `prmflow models`, `prmflow reproduce` and `prmflow gc`."""

import asyncio
import json
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import zip_longest
from pathlib import Path
from textwrap import shorten

from rich.filesize import decimal

from prmflow.config.hub import pinned_version
from prmflow.config.section import PinnedVersion
from prmflow.core.errors import InputError, RunError
from prmflow.core.files import Record, size_of
from prmflow.core.progress import counted, on_one_line
from prmflow.core.steps import own_text
from prmflow.evaluation.comparison import LABEL_METRICS, Disagreement
from prmflow.evaluation.figures import AnswerFigures
from prmflow.evaluation.intervals import is_too_few
from prmflow.evaluation.tables import IN_PERCENT, Table, results_table, signed
from prmflow.registry import reproduction
from prmflow.registry.card import decisions_on, outcome
from prmflow.registry.choice import ModelChoice
from prmflow.registry.comparison import SideBySide, compare_models
from prmflow.registry.connection import CHALLENGER, FREED_TAG, Registry, open_registry
from prmflow.registry.export import CARD, export
from prmflow.registry.garbage import find_garbage
from prmflow.registry.history import History, Move
from prmflow.registry.lineage import PARENT_TAG
from prmflow.registry.promotion import SAME_WEIGHTS, promote_by_hand, roll_back
from prmflow.registry.provenance import commit_of
from prmflow.workspace.dvc.lock_file import STAGES
from prmflow.workspace.dvc.repro import recover
from prmflow.workspace.folder import Workspace, params_of

ACTIONS = {"gate": "passed the gate", "promote": "by hand", "rollback": "rollback", "outside": "moved outside prmflow"}
TITLES = {"ranking": "right over wrong", "best_of_n": "best of N"}
TITLES |= {name: metric.title for name, metric in LABEL_METRICS.items()}
MAX_STEPS_SHOWN = 12
FROM_TRAINING = ("train", "evaluate", "search")


def print_versions(as_json: bool, name: str | None = None) -> None:
    rows: list[Record] = []
    with _current_registry(name) as registry:
        aliases = registry.aliases()
        for version in registry.versions():
            decisions = decisions_on(version)
            created = datetime.fromtimestamp(version.creation_timestamp / 1000, UTC)
            rows.append(
                {
                    "name": registry.name,
                    "version": int(version.version),
                    "aliases": sorted(alias for alias, number in aliases.items() if number == str(version.version)),
                    "created": created.isoformat(timespec="seconds"),
                    "promoted": decisions[-1]["promoted"] if decisions else None,
                    "reason": decisions[-1]["reason"] if decisions else None,
                    "decisions": decisions,
                    "freed": FREED_TAG in version.tags,
                    "parent": version.tags.get(PARENT_TAG),
                    "commit": commit_of(version, Workspace.find()),
                }
            )

    if as_json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        print(f"No version of {registry.name} is registered. Train one with `prmflow run`.")
    for row in [] if as_json else rows:
        marks = ", ".join([*row["aliases"], "weights freed"] if row["freed"] else row["aliases"])
        print(f"{registry.name} version {row['version']}  {row['created']}  {marks}".rstrip())
        if row["parent"]:
            print(f"  Its parent is {PinnedVersion.parse(row['parent'])}.")
        if row["commit"]:
            print(f"  Its dvc.lock is in commit {row['commit'][:12]}.")
        if row["decisions"]:
            print(f"  {outcome(row['decisions'][-1])}")


def print_history(as_json: bool, name: str | None) -> None:
    with _current_registry(name) as registry:
        moves = History.read(registry).moves
    if as_json:
        print(json.dumps(list(map(_move_record, moves)), indent=2))
    elif not moves:
        print(f"{registry.name} has had no champion.")
    for move in [] if as_json else moves:
        why = ": ".join(filter(None, [ACTIONS[move.action], move.reason]))
        print(f"{move.time}  {move.before or 'none'} -> {move.after or 'none'}  {why}")


def _move_record(move: Move) -> Record:
    before, after = (number and int(number) for number in (move.before, move.after))
    return {"time": move.time, "action": move.action, "before": before, "after": after, "reason": move.reason}


def promote(version: int | None, reason: str | None, name: str | None) -> None:
    with _current_registry(name) as registry:
        if not (number := str(version or registry.aliases().get(CHALLENGER, ""))):
            raise InputError(f"{registry.name} has no challenger. Give a number from `prmflow models list`.")
        gate = [each for each in decisions_on(registry.own_version(number)) if each.get("by") == "gate"]
        before = promote_by_hand(registry, number, reason or "")
    if before == number:
        print(f"{registry.name} version {number} is the champion already.")
        return
    if gate and not (gate[-1]["promoted"] or gate[-1]["awaits_approval"]):
        print(f"The gate had refused it: {gate[-1]['reason'].partition(SAME_WEIGHTS)[0].strip()}")
    print(f"{registry.name} version {number} is the champion{f', in place of version {before}' if before else ''}.")


def rollback(reason: str | None, name: str | None) -> None:
    with _current_registry(name) as registry:
        dropped, restored = roll_back(registry, reason or "")
    print(f"{registry.name} version {restored} is the champion again. No run will promote version {dropped} by itself.")


def export_model(folder: Path, model: str | None) -> None:
    title = export(ModelChoice(Workspace.find(), model).or_pulled(), folder)
    print(f"Wrote {title} to {folder}. Read its card, {CARD}, and then publish it with:")
    print(f"  hf upload USER/NAME {shlex.quote(str(folder))} --private")


def compare(a: str, b: str, as_json: bool, name: str | None) -> None:
    workspace = Workspace.current()
    models = [_in_full(each, name or workspace.params().registry.name) for each in (a, b)]
    found = asyncio.run(compare_models(workspace, models))
    print(json.dumps(_comparison_record(found), indent=2) if as_json else "\n".join(_comparison_lines(found)))


def _in_full(model: str, name: str) -> str:
    """A number or a bare alias names a version of the workspace's model."""
    if model.isdecimal():
        return f"models:/{name}/{model}"
    return f"models:/{name}@{model}" if re.fullmatch(r"[\w-]+", model) and not Path(model).is_dir() else model


def _comparison_lines(found: SideBySide) -> Iterator[str]:
    yield f"A is {found.names[0]}, and B is {found.names[1]}."
    if found.left_out:
        yield f"Left out of validation, as used for training or calibration: {counted(found.left_out, 'problems')}."
    table = Table(IN_PERCENT, "problems", "A", "B", "B - A")
    ahead, unsure = {"A": list[str](), "B": list[str]()}, []
    for metric, row in found.differences.items():
        title = TITLES.get(metric, metric.replace("_", " "))
        table.add(title, row.problems, row.a, row.b, signed(row.difference))
        if is_too_few(row.difference.count or row.problems):
            unsure.append(title)
        elif row.difference.low > 0 or row.difference.high < 0:
            ahead["B" if row.difference.low > 0 else "A"].append(title)
    verdicts = [f"{model} is measurably better on {', '.join(titles)}." for model, titles in ahead.items() if titles]
    if not verdicts and len(unsure) < len(found.differences):
        verdicts.append("No difference is measurable.")
    if unsure:
        verdicts.append(f"The problems are too few to tell which is better on {', '.join(unsure)}.")
    yield f"\n{table.text()}\n\n{' '.join(verdicts)}"
    if found.disagreements:
        yield "\nThe solutions on which they disagree most:"
    for each in found.disagreements:
        yield from _disagreement(each)


def _disagreement(found: Disagreement) -> Iterator[str]:
    yield f"\n{_excerpt(found.problem.question, 300)}"
    a, b = ("no score, as it is too long" if each is None else f"{each:.2f}" for each in found.scores)
    yield f"  This solution is {'right' if found.is_right else 'wrong'}. A gives it {a}, and B {b}."
    for step, *scores in list(zip_longest(found.steps, *found.step_scores))[:MAX_STEPS_SHOWN]:
        yield f"  {' '.join('   -' if score is None else f'{score:.2f}' for score in scores)}  {_excerpt(step, 100)}"
    if (more := len(found.steps) - MAX_STEPS_SHOWN) > 0:
        yield f"  --json has {counted(more, 'more steps')}."


def _excerpt(text: str, width: int) -> str:
    return shorten(on_one_line(own_text(text)), width, placeholder=" ...")


def _comparison_record(found: SideBySide) -> Record:
    disagreements = []
    for each in found.disagreements:
        solution = {"problem": own_text(each.problem.question), "steps": list(map(own_text, each.steps))}
        a, b = ({"score": each.scores[side], "scores": each.step_scores[side]} for side in (0, 1))
        disagreements.append(solution | {"correct": each.is_right, "a": a, "b": b})
    return {
        "a": found.names[0],
        "b": found.names[1],
        "left_out": found.left_out,
        "metrics": {name: row.to_record() for name, row in found.differences.items()},
        "disagreements": disagreements,
    }


def collect_garbage(dry_run: bool, rollbacks: int | None) -> None:
    workspace = Workspace.current()
    params = workspace.params()
    with workspace.locked(), open_registry(workspace, params.registry.name) as registry:
        if not dry_run:
            recover(workspace)
        garbage, spared = find_garbage(registry, workspace, params, rollbacks)
        for each in garbage:
            if not dry_run:
                each.free()
            print(f"{decimal(each.size):>10}  {each.what}")

    total = decimal(sum(each.size for each in garbage))
    print("Nothing to free." if not garbage else f"This would free {total}." if dry_run else f"Freed {total}.")
    if kept := ", ".join(f"version {each.version}" for each in spared):
        print(f"Kept, with their samples and labels: {registry.name} {kept}.")
    if size := size_of(workspace.root / "reproduced"):
        print(f"reproduced/ holds {decimal(size)}, and is yours to delete.")


def reproduce(version: str, into: Path | None, recompute: bool, retrain: bool, settings: Sequence[str]) -> None:
    home = Workspace.find()
    name = params_of(home).registry.name
    uri = version if "/" in version else f"models:/{name}{'/' if version.isdecimal() else '@'}{version}"
    if (model := ModelChoice(home, uri).registered()) is None:
        raise InputError(f"{version} is no registered version. Give its number, an alias, or models:/NAME/VERSION.")
    with open_registry(home, model.name) as registry:
        number = registry.number(model)
        redo, ending = (STAGES, "-recomputed") if recompute else (FROM_TRAINING, "-retrained") if retrain else ((), "")
        target = Workspace(into or (home.root if home else Path()) / "reproduced" / f"{model.name}-{number}{ending}")
        result = reproduction.reproduce(registry, number, target, home, redo, settings)

    for each in result.stages:
        likeness = f"differs in {', '.join(each.differences)}" if each.differences else "identical"
        print(f"{each.stage:<21}{'recomputed' if each.was_recomputed else 'restored':<12}{likeness}")
    if parent := pinned_version(target.params().train):
        print(f"Its parent is {parent}.")
    print(f"The reproduction is the workspace {target.root}")
    if result.weights_match:
        print(f"It matches {model.name} version {number}: the weights are bit-identical.")
        return
    split = "test" if "test" in result.recorded_figures else "validation"
    recorded, new = result.recorded_figures[split], AnswerFigures.read(target.metrics("evaluate"))[split]
    print(results_table({f"{split}, as recorded": recorded, f"{split}, reproduced": new}).text())
    first = next(each.stage for each in result.stages if each.differences)
    raise RunError(
        f"It does not match {model.name} version {number}: the weights differ, and the first stage to differ is "
        f"{first}. Samples depend on the engine's batches, and weights on the hardware. --retrain keeps the samples."
    )


@contextmanager
def _current_registry(name: str | None) -> Iterator[Registry]:
    workspace = Workspace.find()
    with open_registry(workspace, name or params_of(workspace).registry.name) as registry:
        yield registry
