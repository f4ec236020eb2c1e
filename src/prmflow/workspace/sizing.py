"""Fitting a new workspace to a user's data and machine: its preset, its token limits and its held-out shares."""

import io
import math
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from prmflow.annotators.annotator import get_annotator
from prmflow.config.data_stages import Limits, PrepareParams
from prmflow.config.document import Document, validate
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.problem import Problem
from prmflow.core.progress import note
from prmflow.core.splitter import Splitter
from prmflow.core.steps import own_text
from prmflow.core.tree import Tree
from prmflow.data.collection import Collection, collect
from prmflow.data.columns import find_columns
from prmflow.data.formats import DEFAULTS, FIRST_ROWS, PROBLEMS, detect, read_records
from prmflow.data.leftovers import Leftovers
from prmflow.data.rows import Row
from prmflow.data.sources import read_file
from prmflow.data.splits import Splits, split
from prmflow.domains.code.tasks import find_task_columns
from prmflow.domains.domain import get_domain
from prmflow.hardware.gpus import GB, Gpus, host_memory, present_gpus
from prmflow.hardware.shape import published_sizes
from prmflow.workspace.folder import Workspace
from prmflow.workspace.needs import needs_policy

BACKBONES = {
    "HuggingFaceTB/SmolLM3-3B": 12 * GB,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": 10 * GB,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 0,
}
"""The backbones to freeze, from the largest, each with the memory to ask for. Runs with the first have taken 9 GiB."""
LATEX = re.compile(r"\\[a-zA-Z]+|\^")

CHARACTERS_PER_TOKEN = 3.0
"""Fewer than in prose, since many tokenizers give each digit a token."""
WORDIER = 1.5
"""A policy's solution against the reference, or against the question where there is none."""

MIN_SAMPLE_TOKENS, MAX_SAMPLE_TOKENS = 256, 2048
"""A sample that ends sooner costs no more for a high limit, and problems that are added later may be longer."""
MAX_LENGTH = 8192
HELD_OUT = 400
"""The validation problems to aim for. With 300, the gate nearly always promotes a model that is 5 points better."""
MIXED_SHARE = 0.4
"""A cautious guess at the problems that get both right and wrong samples. Only those count for the gate."""
SMALL_DATAS_SHARES = (0.25, 0.3, 0.35, 0.4, 0.45, 0.5)
SHARE_OF_TOO_LITTLE = 0.4
"""Where no share gives the gate enough, this one soon will as the data grows."""
FIRST_RUN_SECONDS = 12 * 3600
"""Every problem is used, also those added later, unless the first run would take longer than this."""
MIN_TRAIN = 200
BACKBONE_SECONDS = 4000
"""A larger backbone finds far more errors, and is worth about an hour."""


def are_logs(files: Sequence[Path], params: PrepareParams = DEFAULTS) -> bool:
    with suppress(InputError):  # Reading the file for the workspace reports that.
        return bool(files) and all(detect(read_file(file, params), params)[0].holds == "logs" for file in files)
    return False


def suit_to_logs(document: Document, files: Sequence[Path], reading: PrepareParams = DEFAULTS) -> None:
    """Sets how responses are cut into steps, and what the gate judges by. `reading` has the user's own settings."""
    params = reading.model_copy(update={"prefer_outcomes": document["prepare"].get("prefer_outcomes", False)})
    by_line, by_paragraph = (_first_logs(files, params, Splitter(steps)) for steps in ("line", "paragraph"))
    # A list of labels fits only the rule that it was made with.
    if len(by_line) > len(by_paragraph) or (len(by_line) == len(by_paragraph) and not _has_paragraphs(by_paragraph)):
        document["policy"]["steps"] = "line"
    logs = max(by_line, by_paragraph, key=len)
    with_outcome = sum(any(log.correct is not None for log in tree.logs) for tree in logs)
    if 2 * sum(bool(tree.labels) for tree in logs) < with_outcome:
        document["registry"]["metric"] = "outcome_auc"


