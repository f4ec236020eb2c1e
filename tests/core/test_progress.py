from types import SimpleNamespace

from prmflow.core import progress


def test_time_left_follows_the_pace_after_loading(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    bar = progress.Progress("generate", 100, "solutions")
    clock.now = 60
    bar.advance(10)
    assert str(bar) == "generate: 10/100 solutions after 0:01:00"
    clock.now = 90
    bar.advance(30)
    assert str(bar) == "generate: 40/100 solutions after 0:01:30, about 0:01:00 left"


def test_tokens_show_before_any_solution_is_done():
    progress.count_tokens(7)
    bar = progress.Progress("generate", 224, "solutions")
    progress.count_tokens(1500)
    assert str(bar).endswith(", 1,500 tokens written")


def test_one_of_a_thing_is_singular(capsys):
    with progress.Progress("evaluate", 1, "problems") as bar:
        bar.advance()
    assert capsys.readouterr().err == "evaluate: 1 problem\nevaluate: 1 problem in 0:00:00\n"
