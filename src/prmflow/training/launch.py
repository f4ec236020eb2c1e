"""Training a model: where it starts from, running its processes, and collecting what they made."""

import os
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from string import Template

from pydantic import BaseModel

from prmflow.config.hub import backbone_source, damaged_file, pinned_backbone
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import Algorithms, RuntimeParams
from prmflow.core.errors import InputError, RunError, reported_error
from prmflow.core.files import (
    Record,
    atomic_write,
    copy_folder,
    digest,
    file_digest,
    read_json,
    remove,
    write_json,
    write_text,
)
from prmflow.core.fork_server import python_command
from prmflow.core.processes import child_environment, command_words, supervised
from prmflow.core.progress import note
from prmflow.data.near_duplicates import FINGERPRINT_FILES
from prmflow.hardware.gpus import present_gpus
from prmflow.hardware.layout import local_ranks
from prmflow.model.scores import ScoringConfig
from prmflow.training.parent import ANCESTRY, REPORT, UNKNOWN, Parent, base_of, is_classifier, parent_of

CURVE = "curve.jsonl"
"""Fine-tuning adds each step's figures to this file as they come."""
HELD_OUT, MOST_PROBLEMS = "held_out.jsonl", 256
"""The trees for the held-out loss, and how many of them are enough."""


class Job(BaseModel):
    """What each training process is told."""

    params: TrainParams
    trees: list[Path]
    model: Path
    scoring: ScoringConfig
    folder: Path
    """Holds the job's checkpoints and report."""
    checkpoint_seconds: float
    offload: str = "auto"
    features: Path
    """Where a frozen backbone's features are stored."""
    as_language_model: bool = False
    watched: Path | None = None
    """Where to write each step's figures, and to find held-out labels."""
    workspace: Path | None = None
    """The workspace of `params`, which their JSON leaves out."""

    @property
    def report(self) -> Path:
        return self.folder / "report.json"

    def failure(self, rank: int | str) -> Path:
        return self.folder / f"failure-{rank}"

    def write_report(self, counts: Mapping[str, int], summary: Record, losses: Sequence[float], **more: float) -> None:
        metrics = dict(sorted(counts.items())) | {"steps": len(losses)} | summary
        curve = [{"step": step, "loss": loss} for step, loss in enumerate(losses, start=1)]
        write_json(self.report, {"metrics": metrics, "curve": curve} | more)


def train_model(
    params: TrainParams,
    trees: list[Path],
    folder: Path,
    scoring: ScoringConfig,
    runtime: RuntimeParams,
    state: Path,
    features: Path | None = None,
    code: str = "",
    watched: Path | None = None,
) -> Record:
    """Trains on `trees`, saves the model in `folder`, and returns the run's `metrics` and its loss `curve`.

    Until it is done, `state` holds checkpoints that only an identical run resumes from. A frozen backbone's features go
    there too, unless `features` names a folder that keeps them. `code` identifies any plugin that shapes the model.
    """
    if parent := parent_of(pinned := pinned_backbone(params)):
        if (report := parent.record(REPORT)) and _has_nothing_to_learn(parent, params, trees, scoring):
            note(f"train: no label and no setting is new to {parent.name}, so its weights are kept as they are")
            copy_folder(report.parent, folder, without=(ANCESTRY, *FINGERPRINT_FILES))
            return read_json(report)
        params = _started_from(parent, params)
    elif is_classifier(backbone_source(pinned).config()):
        note(f"warning: {params.backbone} has no prmflow.json to say how its head is read, so a new head replaces it.")

    params = pinned_backbone(params)
    own = state / training_key(params, trees, scoring, code)
    with atomic_write(folder) as draft:
        job = Job(
            params=params,
            trees=trees,
            model=draft,
            scoring=scoring,
            folder=own,
            features=features or own / "features",
            checkpoint_seconds=runtime.checkpoint_seconds,
            offload=runtime.offload,
            watched=watched,
            workspace=params.workspace,
        )
        sft = {}
        if params.tune_epochs and params.mode == "fine_tune":
            sft["tuning"] = _run_sft(job, tuned := own / "tuning/model", runtime)["metrics"]
            job.params = params.model_copy(update={"backbone": str(tuned)})
        result = _run(job, runtime)
        result["metrics"] |= sft
        write_json(draft / REPORT, result)
    remove(own)
    return result


def training_key(params: TrainParams, trees: list[Path], scoring: ScoringConfig, code: str) -> str:
    """Equal for runs that would train the same model."""
    releases = Algorithms().train, version("deepspeed")
    return digest(params.model_dump(), scoring.to_record(), file_digest(*trees), code, *releases)


