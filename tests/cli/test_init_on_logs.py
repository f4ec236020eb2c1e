"""`prmflow init` on logs."""

import re

import pytest

from prmflow.config.document import read_document
from support.commands import in_process
from support.logs import agent_logs, write_rows

LOGS = list(agent_logs(200))


@pytest.mark.parametrize(
    ("rows", "steps", "metric"),
    [
        (LOGS, "paragraph", "outcome_auc"),
        ([{"problem": "Why?", "response": "a\nb", "result": "pass"}], "line", "outcome_auc"),
        ([{"problem": "Why?", "response": "a\nb\n\nc", "labels": [None, None, True]}], "line", "step_auc"),
    ],
)
def test_init_reads_its_settings_off_the_logs(tmp_path, rows, steps, metric):
    printed = in_process("init", "prm", "--data", write_rows(tmp_path / "logs.jsonl", rows), cwd=tmp_path)
    params = read_document(tmp_path / "prm/params.yaml")
    assert re.search(r"\blogs\b", printed.splitlines()[0])
    assert (params["policy"]["steps"], params["registry"]["metric"]) == (steps, metric)
