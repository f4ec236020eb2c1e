"""`prmflow reproduce`."""

from collections.abc import Sequence
from pathlib import Path

from prmflow.core.errors import InputError, RunError
from prmflow.evaluation.figures import AnswerFigures
from prmflow.inference.source import pinned_version
from prmflow.pipeline.dvc.repro import STAGES
from prmflow.pipeline.workspace import Workspace, params_of
from prmflow.registry import reproduction
from prmflow.registry.choice import ModelChoice
from prmflow.registry.connection import open_registry
from prmflow.report.tables import HEADER, answer_table

FROM_TRAINING = ("train", "evaluate", "search")


def reproduce(version: str, into: Path | None, recompute: bool, retrain: bool, settings: Sequence[str]) -> None:
    home = Workspace.find()
    name = params_of(home).registry.name
    uri = version if "/" in version else f"models:/{name}{'/' if version.isdecimal() else '@'}{version}"
    if (model := ModelChoice(home, uri).registered()) is None:
        raise InputError(f"{version} is no registered version. Give its number, an alias, or models:/NAME/VERSION.")
    with open_registry(home, model.name) as registry:
        number = model.version or registry.resolve(model.alias)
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
    lines = [*answer_table(f"Recorded, on {split}", recorded), *answer_table(f"Reproduced, on {split}", new)]
    print("\n".join([HEADER, *lines]))
    first = next(each.stage for each in result.stages if each.differences)
    raise RunError(
        f"It does not match {model.name} version {number}: the weights differ, and the first stage to differ is "
        f"{first}. Samples depend on the engine's batches, and weights on the hardware. --retrain keeps the samples."
    )