def _first_logs(files: Sequence[Path], params: PrepareParams, splitter: Splitter) -> list[Tree]:
    trees = list[Tree]()
    for file in files:
        with suppress(InputError):
            kind, rows = detect(islice(read_file(file, params), FIRST_ROWS), params)
            if kind is not PROBLEMS:
                trees += (tree for tree, _ in read_records(kind, rows, Leftovers(), params, splitter))
    return trees


def _has_paragraphs(logs: Sequence[Tree]) -> bool:
    """Whether at least half of the logs that have line breaks have blank lines or fenced blocks."""
    texts = [[own_text(step) for log in tree.logs for step in log.steps] for tree in logs]
    broken = [steps for steps in texts if any("\n" in step for step in steps)]
    return 2 * sum(any(re.search(r"\n[ \t]*\n|```", step) for step in steps) for steps in broken) >= len(broken)


def choose_preset(files: Sequence[Path], reading: PrepareParams = DEFAULTS) -> str:
    heads = [_head(file, reading) for file in files]
    kinds = {kind for kind, _ in heads}
    if not kinds:
        return "demo"
    if "code" in kinds:
        return "code"
    if "problems" not in kinds:
        return "logs" if "logs" in kinds else "verifier"
    rows = [row for kind, rows in heads if kind == "problems" for row in rows]
    return _for_problems(_usable_gpus(), is_hard=2 * sum(map(_has_latex, rows)) > len(rows))


def suit_to_machine(document: Document) -> None:
    """Does without what the preset counts on and this machine lacks."""
    train, runtime = document["train"], document.get("runtime", {})
    if train.get("backbone") in BACKBONES.keys() - (fitting := backbones_that_fit()):
        train["backbone"] = fitting[0]
    if runtime.get("engine") == "vllm" and not (
        shutil.which("vllm") or Path(sys.executable).with_name("vllm").exists()
    ):
        note("vLLM is not installed, so the slower embedded engine will sample. See docs/guides/gpus.md.")
        runtime["engine"] = "embedded"


def backbones_that_fit() -> list[str]:
    memory = _memory_for_a_backbone()
    return [name for name, needed in BACKBONES.items() if needed <= memory]


def _for_problems(gpus: Gpus, is_hard: bool) -> str:
    """Labels need a policy that is often wrong, so the larger one is only for hard problems."""
    if is_hard and gpus.count >= 4 and gpus.memory >= 75 * GB:
        return "math"
    can_offload = gpus.memory >= 22 * GB and (gpus.host_memory or 0) >= 48 * GB
    return "gsm8k" if gpus.memory >= 40 * GB or can_offload else "cpu"


def _head(file: Path, reading: PrepareParams) -> tuple[str, list[Row]]:
    """The kind of the file, and its first rows."""
    with suppress(InputError):  # Reading the file for the workspace reports that.
        rows = list(islice(read_file(file, reading), FIRST_ROWS))
        if (kind := detect(rows, reading)[0]) is not PROBLEMS:
            return kind.holds, rows
        return "code" if rows and _is_code_task(rows[0]) else "problems", rows
    return "problems", []


def _is_code_task(row: Row) -> bool:
    with suppress(InputError):
        find_columns(row, DEFAULTS)
        return False
    with suppress(InputError):
        return bool(find_task_columns(row, DEFAULTS))
    return False


def _has_latex(row: Row) -> bool:
    """A box alone does not count, since word problems have one too."""
    return any(found != "\\boxed" for found in LATEX.findall(str(row.fields).replace("\\n", " ")))


def _usable_gpus() -> Gpus:
    try:
        return present_gpus()
    except InputError as error:
        note(f"warning: {error}")
        return Gpus()


def _memory_for_a_backbone() -> int:
    with suppress(InputError):
        if (gpus := present_gpus()).count:
            return min(gpus.memory, host_memory())
    return host_memory()


