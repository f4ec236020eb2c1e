"""The examples in docs/extending.md, from outside the package: a module each, and a line each in params.yaml."""

import re

import pytest

from prmflow.core.files import read_json
from prmflow.core.tree import read_trees
from prmflow.evaluation.figures import FIGURES_FORMAT
from prmflow.model.scores import SCORING_FORMAT
from support import TESTS
from support.commands import dvc
from support.server import serving
from support.small import PROBLEMS, small_workspace

pytestmark = pytest.mark.flows

PAGE = (TESTS.parent / "docs/extending.md").read_text()
LINES = {
    "domain": "units:Units",
    "annotate__method": "last_step:LAST_STEP",
    "train__loss": "smoothed:SMOOTHED",
    "search__method": "greedy:greedy",
}


def test_an_annotator_an_objective_a_domain_and_a_search_run_together(tmp_path, backbone):
    with serving("simulated") as server:
        settings = LINES | {"annotate__rollouts_per_probe": 2, "annotate__budget": 16, "train__epochs": 1}
        workspace = small_workspace(tmp_path / "w", backbone, server, PROBLEMS[:60], **settings)
        for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL):
            (workspace.root / name).write_text(code)
        dvc("repro", cwd=workspace.root)

    assert all("How many metres" in request["prompt"] for request in server.requests)
    labels = [label for tree in read_trees(workspace.labels) for label in tree.labels]
    assert {label.source for label in labels} == {"last_step"}
    # No model can get under the entropy of the smoothed targets, and the soft loss would choose its own aggregation.
    assert min(point["loss"] for point in read_json(workspace.plot("loss"))["points"]) > 0.325
    assert read_json(workspace.calibration, SCORING_FORMAT)["card"]["aggregation"] == "min"
    assert read_json(workspace.metrics("search"), FIGURES_FORMAT)["test"]["greedy_search"]["tokens"] > 0
    assert "smoothed.py" in (workspace.root / "dvc.yaml").read_text()
