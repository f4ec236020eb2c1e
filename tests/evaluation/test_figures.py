import json
from pathlib import Path

import pytest

from prmflow.core.files import read_json
from prmflow.evaluation.figures import (
    AnswerFigures,
    StepFigures,
    read_corrections,
    read_curve,
    read_slices,
    write_curve,
    write_figures,
)

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
STORED = [(AnswerFigures, "evaluate.json"), (StepFigures, "steps.json")]


@pytest.mark.parametrize(("kind", "file"), STORED)
def test_figures_are_written_as_they_were_stored(kind, file):
    assert json.dumps(kind.read(FIXTURES / file)["test"].to_record()) == json.dumps(read_json(FIXTURES / file)["test"])


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_any_format_is_written_again_in_the_newest(version, tmp_path):
    file = FIXTURES.with_name(f"format-{version}") / "steps.json"
    slices = {"validation": []} | read_slices(file)
    write_figures(tmp_path / "steps.json", StepFigures.read(file), slices, read_corrections(file))
    assert json.loads((tmp_path / "steps.json").read_text()) == json.loads(file.read_text()) | {"format": 3}


def test_a_curve_has_a_column_for_each_method_and_keeps_its_intervals(tmp_path):
    methods = AnswerFigures.read(FIXTURES / "evaluate.json")["test"].methods
    write_curve(tmp_path / "curve.json", {8: methods})
    assert read_json(tmp_path / "curve.json")["points"][0]["weighted_vote"] == 0.625
    assert list(read_curve(tmp_path / "curve.json")) == [
        (8, 400, {name: own.accuracy for name, own in methods.items()})
    ]
