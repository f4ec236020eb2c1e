import asyncio
from dataclasses import replace

import pytest

from prmflow.config.model_stages import SearchParams
from prmflow.config.params import RuntimeParams
from prmflow.config.plugins import SEARCHES
from prmflow.core.problem import Problem
from prmflow.core.tree import Rollout
from prmflow.model.scores import ScoringConfig, StepProbabilities
from prmflow.search.explorer import run_search
from prmflow.workspace.models import share_cpu
from support.simulated import GOLD, Oracle, SimulatedPolicy

PROBLEMS = [Problem(f"Question {number}", GOLD) for number in range(40)]
each_search = pytest.mark.parametrize("method", SEARCHES)


def search(method, policy, scorer=None, problem=PROBLEMS[0], **params):
    return asyncio.run(run_search(problem, policy, scorer or Oracle(), SearchParams(method=method, **params)))


class Spoilt(SimulatedPolicy):
    """Every draw after the first step has these changes."""

    def __init__(self, **changes):
        super().__init__()
        self.changes = changes

    async def sample(self, problem, start, visits, *, one_step=False):
        drawn = await super().sample(problem, start, visits, one_step=one_step)
        return drawn if one_step and not start else [replace(each, answer=None, **self.changes) for each in drawn]


class Maze:
    """A policy and a three-class scorer. A step's letters are its path; its sign is its class; `!` is an answer."""

    def __init__(self, children):
        self.children, self.asked = children, []

    async def sample(self, problem, start, visits, *, one_step=False):
        self.asked.append(start[-1] if start else "")
        options = self.children.get(self.asked[-1], ["dead-"]) if one_step else ["unguided!-"]
        steps = [options[visit % len(options)] for visit in visits]
        return [
            Rollout(start, (step,), "finished" if "!" in step else "step", 1, "maze", 0, step if "!" in step else None)
            for step in steps
        ]

    async def score(self, question, steps):
        probabilities = [{"+": (0.8, 0.1), "?": (0.1, 0.6), "-": (0.1, 0.1)}[step[-1]] for step in steps]
        return ScoringConfig().read(StepProbabilities(*map(list, zip(*probabilities, strict=True))))


@each_search
def test_the_scorer_decides_the_outcome(method):
    def solved(scorer):
        found = [search(method, SimulatedPolicy(4, 0.3), scorer, each, candidates=8) for each in PROBLEMS]
        return sum(each.best.answer == GOLD for each in found)

    assert solved(Oracle()) >= 34
    assert solved(Oracle(good=0.1)) <= 3


@each_search
def test_every_sampled_token_is_counted_and_no_draw_is_repeated(method):
    policy = SimulatedPolicy(depth=3)
    assert search(method, policy).tokens == policy.tokens > 0
    draws = [(start, visit) for start, visits in policy.calls for visit in visits]
    assert len(set(draws)) == len(draws)


@each_search
def test_the_gold_answer_is_kept_from_a_search(method):
    class Watched(SimulatedPolicy):
        async def sample(self, problem, *arguments, **options):
            answers.add(problem.answer)
            return await super().sample(problem, *arguments, **options)

    answers = set()
    search(method, Watched())
    assert answers == {""}


@each_search
@pytest.mark.parametrize(
    "changes",
    [{"steps": (), "end": "finished"}, {"steps": (" \n",), "end": "step"}, {"end": "cut"}],
    ids=["no step", "a blank step", "a step that never ends"],
)
def test_a_search_ends_on_steps_that_are_of_no_use(method, changes):
    policy = Spoilt(**changes)
    found = search(method, policy)
    assert found.tokens == policy.tokens
    assert found.best is None if method == "best_of_n" else (len(found.best.steps), found.best.answer) == (1, None)


@each_search
def test_all_negative_children_still_give_a_finished_solution(method):
    policy = SimulatedPolicy(error_rate=1)
    found = search(method, policy)
    assert found.best.answer is not None
    assert found.tokens == policy.tokens


@each_search
def test_no_request_follows_an_exhausted_budget(method):
    policy = SimulatedPolicy(depth=50)
    found = search(method, policy, budget=10, beams=1, max_steps=99)
    assert (len(policy.calls), found.tokens) == (1, policy.tokens)
    assert found.best is not None


@pytest.mark.parametrize("method", ["beam", "dvts", "mcts", "hgs"])
def test_a_finished_solution_is_returned_even_if_unfinished_ones_score_higher(method):
    maze = Maze({"": ["poor!-", "a+"], "a+": ["aa+"], "aa+": ["aaa+"]})
    assert search(method, maze, maze, beams=1, candidates=2, budget=5).best.answer == "poor!-"


@pytest.mark.parametrize("method", ["beam", "dvts", "mcts"])
def test_at_the_depth_limit_the_furthest_unfinished_solution_is_returned(method):
    best = search(method, SimulatedPolicy(depth=9), max_steps=2).best
    assert (len(best.steps), best.answer) == (2, None)


