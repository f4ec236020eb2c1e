import asyncio

import pytest

from prmflow.config.data_stages import PolicyParams
from prmflow.core.completions import Completion
from prmflow.core.concurrency import for_each
from prmflow.core.problem import Problem
from prmflow.domains.math.problems import MathDomain
from prmflow.domains.prompt import Prompt
from support.scripted import Scripted


@pytest.mark.parametrize(
    ("steps", "text", "expected"),
    [
        ("line", "a\n\n\n b\nc", ("a\n\n\n", " b\n", "c")),
        ("paragraph", "\na\nb\n\n\nc\n", ("\na\nb\n\n\n", "c\n")),
        ("line", " \n", ()),
        ("line", "a\nProblem: the next one", ("a",)),
        ("line", "The answer is 1.\nThe answer is 2.", ("The answer is 1.\n",)),
    ],
)
def test_steps_keep_their_separators(steps, text, expected):
    assert Prompt(PolicyParams(steps=steps), MathDomain()).split(text) == expected


def test_a_few_shot_rollout_continues_the_half_written_answer():
    engine = Scripted(Completion("The answer is 4.", 5, "end_token"))
    [rollout] = engine.sample(start=("2 + 2 = 4.\n",))
    assert engine.requests[0].prompt.endswith("\n\nProblem: What is 2 + 2?\nSolution:\n2 + 2 = 4.\n")
    assert (rollout.path, rollout.correct) == (("2 + 2 = 4.\n", "The answer is 4."), True)


def test_a_chat_rollout_continues_the_open_turn_with_no_second_bos_and_no_date(backbone):
    engine = Scripted()
    engine.sample(start=("First,\n\n",), model=backbone, prompt="chat")
    [request] = engine.requests
    assert request.prompt.startswith("<s>2025-01-01[user]What is 2 + 2?")
    assert request.prompt.endswith("</s>[assistant]\nFirst,\n\n")
    assert not request.add_special_tokens


def test_a_blank_line_from_a_chat_model_is_not_taken_for_its_step(backbone):
    engine = Scripted(Completion("\n", 1, "stop_string"), Completion("Next.\n", 3, "stop_string"))
    [rollout] = engine.sample(one_step=True, model=backbone, prompt="chat")
    assert (rollout.steps, rollout.end, rollout.tokens) == (("\nNext.\n",), "step", 4)


@pytest.mark.parametrize(
    ("completion", "one_step", "end", "correct"),
    [
        (Completion("The answer is 4", 9, "length"), False, "cut", None),
        (Completion("It is 4, I think.", 9, "end_token"), False, "finished", False),
        (Completion("2 + 2 = 4.\n", 9, "stop_string"), True, "step", None),
        (Completion("The answer is 4.\n", 9, "stop_string"), True, "finished", True),
        (Completion("\n", 1, "stop_string"), True, "finished", False),
    ],
)
def test_how_a_rollout_ended_is_known(completion, one_step, end, correct):
    [rollout] = Scripted(completion).sample(one_step=one_step)
    assert (rollout.end, rollout.correct) == (end, correct)


def test_a_domain_from_outside_the_package(tmp_path, monkeypatch):
    (tmp_path / "my_domain.py").write_text(
        "from prmflow import Domain\n"
        "class Words(Domain):\n"
        "    examples = [('Say hi.', ['=> hi'])]\n"
        "    def extract(self, text): return text.partition('=> ')[2].strip() or None\n"
        "    def grade(self, gold, answer): return gold == answer.lower()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    engine = Scripted(Completion("=> BYE", 2, "end_token"))
    [rollout] = engine.sample(problem=Problem("Say bye.", "bye"), domain="my_domain:Words")
    assert (rollout.answer, rollout.correct) == ("BYE", True)
    assert engine.requests[0].prompt.startswith("Problem: Say hi.\nSolution:\n=> hi\n")


def test_seeds_derive_from_problem_prefix_and_visit():
    engine = Scripted()
    for options in ({}, {"visits": range(5, 7)}, {"start": ("a\n",)}, {"problem": Problem("?", "4")}, {"seed": 1}):
        engine.sample(**options)
    first, later, *others = (request.seed for request in engine.requests)
    assert later == first + 5
    assert all(abs(seed - first) > 10**6 and 0 <= seed < 2**63 for seed in others)


def test_only_what_the_store_lacks_is_sampled(tmp_path):
    first = Scripted().sample(range(4), store=tmp_path)
    engine = Scripted()
    assert engine.sample(range(4), store=tmp_path) == first
    assert engine.starts == 0
    assert engine.sample(range(6), store=tmp_path)[:4] == first
    engine.sample(range(3), store=tmp_path, temperature=0.1)
    assert [request.n for request in engine.requests] == [2, 3]


def test_a_corrected_answer_is_regraded_without_sampling(tmp_path):
    engine = Scripted()
    verdicts = [engine.sample(problem=Problem("?", gold), store=tmp_path)[0].correct for gold in ("5", "4")]
    assert (verdicts, len(engine.requests)) == ([False, True], 1)


def test_a_journal_torn_by_a_crash_loses_one_rollout(tmp_path):
    engine = Scripted()
    whole = engine.sample(range(3), store=tmp_path)
    [journal] = tmp_path.rglob("*.jsonl")
    journal.write_text(journal.read_text()[:-9])
    assert engine.sample(range(3), store=tmp_path) == engine.sample(range(3), store=tmp_path) == whole
    assert [request.n for request in engine.requests] == [3, 1]


def test_problems_advance_together_and_come_out_in_order():
    running, peaks, results = set(), [], []

    async def work(number):
        running.add(number)
        peaks.append(len(running))
        for _ in range(number % 7):
            await asyncio.sleep(0)
        running.remove(number)
        return number

    asyncio.run(for_each(range(100), work, results.append, limit=5))
    assert (results, max(peaks)) == (list(range(100)), 5)
