import math
import platform

import pytest

from prmflow.data.builtin import builtin_problems
from prmflow.hardware.devices import speed_up
from prmflow.model import preambles
from prmflow.model.encoder import Encoder
from prmflow.model.network import Network
from prmflow.model.scores import ScoringConfig
from support.tiny import tiny_classifier

PROBLEMS = builtin_problems(60)
RULES, OTHER_RULES = (" ".join(each.question for each in PROBLEMS[start : start + 8]) for start in (20, 40))


def logs(rules, count=4):
    return [(f"{rules}\n{each.question}", each.extra["steps"]) for each in PROBLEMS[:count]]


class Counted:
    def __init__(self, tokenizer, precision="fp32", **changes):
        module, scoring, self.read = tiny_classifier(**changes), ScoringConfig(readout="tokens"), []
        speed_up(module.base_model, precision)
        module.get_input_embeddings().register_forward_hook(lambda _, ids, __: self.read.append(ids[0].numel()))
        self.network = Network(module, Encoder(tokenizer, scoring), scoring)

    def score(self, solutions):
        """The logarithms of the step scores, and how many tokens they took."""
        self.read.clear()
        found = self.network.probabilities(solutions)
        return [math.log(score) for each in found for score in each.positive], sum(self.read)


def alone(tokenizer, solutions, **options):
    scored = [Counted(tokenizer, **options).score([each]) for each in solutions]
    return [score for scores, _ in scored for score in scores], sum(tokens for _, tokens in scored)


@pytest.mark.parametrize("size", [1, 2, 8])
def test_system_prompts_are_not_read_for_each_log_and_no_score_changes(tokenizer, size):
    solutions = [each for pair in zip(logs(RULES), logs(OTHER_RULES), strict=True) for each in pair]
    expected, whole = alone(tokenizer, solutions)
    model, shared = Counted(tokenizer), sum(len(tokenizer.encode(each)) for each in (RULES, OTHER_RULES))
    calls = [model.score(solutions[first : first + size]) for first in range(0, 8, size)]
    assert [score for scores, _ in calls for score in scores] == pytest.approx(expected, abs=1e-3)
    # A prompt is known to be shared only once a second problem has it.
    assert sum(tokens for _, tokens in calls) <= whole - (3 if size == 8 else 2) * (shared - 2 * preambles.STEP)
    assert model.score(solutions)[1] <= whole - 4 * (shared - 2 * preambles.STEP)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
def test_logs_after_a_kept_prompt_score_in_int8_nearly_as_in_fp32(tokenizer):
    sizes = {"hidden_size": 64, "initializer_range": 0.1}
    expected, whole = alone(tokenizer, logs(RULES), **sizes)
    scores, tokens = Counted(tokenizer, "int8", **sizes).score(logs(RULES))
    assert scores == pytest.approx(expected, rel=0.02)
    assert tokens < whole / 2


def test_a_log_that_is_scored_again_is_no_preamble(tokenizer):
    model, [(question, steps)] = Counted(tokenizer), logs(RULES, 1)
    first = model.score([(question, steps)])
    model.score([(question, steps[:1])])
    assert model.score([(question, steps)]) == first


def test_the_prompts_that_are_kept_fit_their_memory(tokenizer, monkeypatch):
    monkeypatch.setattr(preambles, "MAX_BYTES", limit := 60_000)
    model = Counted(tokenizer)
    for rules in (RULES, OTHER_RULES, RULES):
        assert model.score(logs(rules))[0] == pytest.approx(alone(tokenizer, logs(rules))[0], abs=1e-3)
        kept = [each for past in model.network.preambles._kept.values() for pair in past.values() for each in pair]
        assert 0 < sum(each.untyped_storage().nbytes() for each in kept) <= limit


def test_the_last_layer_leaves_out_the_question(tokenizer):
    model, rows = Counted(tokenizer), []
    for block in model.network.module.model.layers:
        block.mlp.down_proj.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1]))
    [(question, steps)] = logs(RULES, 1)
    _, tokens = model.score([(question, steps)])
    assert rows == [tokens, tokens - len(model.network.layout.question(question))]