class Survey:
    def __init__(self, params: Params) -> None:
        """No answer is checked and no test is run, so a run may find a few more rows unusable."""
        domain = get_domain(params).unchecked()
        with redirect_stderr(io.StringIO()):  # Trying each file has given the warnings.
            self.collection = collect(params.prepare, domain, domain.prompt(params.policy).splitter)
        self._splits: dict[str, Splits] = {}

    def splits(self, params: Params, limits: Limits | None = None) -> Splits:
        """Raises `InputError` if there is too little data for a run."""
        prepare = params.prepare.model_copy(update={"limit": limits or params.prepare.limit})
        if (key := prepare.model_dump_json()) not in self._splits:
            with redirect_stderr(io.StringIO()):
                self._splits[key] = split(self.collection, prepare)
        return self._splits[key]

    @property
    def questions(self) -> int:
        """Those that the shares apply to."""
        own = self.collection
        problems = (*own.problems, *(tree.problem for tree in own.labelled))
        return len({each.id for each in problems if not own.marks.held_out(each)})

    def sample_tokens(self, share: float) -> float:
        """The tokens in which a policy can be expected to solve that share of the problems."""
        lengths = [len("".join(each.worked_steps).strip() or each.question) for each in self._problems()]
        return WORDIER * _quantile(lengths, share) / CHARACTERS_PER_TOKEN

    def question_tokens(self, share: float) -> float:
        return _quantile([len(each.question) for each in self._problems()], share) / CHARACTERS_PER_TOKEN

    def labelled_tokens(self, share: float) -> float:
        """The tokens that hold that share of the logs and labelled solutions, with their questions."""
        trees = (tree for each in self._collections() for tree in each.labelled)
        return _quantile(list(map(_longest_path, trees)), share) / CHARACTERS_PER_TOKEN

    def _collections(self) -> list[Collection]:
        return [self.collection, *self.collection.held_out.values()]

    def _problems(self) -> Iterator[Problem]:
        return (problem for each in self._collections() for problem in each.problems)


def questions_in(splits: Splits, name: str) -> int:
    return len({each.id for each in splits.problems[name]} | {tree.problem.id for tree in splits.labelled[name]})


def _longest_path(tree: Tree) -> int:
    paths = (*(log.path for log in tree.logs), *(label.node for label in tree.labels))
    return len(tree.problem.question) + max((sum(map(len, path)) for path in paths), default=0)


def _quantile(values: Sequence[int], share: float) -> int:
    return sorted(values)[min(int(share * len(values)), len(values) - 1)] if values else 0


def lift_limits(document: Document) -> None:
    """What holds for any data, and so also for data that cannot be read yet."""
    document["prepare"].pop("limit", None)
    if needs_policy(params := validate(document)):
        document.setdefault("policy", {})["max_tokens"] = max(params.policy.max_tokens, MIN_SAMPLE_TOKENS)


def choose_backbone(document: Document, workspace: Workspace, survey: Survey) -> None:
    """The largest that this machine can run on all of the data in time, or else the smallest."""
    from prmflow.workspace.estimate import first_run_seconds

    def seconds(backbone: str) -> float:
        params = validate(document | {"train": document["train"] | {"backbone": backbone}})
        return first_run_seconds(workspace, params, splits)

    with suppress(InputError):  # Too little data for a run, or a GPU that torch cannot use. `init` reports both.
        splits, (*larger, smallest) = survey.splits(validate(document)), backbones_that_fit()
        document["train"]["backbone"] = next((each for each in larger if seconds(each) <= BACKBONE_SECONDS), smallest)


def size_to_data(document: Document, workspace: Workspace, survey: Survey) -> None:
    params, collection = validate(document), survey.collection
    has_references = any(problem.worked_solution for problem in collection.problems)
    if get_annotator(params.annotate).needs_reference and not (has_references or collection.labelled):
        document["annotate"] = {"method": "omegaprm", "budget": 8, "rollouts_per_probe": 4}
        document["generate"]["samples"]["train"] = 4
        document["train"]["loss"] = "soft"
    fit_lengths(document, survey, only_if_cut=False)
    _fit_shares(document, survey)
    with suppress(InputError):  # Too little data for a run, or a GPU that torch cannot use. `init` reports both.
        _fit_time(document, workspace, survey.splits(validate(document)))


