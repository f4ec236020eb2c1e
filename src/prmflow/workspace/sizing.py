"""Fitting a new workspace to a user's data and machine: its preset, backbone, token limits, shares and limits."""

import io
import math
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from itertools import islice
from pathlib import Path

from prmflow.config.data_stages import PrepareParams
from prmflow.config.document import Document, validate
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.core.progress import note
from prmflow.core.splitter import Splitter
from prmflow.core.steps import own_text
from prmflow.core.tree import Tree
from prmflow.data.collection import collect
from prmflow.data.columns import find_columns
from prmflow.data.formats import FIRST_ROWS, PROBLEMS, detect, read_records
from prmflow.data.rows import Leftovers, Row
from prmflow.data.sources import DEFAULTS, read_file
from prmflow.data.splits import Splits, split
from prmflow.domains.code.tasks import find_task_columns
from prmflow.domains.domain import get_domain
from prmflow.hardware.gpus import GB, host_memory, present_gpus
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

LEAST_CHARACTERS_PER_TOKEN = 3.0
"""Fewer than in prose, since many tokenizers give each digit a token."""
WORDIER = 1.5
"""A policy's solution against `Survey.solution_lengths`."""

MIN_SAMPLE_TOKENS, MAX_SAMPLE_TOKENS = 256, 2048
"""A sample that ends sooner costs no more for a high limit, and problems that are added later may be longer."""
MAX_LENGTH = 8192
VALIDATION_PROBLEMS = 400
"""The validation problems to aim for. With 300, the gate nearly always promotes a model that is 5 points better."""
LEAST_MIXED_SHARE = 0.4
"""A cautious guess at the problems that get both right and wrong samples. Only those count for the gate."""
SMALL_DATAS_SHARES = (0.25, 0.3, 0.35, 0.4, 0.45, 0.5)
SHARE_OF_TOO_LITTLE = 0.4
"""Where no share gives the gate enough, this one soon will as the data grows."""
FIRST_RUN_SECONDS = 12 * 3600
"""Every problem is used, also those added later, unless the first run would take longer than this."""
LEAST_LIMITS = {"train": 200, "validation": 200, "test": 100, "extra": 100}
"""A run on fewer problems is not worth its time."""
BACKBONE_SECONDS = 4000
"""A larger backbone finds far more errors, and is worth about an hour."""


def choose_preset(files: Sequence[Path], reading: PrepareParams = DEFAULTS) -> str:
    heads = [_head(file, reading) for file in files]
    kinds = {kind for kind, _ in heads}
    if not kinds:
        return "demo"
    if "code" in kinds:
        return "code"
    if "problems" not in kinds:
        return "logs" if "logs" in kinds else "verifier"
    try:
        gpus = present_gpus()
    except InputError as error:
        note(f"warning: {error}")
        return "cpu"
    # Labels need a policy that is often wrong, so the larger one is only for hard problems.
    rows = [row for kind, rows in heads if kind == "problems" for row in rows]
    if 2 * sum(map(_has_latex, rows)) > len(rows) and gpus.count >= 4 and gpus.memory >= 75 * GB:
        return "math"
    can_offload = gpus.memory >= 22 * GB and (gpus.host_memory or 0) >= 48 * GB
    return "gsm8k" if gpus.memory >= 40 * GB or can_offload else "cpu"


def are_logs(files: Sequence[Path], reading: PrepareParams = DEFAULTS) -> bool:
    return bool(files) and all(_head(file, reading)[0] == "logs" for file in files)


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


def suit_to_machine(document: Document) -> None:
    """Does without what the preset counts on and this machine lacks."""
    train, runtime = document["train"], document.get("runtime", {})
    if train.get("backbone") in BACKBONES.keys() - (fitting := _backbones_that_fit()):
        train["backbone"] = fitting[0]
    has_vllm = shutil.which("vllm") or Path(sys.executable).with_name("vllm").exists()
    if runtime.get("engine") == "vllm" and not has_vllm:
        note("vLLM is not installed, so the slower embedded engine will sample. See docs/guides/gpus.md.")
        runtime["engine"] = "embedded"


def _backbones_that_fit() -> list[str]:
    memory = host_memory()
    with suppress(InputError):  # A GPU that torch cannot use.
        memory = min(memory, present_gpus().memory or memory)
    return [name for name, needed in BACKBONES.items() if needed <= memory]


def lift_limits(document: Document) -> None:
    """What holds for any data, and so also for data that cannot be read yet."""
    document["prepare"].pop("limit", None)
    if needs_policy(params := validate(document)):
        document.setdefault("policy", {})["max_tokens"] = max(params.policy.max_tokens, MIN_SAMPLE_TOKENS)


class Survey:
    """The data, read with no answer checked and no test run. So a run may find a few more rows unusable."""

    def __init__(self, params: Params) -> None:
        domain = get_domain(params).unchecked()
        with redirect_stderr(io.StringIO()):  # Trying each file has given the warnings.
            self.collection = collect(params.prepare, domain, domain.prompt(params.policy).splitter)
        self._splits: dict[str, Splits] = {}
        sets = [self.collection, *self.collection.held_out.values()]
        problems = [problem for each in sets for problem in each.problems]
        self.question_lengths = [len(each.question) for each in problems]
        self.solution_lengths = [len("".join(each.worked_steps).strip() or each.question) for each in problems]
        """Of the reference, or of the question where there is none."""
        self.labelled_lengths = [_longest_path(tree) for each in sets for tree in each.labelled]
        """Of the logs and labelled solutions, with their questions."""

    def splits(self, params: PrepareParams, **changes: object) -> Splits:
        """Raises `InputError` if there is too little data for a run."""
        params = params.model_copy(update=changes)
        if (key := params.model_dump_json()) not in self._splits:
            with redirect_stderr(io.StringIO()):
                self._splits[key] = split(self.collection, params)
        return self._splits[key]


