"""Collecting deduplicated problems and step labels from the data folder and the Hub data sets."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple, Protocol

from prmflow.config.data_stages import PrepareParams
from prmflow.core.errors import InputError
from prmflow.core.files import Record
from prmflow.core.labels import merged
from prmflow.core.problem import HELD_OUT_SET, LOGGED, Problem
from prmflow.core.splitter import BY_LINE, Splitter
from prmflow.core.steps import context_in
from prmflow.core.tree import REVIEW, Tree
from prmflow.data.builtin import builtin_problems, written_problems
from prmflow.data.columns import USUAL_NAMES, named_cells
from prmflow.data.formats import PROBLEMS, detect, read_records
from prmflow.data.logs import tell_tasks_apart
from prmflow.data.problems import unused_columns
from prmflow.data.rows import Grader, Leftovers, Row, normalize_name
from prmflow.data.sources import Marks, problem_files, read_file, read_hub, strictest, unzipped

HELD_OUT_FOLDER = "held_out"

# Numbers and symbols tell problems apart; case, spacing and sentence marks do not.
TOKEN = re.compile(r"\d+(?:\.\d+)?|\w+|[^\w\s.,?]")


class Copy(NamedTuple):
    """A problem as one row gives it."""

    problem: Problem
    where: str
    position: int
    """The row's index among all usable rows."""
    mark: str | None


@dataclass
class Collection:
    problems: list[Problem] = field(default_factory=list)
    is_builtin: bool = field(default=False, kw_only=True)
    """The problems are generated ones, and not the user's."""
    labelled: list[Tree] = field(default_factory=list)
    """Imported step labels, a tree for each record."""
    reviews: list[Tree] = field(default_factory=list)
    """Corrections. They are kept apart, so that adding some changes nothing else about a workspace."""
    marks: Marks = field(default_factory=Marks)
    held_out: dict[str, "Collection"] = field(default_factory=dict)
    """The extra evaluation sets, by name."""
    duplicates: int = 0
    copies: list[list[Copy]] = field(default_factory=list)
    """For each problem, the rows that gave it."""
    leftovers: Leftovers = field(default_factory=Leftovers)
    by_row: dict[str, list[Problem]] = field(default_factory=dict)
    """By a problem's id, what each row gave to it. Each may have a group and logged solutions of its own."""
    groups: dict[Tree, str] = field(default_factory=dict)
    """The groups of records whose format keeps no such column."""

    @property
    def skipped(self) -> list[dict[str, str]]:
        return self.leftovers.rows

    def group_of(self, tree: Tree) -> str:
        return tree.problem.group or self.groups.get(tree, "")


class ProblemReader(Grader, Protocol):
    """The parts of a domain that collecting needs. `domains.domain.Domain` explains each."""

    def read_problems(
        self, rows: Iterable[Row], params: PrepareParams, skipped: list[dict[str, str]]
    ) -> list[tuple[Problem, Row]]: ...

    def golds_agree(self, a: str, b: str) -> bool: ...

    def complete(self, collection: Collection, params: PrepareParams) -> None: ...


def collect(params: PrepareParams, domain: ProblemReader, splitter: Splitter = BY_LINE) -> Collection:
    files, folder = problem_files(data := params.path(params.data)), data / HELD_OUT_FOLDER
    sources = [read_file(file, params, data) for file in files if folder not in file.parents]
    sources += [read_hub(spec, params.workspace) for spec in params.hub]
    checked = with_columns_checked(sources, params)
    collection = read_sources(checked, params, domain, params.data, splitter) if sources else Collection()
    collection.marks.require_clear()
    domain.complete(collection, params)
    for file in (file for file in files if folder in file.parents):
        name = re.sub(r"[^\w.-]+", "_", str(unzipped(file.relative_to(folder)).with_suffix("")))
        if name in collection.held_out:
            raise InputError(f"There would be two held-out sets named {name}. Rename {file}.")
        collection.held_out[name] = _read_set(file, name, params.for_other_files(), domain, splitter)
        collection.skipped.extend(collection.held_out[name].skipped)
    return collection


def _read_set(file: Path, name: str, params: PrepareParams, domain: ProblemReader, splitter: Splitter) -> Collection:
    own = read_sources([read_file(file, params)], params, domain, file, splitter)
    unanswered = (copies for problem, copies in zip(own.problems, own.copies, strict=True) if not problem.answer)
    own.skipped.extend({"where": each.where, "reason": "no answer"} for copies in unanswered for each in copies)
    own.problems = [in_held_out_set(problem, name) for problem in own.problems if problem.answer]
    trees = (*own.labelled, *own.reviews)
    own.labelled = [Tree(in_held_out_set(tree.problem, name), tree.rollouts, tree.labels) for tree in trees]
    return own


def with_columns_checked(sources: Iterable[Iterator[Row]], params: PrepareParams) -> Iterator[Iterator[Row]]:
    """Raises at the end if a parameter names a column that no row had, since a misspelt group would leak."""
    missing = {parameter for parameter in USUAL_NAMES if getattr(params, parameter)}

    def watched(row: Row) -> Row:
        missing.difference_update(named_cells(row, params) if missing else ())
        return row

    yield from (map(watched, source) for source in sources)
    for parameter in sorted(missing):
        raise InputError(
            f"No row has the column {getattr(params, parameter)!r} that prepare.{parameter} names. Check its spelling."
        )