def test_beams_compete_and_the_trees_of_dvts_do_not():
    children = {"": ["a+", "b+", "c?", "d?"], "c?": ["c!+"]}
    beam, dvts = (search(method, maze := Maze(children), maze, beams=2, candidates=2) for method in ("beam", "dvts"))
    assert (beam.best.answer, dvts.best.answer) == (None, "c!+")


def test_mcts_comes_back_from_a_promising_dead_end():
    children = {"": ["a+", "b?"], "b?": ["b!+"]}
    greedy, patient = (search(method, maze := Maze(children), maze, beams=1) for method in ("beam", "mcts"))
    assert (greedy.best.answer, patient.best.answer) == (None, "b!+")


def test_hgs_takes_a_positive_step_at_once_then_a_neutral_one_and_backs_out_of_negative_ones():
    maze = Maze({"": ["n?", "a+", "x-"], "a+": ["ax-"], "n?": ["n!+"]})
    assert search("hgs", maze, maze, candidates=3).best.steps == ("n?", "n!+")
    assert maze.asked == ["", "", "a+", "a+", "a+", "", "n?"]


def test_hgs_out_of_iterations_finishes_its_trail_unguided():
    maze = Maze({"": ["a+"], "a+": ["aa+"]})
    assert search("hgs", maze, maze, iterations=2).best.steps == ("a+", "aa+", "unguided!-")


def test_hgs_takes_a_middling_score_for_neutral():
    calls = {}
    for accept in (0.5, 0.95):
        calls[accept] = (
            len(search("hgs", policy := SimulatedPolicy(error_rate=0), accept=accept).best.steps),
            len(policy.calls),
        )
    assert calls == {0.5: (4, 4), 0.95: (4, 16)}


@each_search
@pytest.mark.parametrize(
    ("runtime", "device", "overlaps"),
    [
        (RuntimeParams(engine="vllm"), "cpu", False),
        (RuntimeParams(urls=["http://localhost:8000"]), "cpu", False),
        (RuntimeParams(urls=["http://policy.invalid"]), "cpu", True),
        (RuntimeParams(engine="vllm"), "cuda", True),
    ],
)
def test_a_server_and_a_scorer_on_the_same_cores_take_turns_with_the_same_results(method, runtime, device, overlaps):
    at_work, seen = [], set()

    class Slow:
        async def sample(self, problem, *arguments, **options):
            return await self.work("sample", problem.question, SimulatedPolicy().sample(problem, *arguments, **options))

        async def score(self, question, steps):
            return await self.work("score", question, Oracle().score(question, steps))

        async def work(self, kind, question, result):
            at_work.append(kind)
            seen.add(len(set(at_work)))
            for _ in range(5 * int(question[-1])):
                await asyncio.sleep(0)
            at_work.remove(kind)
            return await result

    async def together():
        models = share_cpu(Slow(), Slow(), runtime, device)
        return await asyncio.gather(*(run_search(each, *models, SearchParams(method=method)) for each in PROBLEMS[:6]))

    assert asyncio.run(together()) == [search(method, SimulatedPolicy(), problem=each) for each in PROBLEMS[:6]]
    assert (2 in seen) == overlaps


@each_search
def test_a_beam_past_the_context_is_counted_and_ends_no_search(method):
    class Shortsighted(Oracle):
        async def score(self, question, steps):
            read = await super().score(question, steps[:2])
            return ScoringConfig().read(StepProbabilities(read.scores, []), len(steps))

    found = search(method, SimulatedPolicy(4, 0), Shortsighted())
    assert found.past_context > 0
    assert len(found.best.scored.scores) == len(found.best.steps)
    assert not found.best.unread or (found.best.value, found.best.scored.score) == (0, None)


class Weakest:
    """Its aggregation is `min`, and each step is its own score."""

    async def score(self, question, steps):
        return ScoringConfig(aggregation="min").read(StepProbabilities([float(each.strip("!")) for each in steps], []))


@pytest.mark.parametrize(("params", "expected"), [({}, ("0.6", "0.8!")), ({"aggregation": "last"}, ("0.1", "0.9!"))])
def test_a_search_ranks_as_its_model_does_and_the_last_step_breaks_ties(params, expected):
    maze = Maze({"": ["0.1", "0.6"], "0.1": ["0.9!"], "0.6": ["0.7!", "0.8!"]})
    assert search("beam", maze, Weakest(), **params).best.steps == expected


@pytest.mark.parametrize("aggregation", ["auto", "product"])
def test_a_solution_that_the_model_takes_for_unfinished_loses_as_in_reranking(aggregation):
    class Doubting:
        async def score(self, question, steps):
            finished = 0.0 if steps[-1] == "0.9!" else 1.0
            return ScoringConfig().read(StepProbabilities([float(steps[-1].strip("!"))], [], finished))

    found = search("beam", Maze({"": ["0.9!", "0.6!"]}), Doubting(), aggregation=aggregation)
    assert found.best.steps == ("0.6!",)
