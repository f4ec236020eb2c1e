"""`prmflow evaluate`."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

from prmflow.cli.conversion import report_skipped
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.core.splitter import BY_LINE, Splitter
from prmflow.data.collection import read_sources
from prmflow.data.fingerprints import Fingerprints
from prmflow.data.sources import read_file
from prmflow.domains.loading import get_domain
from prmflow.evaluation.figures import Figures
from prmflow.evaluation.held_out import HeldOut
from prmflow.pipeline.conflicts import refuse_conflicts
from prmflow.pipeline.file_evaluation import FileEvaluator
from prmflow.pipeline.log_settings import are_logs
from prmflow.pipeline.workspace import params_of
from prmflow.registry.ancestry import trained_on
from prmflow.registry.choice import ModelChoice
from prmflow.report.tables import HEADER, STEPS_HEADER, answer_table, step_table


@dataclass(frozen=True)
class Options:
    limit: int | None
    samples: int | None
    threshold: float | None
    tune_on: Path | None
    as_json: bool


def evaluate(file: Path, choice: ModelChoice, options: Options) -> None:
    if options.tune_on and options.threshold is not None:
        raise InputError("--threshold and --tune-on both set the threshold. Give one.")
    figures, lines = asyncio.run(_evaluate(file, choice, options))
    print(json.dumps(figures.to_record(), indent=2) if options.as_json else "\n".join(lines))


async def _evaluate(file: Path, choice: ModelChoice, options: Options) -> tuple[Figures, list[str]]:
    params = refuse_conflicts(params_of(choice.workspace))
    journals = choice.workspace.journals if choice.workspace else None
    # Only the model knows how to cut logs into steps. A fault in any other file shows before the wait for it.
    has_logs = any(are_logs([each], params.prepare.for_other_files()) for each in (file, options.tune_on) if each)
    early = None if has_logs else _read_both(file, options.tune_on, params, BY_LINE)
    seen = trained_on(choice)
    async with choice.open_backend() as backend:
        whole, calibration = early or _read_both(file, options.tune_on, params, backend.scoring.splitter)
        judged = _unseen(whole, seen, file, params).first(options.limit)
        evaluator = FileEvaluator(backend, options.threshold)
        if calibration:
            await evaluator.calibrate(calibration.labelled)
        if whole.labelled:
            steps = await evaluator.first_errors(judged, whole)
            return steps, [STEPS_HEADER, *step_table(file.name, steps)]
        answers = await evaluator.reranking(judged.problems, options.samples, params, journals)
        return answers, [HEADER, *answer_table(f"Reranking on {file.name}", answers)]


def _unseen(whole: HeldOut, trained_on: Fingerprints, file: Path, params: Params) -> HeldOut:
    unseen = whole.unseen(trained_on, params.prepare.near_duplicate)
    if not (unseen.labelled if whole.labelled else unseen.problems):
        raise InputError(
            f"The model was trained on every problem in {file}, or on near-duplicates. Give other problems."
        )
    if seen := len(whole.ids - unseen.ids):
        note(f"Left out {seen} of {len(whole.ids)} problems: the model was trained on them, or on near-duplicates.")
    return unseen


def _read_both(file: Path, tune_on: Path | None, params: Params, splitter: Splitter) -> tuple[HeldOut, HeldOut | None]:
    if not (whole := _read(file, params, splitter)).ids:
        raise InputError(
            f"{file} has no gold answers, no outcomes and no step labels. Add an `answer` to each problem, or `passed` "
            "to each log."
        )
    return whole, _calibration_labels(tune_on, whole, params, splitter) if tune_on else None


def _read(file: Path, params: Params, splitter: Splitter) -> HeldOut:
    reading = params.prepare.for_other_files()
    found = read_sources([read_file(file, reading)], reading, get_domain(params), file, splitter)
    report_skipped(found.skipped)
    trees = (*found.labelled, *found.reviews)
    labelled = [tree for tree in trees if tree.labels or any(log.correct is not None for log in tree.logs)]
    return HeldOut([each for each in found.problems if each.answer or labelled], labelled=labelled)


def _calibration_labels(file: Path, evaluated: HeldOut, params: Params, splitter: Splitter) -> HeldOut:
    whole = _read(file, params, splitter)
    if not (kept := whole.without(evaluated.ids)).labelled:
        raise InputError(f"{file} has no step labels on problems other than those evaluated. Give another --tune-on.")
    if shared := len(whole.labelled) - len(kept.labelled):
        note(f"Left {shared} records out of tuning, since their problems are evaluated.")
    return kept