def add_problems_to_sample(collection: Collection, params: PrepareParams) -> None:
    """If the data has no problems, uses those of the step labels that have answers, or else the built-in ones."""
    if collection.problems:
        return
    known = [tree.problem for tree in merged(collection.labelled) if tree.problem.answer]
    collection.is_builtin = not collection.labelled
    collection.problems = builtin_problems(params.builtin) + written_problems() if collection.is_builtin else known
    for tree in collection.labelled if known else ():
        group = {} if (own := collection.group_of(tree)) == tree.problem.group else {"group": own}
        collection.by_row.setdefault(tree.problem.id, []).append(_with_extra(tree.problem, group))


def read_sources(
    sources: Iterable[Iterator[Row]],
    params: PrepareParams,
    domain: ProblemReader,
    name: object,
    splitter: Splitter = BY_LINE,
) -> Collection:
    collection, copies, positions = Collection(), defaultdict(list), count()
    marked = list[tuple[Tree, str | None]]()
    remedy = (
        "Each row needs a question, and a final answer or a solution that ends in \\boxed{} or ####. "
        "prepare.question_column and prepare.answer_column name their columns."
    )
    for source in sources:
        kind, source = detect(source, params)
        if kind is not PROBLEMS:
            read_as = "logs" if kind.holds == "logs" else f"step labels in the format {kind.name}"
            remedy = f"It was read as {read_as}, as docs/reference/data-formats.md describes."
            for tree, rows in read_records(kind, source, collection.leftovers, params, splitter, domain):
                marked.append((tree, strictest([collection.marks.read(row, tree.problem) for row in rows])))
                _add_record(tree, rows, collection)
            continue
        for problem, row in domain.read_problems(source, params, collection.skipped):
            mark = collection.marks.read(row, problem)
            copies[_key(problem)].append(Copy(problem, row.where, next(positions), mark))
    for group in copies.values():
        _add_once(group, collection, domain)
    tell_tasks_apart(collection.labelled, collection.reviews)
    for tree, mark in marked:  # Only now, since a task is part of a problem's id.
        collection.marks.add(tree.problem, [mark])
    if not params.prefer_outcomes:
        _give_logs_to_their_problems(collection)
    collection.leftovers.columns |= dict.fromkeys(unused_columns(collection.problems))

    if not (collection.problems or collection.labelled or collection.reviews):
        cause = "{where} has {reason}".format(**collection.skipped[0]) if collection.skipped else "there are no rows"
        raise InputError(f"No usable problem in {name}: {cause}. {remedy}")
    return collection


def _add_record(tree: Tree, rows: list[Row], collection: Collection) -> None:
    is_review = any(label.source == REVIEW for label in tree.labels)
    (collection.reviews if is_review else collection.labelled).append(tree)
    cells = (cell for name, cell in rows[0].fields.items() if normalize_name(name) == "group")
    if not tree.problem.group and (group := next(cells, None)) not in (None, ""):
        collection.groups[tree] = str(group)


def _add_once(copies: list[Copy], collection: Collection, domain: ProblemReader) -> None:
    problems = [each.problem for each in copies]
    answered = [each for each in problems if each.answer]
    problem = (answered or problems)[0]
    if not all(domain.golds_agree(problem.answer, other.answer) for other in answered[1:]):
        answers = " and ".join(dict.fromkeys(repr(each.answer[:40]) for each in answered))
        conflict = {"reason": "one question with two answers", "answers": answers}
        collection.skipped.extend({"where": each.where} | conflict for each in copies)
        return
    if logged := [text for each in problems for text in each.extra.get(LOGGED, [])]:
        problem = _with_extra(problem, {LOGGED: logged})
    collection.problems.append(problem)
    collection.copies.append(copies)
    collection.duplicates += max(sum(LOGGED not in each.extra for each in problems) - 1, 0)
    collection.by_row[problem.id] = problems
    collection.marks.add(problem, (each.mark for each in copies))


def _give_logs_to_their_problems(collection: Collection) -> None:
    """Where another file has the gold answer, a plain log with no step label is a logged solution of that problem."""
    places, others = {_key(problem): place for place, problem in enumerate(collection.problems)}, []
    for tree in collection.labelled:
        texts = ["".join(log.steps) for log in tree.logs]
        if tree.labels or any(map(context_in, texts)) or (place := places.get(_key(tree.problem))) is None:
            others.append(tree)
            continue
        problem = collection.problems[place]
        collection.problems[place] = _with_extra(problem, {LOGGED: [*problem.extra.get(LOGGED, []), *texts]})
        collection.by_row[problem.id].append(_with_extra(tree.problem, {LOGGED: texts}))
        collection.marks.add(problem, [collection.marks.splits.get(tree.problem.id)])
    collection.labelled = others


def _key(problem: Problem) -> str:
    return " ".join(TOKEN.findall(problem.question.casefold()))


def in_held_out_set(problem: Problem, name: str) -> Problem:
    return _with_extra(problem, {HELD_OUT_SET: name})


def _with_extra(problem: Problem, columns: Record) -> Problem:
    return replace(problem, extra=problem.extra | columns)
