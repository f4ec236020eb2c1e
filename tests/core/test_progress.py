import io
import re
import subprocess
import sys

import pytest

from prmflow.core import progress
from support.waiting import wait_for

HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
CLOCK = r"\d:\d\d:\d\d"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def frequent_updates(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_UPDATES", 0.01)
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "120")


def stderr_as(stream, monkeypatch, term="xterm"):
    monkeypatch.setenv("TERM", term)
    monkeypatch.setattr(sys, "stderr", stream)
    return stream


@pytest.mark.parametrize(("stream", "term"), [(io.StringIO, "xterm"), (Terminal, "dumb")])
def test_a_log_gets_plain_lines_with_tokens_and_then_the_time_left(monkeypatch, stream, term):
    log = stderr_as(stream(), monkeypatch, term)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LOG_LINES", 0)
    progress.count_tokens(7)
    with progress.Progress("generate", 100, "solutions") as bar:
        progress.count_tokens(1500)
        assert wait_for(lambda: re.search(r"generate: 0/100 solutions.* 1,500 tokens", log.getvalue()))
        bar.advance(10)
        assert wait_for(lambda: "10/100" in log.getvalue())
        # The first results took the time of loading too, so they give no estimate.
        assert not re.search(f"{CLOCK}.*{CLOCK}", log.getvalue())
        bar.total = 90
        bar.advance(30, "loss 0.5")
        assert wait_for(lambda: re.search(rf"40/90 .*{CLOCK}.*loss 0.5.*{CLOCK}", log.getvalue()))
    assert "\x1b" not in log.getvalue().replace(progress.CLEAR_LINE, "")


def test_a_terminal_gets_a_bar_with_text_as_written_and_results_stay_on_stdout(capsys, monkeypatch):
    terminal = stderr_as(Terminal(), monkeypatch)
    with progress.Progress("sample [/model]", 4, "[b]rows") as bar:
        bar.advance(1, "[red] :smile:")
        assert wait_for(lambda: re.search(r"sample \[/model\] .*1/4 \[b\]rows .*\[red\] :smile:", terminal.getvalue()))
        assert terminal.getvalue().rfind(SHOW_CURSOR) > terminal.getvalue().rfind(HIDE_CURSOR)
        progress.note("warning: [/bold]")
        print("result")
    assert f"{progress.CLEAR_LINE}warning: [/bold]" in terminal.getvalue()
    assert capsys.readouterr().out == "result\n"


def test_one_of_a_thing_is_singular(capsys):
    with progress.Progress("evaluate", 1, "problems") as bar:
        bar.advance()
    assert re.findall(r"\b1 problems?", capsys.readouterr().err) == ["1 problem"] * 2


def test_quiet_progress_prints_nothing_and_needs_no_rich():
    program = """
import sys
sys.modules["rich"] = None
from prmflow.core.progress import Progress
with Progress("score", 1, "rows", quiet=True) as bar:
    bar.advance()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