def warnings_about(parent: Parent, params: TrainParams) -> list[str]:
    """What a user should know before a run from this parent."""
    found = []
    if parent.trained_on is None:
        found.append(
            f"{parent.name} has no record of what it was trained on. All labels count as new to it, and the gate and "
            "the held-out figures may include problems that it has seen. A version such as models:/NAME@champion has "
            "that record, and so has a folder that `prmflow models export` writes."
        )
    elif not parent.ancestry and params.mode == "fine_tune":
        found.append(f"{parent.name} is a copy, which has no record of its labels. All labels count as new to it.")
    if params.mode == "fine_tune" and (obstacle := parent.head_obstacle(params)):
        found.append(f"The head of {parent.name} cannot be kept: {obstacle}. A new head is trained on all labels.")
    if parent.is_frozen and not parent.origin(params):
        found.append(
            f"{parent.name} ends at its head's layer, and the backbone that it was cut from is unknown or gone. Its "
            "own layers are all used, and the features that were stored for that backbone are not."
        )
    return found


def _has_nothing_to_learn(parent: Parent, params: TrainParams, trees: list[Path], scoring: ScoringConfig) -> bool:
    if params.mode == "frozen" or not parent.ancestry or parent.ancestry.changed_settings(params):
        return False
    return parent.new_problems(params, trees, scoring) == set()


def _started_from(parent: Parent, params: TrainParams) -> TrainParams:
    for warning in warnings_about(parent, params):
        note(f"warning: {warning}")
    if params.mode == "frozen":
        note(f"train: a head has one optimum, so it is fitted afresh, on the backbone of {parent.name}")
        return params
    if parent.ancestry and UNKNOWN in parent.ancestry.labels.values():
        note(f"train: {parent.name} did not record all its labels, so of the changed ones only reviews count as new")
    if parent.origin(params):
        params = base_of(params)
        note(f"train: starting from {params.backbone}, which {parent.name} was cut from")
    if params.tune_epochs and parent_of(pinned_backbone(params)):
        note(f"warning: train.tune_epochs is passed over, since SFT needs a language model and {parent.name} is none.")
        return params.model_copy(update={"tune_epochs": 0})
    return params


def _run_sft(main: Job, model: Path, runtime: RuntimeParams) -> Record:
    """Tunes the backbone on the reference solutions and saves it in `model`, unless an intact one is already there."""
    rate = main.params.tune_learning_rate
    schedule = {"epochs": main.params.tune_epochs, "learning_rate": rate, "head_learning_rate": rate}
    job = main.model_copy(update={"folder": model.parent, "as_language_model": True})
    job.params = main.params.model_copy(update=schedule)
    job.scoring = ScoringConfig(keeps_indentation=main.scoring.keeps_indentation)
    if model.exists() and job.report.exists():
        if not (damaged := damaged_file(model)):
            with suppress(InputError):
                return read_json(job.report)
        note(f"warning: {damaged or job.report} is damaged, so the tuned backbone is made again.")
    with atomic_write(model) as draft:
        return _run(job.model_copy(update={"model": draft}), runtime)


def _run(job: Job, runtime: RuntimeParams) -> Record:
    for left_over in [job.report, *job.folder.glob(job.failure("*").name)]:
        remove(left_over)
    write_text(job_file := job.folder / "job.json", job.model_dump_json())
    program = ["-m", "prmflow.training.rank", str(job_file)]
    if runtime.launcher:
        command = [*launcher_words(runtime), *program]
        with supervised(command, cwd=runtime.workspace, env=child_environment(), stdout=2) as launcher:
            status = launcher.wait()
    else:
        status = run_ranks(python_command(*program), runtime.processes)
    for error in filter(None, map(reported_error, sorted(job.folder.glob(job.failure("*").name)))):
        raise error
    if status != 0:
        raise RunError(
            f"A training process ended with status {status}; its output is above. A status of -9 or 137 means that "
            "the machine's own memory ran out. `prmflow doctor` says how much training needs."
        )
    if not job.report.exists():
        raise InputError(f"runtime.launcher left no result in {job.folder}. Its nodes must share that folder.")
    return read_json(job.report)


def launcher_words(runtime: RuntimeParams) -> list[str]:
    try:
        launcher = Template(runtime.launcher or "").substitute(os.environ)
    except (KeyError, ValueError) as error:
        raise InputError(f"runtime.launcher needs a variable that is not set: {error}. Export it.") from None
    remedy = "Give its full path, or set it to null for one machine."
    return command_words(launcher, "runtime.launcher", remedy, runtime.workspace)


def run_ranks(command: Sequence[str], processes: int | None) -> int:
    """Runs `command` once for each rank on this machine. Returns 0, or the status of the first to fail.

    The ranks meet through a file: torchrun's rendezvous would listen on every network interface.
    """
    ranks = local_ranks(processes, gpus := present_gpus())
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if ranks > 1:
        import torch

        defaults["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // ranks))
    if not gpus.count:
        defaults["DS_ACCELERATOR"] = "cpu"
    with ExitStack() as stack:
        rendezvous = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "rendezvous"
        env = defaults | dict(os.environ) | {"WORLD_SIZE": str(ranks), "PRMFLOW_RENDEZVOUS": f"file://{rendezvous}"}
        children = [
            stack.enter_context(supervised(command, env=env | {"RANK": rank, "LOCAL_RANK": rank}, stdout=2))
            for rank in map(str, range(ranks))
        ]
        while True:
            statuses = [child.poll() for child in children]
            if any(statuses) or None not in statuses:
                return next(filter(None, statuses), 0)
            time.sleep(0.02)