def fit_lengths(document: Document, survey: Survey, only_if_cut: bool) -> None:
    """Raises the token limits. With `only_if_cut`, a limit that suits three quarters of the data is kept."""
    params = validate(document)
    sample, length = params.policy.max_tokens if needs_policy(params) else 0, params.train.max_length
    if sample and not (only_if_cut and survey.sample_tokens(0.75) <= sample):
        sample = max(sample, min(64 * math.ceil(survey.sample_tokens(0.99) / 64), MAX_SAMPLE_TOKENS))
        document.setdefault("policy", {})["max_tokens"] = sample

    def longest(share: float) -> float:
        return max(survey.question_tokens(share) + sample, survey.labelled_tokens(share), 1)

    if not (only_if_cut and longest(0.75) <= length):
        context = published_sizes(params.train.backbone)["max_position_embeddings"]
        # A frozen backbone keeps nothing for a backward pass, so room for longer data costs it nothing now.
        wanted = MAX_LENGTH if params.train.mode == "frozen" else 2 ** math.ceil(math.log2(longest(0.99)))
        document["train"]["max_length"] = max(length, min(wanted, context, MAX_LENGTH))


def _fit_shares(document: Document, survey: Survey) -> None:
    """Holds out as much as the gate needs: a small share of much data, and up to half of little."""
    params = validate(document)
    needed = _needed_for_the_gate(params)
    share = min(max(math.ceil(100 * max(HELD_OUT, 1.2 * needed) / max(survey.questions, 1)) / 100, 0.02), 0.25)
    document["prepare"] |= {"validation_share": share, "test_share": min(params.prepare.test_share, share, 0.1)}
    if share * survey.questions < 2 * needed and share == SMALL_DATAS_SHARES[0]:
        enough = (each for each, count in _validation_sizes(document, survey) if count >= needed)
        document["prepare"]["validation_share"] = next(enough, SHARE_OF_TOO_LITTLE)


def _needed_for_the_gate(params: Params) -> float:
    is_sampled = params.generate.samples.validation and not params.registry.judges_steps
    return params.registry.min_problems / (1 - params.evaluate.tuning_share) / (MIXED_SHARE if is_sampled else 1)


def _fit_time(document: Document, workspace: Workspace, splits: Splits) -> None:
    """If all of `splits` would take too long, limits the held-out problems, and then those for training."""
    from prmflow.workspace.estimate import first_run_seconds

    params = validate(document)

    def seconds(limits: dict[str, int]) -> float:
        return first_run_seconds(workspace, params, _first_of(splits, Limits(**limits)))

    if seconds({}) <= FIRST_RUN_SECONDS:
        return
    # Held-out problems get up to a third of the time, but the gate gets what it needs. Test decides nothing.
    needed = math.ceil(1.2 * _needed_for_the_gate(params))
    for most in (2 * HELD_OUT, HELD_OUT, HELD_OUT // 2):
        wanted = {"validation": max(most, needed), "test": most // 2, "extra": most // 2}
        limits = {name: limit for name, limit in wanted.items() if questions_in(splits, name) > limit}
        if seconds(limits | {"train": 1}) <= FIRST_RUN_SECONDS / 3:
            break
    if (whole := seconds(limits)) > FIRST_RUN_SECONDS and (train := questions_in(splits, "train")) > MIN_TRAIN:
        least = seconds(limits | {"train": MIN_TRAIN})
        fitting = MIN_TRAIN + (train - MIN_TRAIN) * max(FIRST_RUN_SECONDS - least, 0) / max(whole - least, 1)
        limits["train"] = int(float(f"{fitting:.2g}"))
    document["prepare"]["limit"] = limits


def _validation_sizes(document: Document, survey: Survey) -> Iterator[tuple[float, int]]:
    for share in SMALL_DATAS_SHARES:
        params = validate(document | {"prepare": document["prepare"] | {"validation_share": share}})
        with suppress(InputError):
            yield share, questions_in(survey.splits(params), "validation")


def _first_of(splits: Splits, limits: Limits) -> Splits:
    """About what the limits would leave, without the time that splitting again takes."""
    problems, labelled = {}, {}
    for name, trees in splits.labelled.items():
        kept = set(sorted({tree.problem.id for tree in trees})[: getattr(limits, name)])
        labelled[name] = [tree for tree in trees if tree.problem.id in kept]
        problems[name] = splits.problems[name][: getattr(limits, name)]
    return replace(splits, problems=problems, labelled=labelled)