def tokens_for(lengths: Sequence[int], share: float) -> float:
    """The tokens that hold that share of the texts, whose `lengths` are in characters."""
    place = min(int(share * len(lengths)), len(lengths) - 1)
    return sorted(lengths)[place] / LEAST_CHARACTERS_PER_TOKEN if lengths else 0


def questions_in(splits: Splits, name: str) -> int:
    return len({each.id for each in splits.problems[name]} | {tree.problem.id for tree in splits.labelled[name]})


def _longest_path(tree: Tree) -> int:
    paths = (*(log.path for log in tree.logs), *(label.node for label in tree.labels))
    return len(tree.problem.question) + max((sum(map(len, path)) for path in paths), default=0)


def size_to_data(document: Document, workspace: Workspace, survey: Survey) -> None:
    fit_lengths(document, survey, only_if_cut=False)
    document["prepare"] |= _shares(validate(document), survey)
    with suppress(InputError):  # Too little data for a run, or a GPU that torch cannot use. `init` reports both.
        if limits := _limits(validate(document), workspace, survey):
            document["prepare"]["limit"] = limits


def choose_backbone(document: Document, workspace: Workspace, survey: Survey) -> None:
    """The largest that this machine can run on all of the data in time, or else the smallest."""
    from prmflow.workspace.estimate import first_run_seconds

    with suppress(InputError):  # Too little data for a run, or a GPU that torch cannot use. `init` reports both.
        splits = survey.splits(validate(document).prepare)
        for backbone in _backbones_that_fit():
            trial = document | {"train": document["train"] | {"backbone": backbone}}
            if first_run_seconds(workspace, validate(trial), splits) <= BACKBONE_SECONDS:
                break
        document["train"]["backbone"] = backbone


def fit_lengths(document: Document, survey: Survey, only_if_cut: bool) -> None:
    """Raises the token limits. With `only_if_cut`, a limit that suits three quarters of the data is kept."""
    params = validate(document)
    sample, length = params.policy.max_tokens if needs_policy(params) else 0, params.train.max_length
    if sample and not (only_if_cut and WORDIER * tokens_for(survey.solution_lengths, 0.75) <= sample):
        needed = WORDIER * tokens_for(survey.solution_lengths, 0.99)
        sample = max(sample, min(64 * math.ceil(needed / 64), MAX_SAMPLE_TOKENS))
        document.setdefault("policy", {})["max_tokens"] = sample

    def longest(share: float) -> float:
        return max(tokens_for(survey.question_lengths, share) + sample, tokens_for(survey.labelled_lengths, share), 1)

    if not (only_if_cut and longest(0.75) <= length):
        context = published_sizes(params.train.backbone)["max_position_embeddings"]
        # A frozen backbone keeps nothing for a backward pass, so room for longer data costs it nothing now.
        wanted = MAX_LENGTH if params.train.mode == "frozen" else 2 ** math.ceil(math.log2(longest(0.99)))
        document["train"]["max_length"] = max(length, min(wanted, context, MAX_LENGTH))


def _shares(params: Params, survey: Survey) -> dict[str, float]:
    """Holds out as much as the gate needs: a small share of much data, and up to half of little."""
    own, needed = survey.collection, _needed_for_the_gate(params)
    problems = (*own.problems, *(tree.problem for tree in own.labelled))
    questions = len({each.id for each in problems if not own.marks.held_out(each)})
    share = min(max(math.ceil(100 * max(VALIDATION_PROBLEMS, 1.2 * needed) / max(questions, 1)) / 100, 0.02), 0.25)
    test_share = min(params.prepare.test_share, share, 0.1)

    def is_enough(validation_share: float) -> bool:
        with suppress(InputError):
            splits = survey.splits(params.prepare, validation_share=validation_share, test_share=test_share)
            return questions_in(splits, "validation") >= needed
        return False

    if share * questions < 2 * needed and share == SMALL_DATAS_SHARES[0]:
        share = next(filter(is_enough, SMALL_DATAS_SHARES), SHARE_OF_TOO_LITTLE)
    return {"validation_share": share, "test_share": test_share}


def _limits(params: Params, workspace: Workspace, survey: Survey) -> dict[str, int]:
    """If all of the data would take too long, shrinks each split alike, but leaves the gate what it needs."""
    from prmflow.workspace.estimate import first_run_seconds

    splits, limits = survey.splits(params.prepare), dict[str, int]()
    if (share := FIRST_RUN_SECONDS / first_run_seconds(workspace, params, splits)) >= 1:
        return {}
    for name, least in LEAST_LIMITS.items():
        needed = math.ceil(1.2 * _needed_for_the_gate(params)) if name == "validation" else 0
        size = questions_in(splits, name)
        if (limit := max(int(float(f"{share * size:.2g}")), least, needed)) < size:
            limits[name] = limit
    return limits


def _needed_for_the_gate(params: Params) -> float:
    is_sampled = params.generate.samples.validation and not params.registry.judges_steps
    return params.registry.min_problems / (1 - params.evaluate.tuning_share) / (LEAST_MIXED_SHARE if is_sampled else 1)
