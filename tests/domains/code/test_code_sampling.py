"""The real policy, annotators and searches on code, over engines that a test controls."""

import asyncio
import random

import pytest

from prmflow.annotators.annotator import Models
from prmflow.annotators.run import annotate_tree
from prmflow.config.data_stages import AnnotateParams
from prmflow.config.model_stages import SearchParams
from prmflow.config.params import Params
from prmflow.core.completions import Completion
from prmflow.core.problem import Problem
from prmflow.core.tree import Label, Tree
from prmflow.domains.code.sandbox import Sandbox
from prmflow.evaluation.first_errors import measure_classes
from prmflow.model.encoder import Encoder
from prmflow.model.scores import ScoringConfig, StepProbabilities
from prmflow.sampling.sampler import sampled_tree
from prmflow.search.explorer import run_search
from support.coding import BODY, SLIP, rest_of_program
from support.scorers import scored_solutions
from support.scripted import Scripted
from support.tiny import tiny_tokenizer

TASK = Problem('def f(x):\n    """Doubles x."""', "assert f(3) == 6")


class Coder(Scripted):
    async def complete(self, request):
        self.requests.append(request)
        texts = [
            rest_of_program(request.prompt, random.Random(request.seed + n).random() < 0.5) for n in range(request.n)
        ]
        ends = [min(text.index(stop) + len(stop) for stop in request.stop if stop in text) for text in texts]
        return [Completion(text[:end], end, "stop_string") for text, end in zip(texts, ends, strict=True)]


class ErrorSpotter:
    async def score(self, question, steps):
        return ScoringConfig().read(StepProbabilities([0.1 if step == SLIP else 0.9 for step in steps], []))


@pytest.fixture
def sample(backbone, bubblewrap):
    def draw(engine, **options):
        [rollout] = engine.sample(problem=TASK, domain="code", **{"model": backbone} | options)
        return rollout

    return draw


@pytest.fixture(scope="module")
def joining(tmp_path_factory):
    """A policy whose tokenizer has one token for a line break and the indentation after it."""
    folder, tokenizer = tmp_path_factory.mktemp("joining"), tiny_tokenizer()
    tokenizer.add_tokens(["\n   "])
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("prompt", ["few_shot", "chat"])
def test_the_policy_continues_the_questions_function_and_stops_at_its_end(sample, prompt):
    engine = Scripted(Completion("    return x + x\n\nprint(f(1))\nprint(", 9, "length"))
    rollout = sample(engine, prompt=prompt)
    assert engine.requests[0].prompt.endswith(f"```python\n{TASK.question}\n")
    assert (rollout.steps, rollout.end, rollout.correct) == (("    return x + x\n\n",), "finished", True)
    assert rollout.answer == f"{TASK.question}\n    return x + x\n"


def test_a_chat_reply_may_write_the_function_anew(sample):
    rollout = sample(
        Scripted(Completion("Here:\n```python\ndef f(x):\n  return 2 * x\n```", 9, "end_token")), prompt="chat_api"
    )
    assert (rollout.steps, rollout.correct) == (("def f(x):\n", "  return 2 * x\n"), True)


def test_a_program_that_was_cut_has_no_verdict(sample):
    rollout = sample(Scripted(Completion("    return x + x", 9, "length")))
    assert (rollout.end, rollout.correct) == ("cut", None)


def test_a_step_goes_on_until_its_statement_is_whole(sample):
    lines = ["    # twice\n", "    y = (x +\n", "         x)\n"]
    rollout = sample(Scripted(*(Completion(line, 4, "stop_string") for line in lines)), one_step=True)
    assert (rollout.steps, rollout.end, rollout.tokens) == (("".join(lines),), "step", 12)


def test_a_line_break_that_shares_its_token_with_the_indentation_is_left_to_the_model(sample, joining):
    engine = Scripted(Completion("\n   ", 1, "length"), Completion(" return y\n", 3, "stop_string"))
    rollout = sample(engine, model=joining, start=(BODY[0],), one_step=True)
    assert [each.prompt.rpartition("=")[2] for each in engine.requests] == [" x + x", " x + x\n   "]
    assert (rollout.steps, rollout.tokens) == (("    return y\n",), 4)
    whole = sample(Scripted(Completion(" # so\n    return y\n```", 9, "stop_string")), model=joining, start=(BODY[0],))
    assert (whole.steps, whole.correct) == (("    return y\n",), True)


def with_policy(backbone, work):
    return asyncio.run(Coder().run(work, Params(domain="code", policy={"model": backbone})))


@pytest.mark.usefixtures("bubblewrap")
@pytest.mark.parametrize("method", ["omegaprm", "every_step", "mcts"])
def test_rollout_annotators_find_the_line_that_fails_the_tests(backbone, method):
    async def annotate(policy):
        return await annotate_tree(
            await sampled_tree(TASK, policy, 8), Models(policy, policy.domain), AnnotateParams(method=method)
        )

    values = {label.node: label.value for label in with_policy(backbone, annotate).tree.labels}
    assert (values[SLIP,], values[BODY[0],]) == (0, 1)


@pytest.mark.usefixtures("bubblewrap")
@pytest.mark.parametrize("method", ["hgs", "beam", "dvts", "mcts", "best_of_n"])
def test_a_search_ends_its_program_and_runs_no_test(backbone, monkeypatch, method):
    monkeypatch.setattr(Sandbox, "run", lambda *_: pytest.fail("The search ran a program."))
    settings = SearchParams(method=method, candidates=8, aggregation="min")
    found = with_policy(backbone, lambda policy: run_search(TASK, policy, ErrorSpotter(), settings))
    assert (found.best.steps, found.best.answer) == (tuple(BODY), f"{TASK.question}\n{''.join(BODY)}")


def test_a_model_for_code_sees_indentation(tokenizer):
    for keeps in (True, False):
        encoder = Encoder(tokenizer, ScoringConfig(keeps_indentation=keeps))
        assert (encoder.encode("q", ["  a\n"]) != encoder.encode("q", ["a\n"])) == keeps
        assert encoder.encode("q", ["\n a \n\n"]) == encoder.encode("q", [" a"])


def test_accuracy_per_class_counts_each_step_once():
    probabilities = {"a": (0.8, 0.1), "b": (0.3, 0.1), "c": (0.1, 0.8), "x": (0.1, 0.1), "y": (0.7, 0.1), "z": (0, 0)}

    class Model:
        def probabilities(self, solutions):
            return [
                StepProbabilities(*map(list, zip(*map(probabilities.get, steps), strict=True)))
                for _, steps in solutions
            ]

    labels = [
        Label(tuple(path), float(path[-1] in "abc"), 0, "", path == "ac") for path in ("a", "ab", "ac", "x", "ay", "az")
    ]
    figures = measure_classes(scored_solutions([Tree(TASK, labels=labels)], Model()), ScoringConfig())
    assert {
        name: (own.steps, own.accuracy.value) for name, own in figures if name in ("negative", "neutral", "positive")
    } == {
        "negative": (3, 2 / 3),
        "neutral": (1, 1),
        "positive": (2, 0.5),
    }
    assert [each.value for each in (figures.accuracy, figures.majority_class, figures.sibling_ranking)] == [
        4 / 6,
        3 / 6,
        2 / 3,
    ]
