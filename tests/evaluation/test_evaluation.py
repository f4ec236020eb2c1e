import pytest

from prmflow.config.evaluation import Evaluate
from prmflow.core.problem import Problem
from prmflow.core.tree import Rollout, Tree
from prmflow.data.builtin import builtin_problems
from prmflow.domains.math.domain import MathDomain
from prmflow.evaluation.calibration import calibrate, tuning_ids
from prmflow.evaluation.diagnostics import calibration_errors, length_bias
from prmflow.evaluation.intervals import compare
from prmflow.evaluation.leads import leads, outcomes
from prmflow.evaluation.measures import measure_reranking, measure_searches
from prmflow.evaluation.samples import ProblemSamples, Sample
from prmflow.evaluation.scoring import answered, collect_samples
from prmflow.evaluation.votes import accuracy, ranking
from prmflow.reward.scores import ScoringConfig, StepProbabilities


def problem(*samples, name="p"):
    """Each sample is its vote and its step scores. Vote 0 is the right answer."""
    return ProblemSamples(name, [Sample(vote, vote == 0, 10, scores) for vote, *scores in samples])


WORKED = problem((0, 0.6), (1, 0.7), (0, 0.3), (None,), (2, 0.1), (2, 0.1), (2, 0.1))


@pytest.mark.parametrize(
    ("method", "n", "expected"),
    [
        ("pass_at_1", 7, 2 / 7),
        ("majority_vote", 7, 0),
        ("best_of_n", 7, 0),
        ("weighted_vote", 7, 1),
        ("pass_at_n", 2, 11 / 21),
        ("best_of_n", 1, 2 / 7),
        # Of 21 pairs, 3 hold a right answer and no rival, and 8 are ties.
        ("majority_vote", 2, (3 + 8 / 2) / 21),
        ("best_of_n", 2, 9 / 21),
    ],
)
def test_a_worked_example_of_each_method(method, n, expected):
    assert accuracy(WORKED, method, n, ScoringConfig()) == pytest.approx(expected)


@pytest.mark.parametrize(("threshold", "expected"), [(0.05, 0), (0.2, 1), (0.5, 0.5), (0.65, 0), (0.9, 0)])
def test_the_filtered_vote_drops_flagged_solutions_unless_all_are(threshold, expected):
    assert accuracy(WORKED, "filtered_vote", 7, ScoringConfig(threshold=threshold)) == expected


def test_problems_may_have_unequal_numbers_of_solutions():
    figures, _ = measure_reranking([WORKED, problem((0, 0.5), name="alone")], ScoringConfig())
    assert (figures["samples"], figures["majority_vote"]["accuracy"]) == (7, 0.5)


def test_a_worked_example_of_calibration():
    figures = calibration_errors([0.9, 0.9, 0.2, 0.2], [True, False, False, False])
    assert figures == pytest.approx({"calibration_error": (0.4 + 0.2) / 2, "brier": (0.01 + 0.81 + 0.04 + 0.04) / 4})


@pytest.mark.parametrize(("aggregation", "share"), [("product", 1), ("min", 0.5)])
def test_a_bias_toward_short_solutions_shows_among_equals(aggregation, share):
    samples = problem((0, 0.9), (0, 0.9, 0.9), (1, 0.99, 0.99, 0.99))
    assert length_bias([samples], ScoringConfig(aggregation=aggregation))["shorter_preferred"] == share


def test_tuning_finds_how_neutral_should_count():
    samples = [Sample(0, True, 1, [0.6], [0.1]), Sample(1, False, 1, [0.1], [0.8])]
    problems = [ProblemSamples(str(number), samples) for number in range(5)]
    assert calibrate(problems, [], ScoringConfig(), Evaluate()).scoring.neutral == "negative"
    fixed = calibrate(problems, [], ScoringConfig(), Evaluate(neutral="positive", threshold=0.25)).scoring
    assert (fixed.neutral, fixed.threshold) == ("positive", 0.25)


def test_ranking_counts_pairs_and_gives_ties_half():
    assert ranking(WORKED, ScoringConfig()) == 6 / 8
    assert ranking(problem((0, 0.5), (1, 0.5)), ScoringConfig()) == 0.5
    assert ranking(problem((0, 0.5), (None,)), ScoringConfig()) is None


def test_equivalent_answers_vote_together():
    answers = ["0.5", "\\frac{1}{2}", "2", None]
    tree = Tree(Problem("?", "2"), [Rollout((), ("x",), "finished", 1, "p", 0, each, each == "2") for each in answers])
    assert [sample.vote for sample in collect_samples(tree, MathDomain()).samples] == [0, 0, 1, None]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("(3, \\pi/2)", "\\left(3,\\frac{\\pi}{2}\\right)"),
        ("\\frac{x+y}{2}", "0.5y + 0.5x"),
        ("\\{1, 2\\}", "\\{2, 1\\}"),
        ("\\sqrt{8}", "2\\sqrt2"),
    ],
)
def test_the_shortcut_for_votes_parts_no_equal_answers_and_spares_the_algebra_of_others(a, b, monkeypatch):
    assert MathDomain().same(a, b)
    monkeypatch.delattr("prmflow.domains.math.grading.equivalence.compare_symbolically")
    assert not MathDomain().same(a, "\\sum_{k=1}^\\infty \\frac{p}{k^3}")


def test_intervals_are_paired():
    majority = [0.0, 1.0] * 50
    figures = compare([1.0] * 16 + majority[16:], majority)
    assert figures["gain"] == pytest.approx(0.08)
    assert (figures["gain_low"], figures["gain_high"]) == pytest.approx((0.03, 0.135), abs=0.011)
    assert figures["accuracy_low"] < 0.5


def test_agreement_on_a_few_problems_is_no_certainty():
    figures = compare([0.0] * 5, [0.0] * 5)
    assert (figures["accuracy_low"], figures["accuracy_high"], figures["gain_low"]) == pytest.approx(
        (0, 0.522, -0.522), abs=1e-3
    )


def test_the_curve_doubles_n_and_counts_tokens():
    figures, curve = measure_reranking([WORKED], ScoringConfig())
    assert [(point["samples"], point["tokens"]) for point in curve] == [(1, 10), (2, 20), (4, 40), (7, 70)]
    assert (figures["weighted_vote"]["gain"], figures["pass_at_1"]["tokens"]) == (1, 10)


@pytest.mark.parametrize(("tokens", "samples"), [(21, 3), (30, 3), (900, 7)])
def test_a_search_is_set_beside_voting_that_costs_as_much(tokens, samples):
    assert measure_searches([WORKED], {"beam_search": [(True, tokens)]})["samples"] == samples


def test_tuning_finds_the_aggregation_and_threshold_that_work():
    problems = [problem((0, 0.8, 0.6), (1, 0.2, 0.9))] * 5
    scoring = calibrate(problems, [], ScoringConfig(), Evaluate()).scoring
    assert (scoring.aggregation, scoring.threshold) == ("min", pytest.approx(0.4))
    assert calibrate(problems, [], ScoringConfig(), Evaluate(aggregation="mean")).scoring.aggregation == "mean"
    assert calibrate([], [], ScoringConfig(threshold=0.3), Evaluate()).scoring == ScoringConfig(threshold=0.3)


@pytest.mark.parametrize(("wins", "picker"), [(1, "weighted_vote"), (7, "best_of_n")])
def test_tuning_leaves_a_default_only_on_evidence(wins, picker):
    only_best_is_right, both_are_right = problem((0, 0.9), (1, 0.6), (1, 0.6)), problem((0, 0.9), (1, 0.1))
    assert (
        calibrate([only_best_is_right] * wins + [both_are_right] * 7, [], ScoringConfig(), Evaluate()).picker == picker
    )


def test_a_problem_keeps_its_part_of_validation_as_data_grows():
    problems = builtin_problems(200)
    assert tuning_ids(problems[:100], 0.3) == tuning_ids(problems, 0.3) & {each.id for each in problems[:100]}
    assert len(tuning_ids(problems[:2], 0.999)) == 1


def test_a_lead_is_paired_on_the_problems_that_both_models_have():
    def model(right_score, names):
        return outcomes([problem((0, right_score), (1, 0.5), name=name) for name in names], ScoringConfig())

    found = leads(model(0.9, "abcdefgh"), model(0.1, "cdefghij"))
    assert (found["ranking_lead"], found["weighted_vote_lead"]) == (1, 1)
    assert found["ranking_lead_low"] == pytest.approx(0.025 ** (1 / 6))
    assert leads(model(0.9, "ab"), model(0.1, "cd")) == {}


def test_a_solution_past_the_context_is_counted_and_cannot_win():
    class Shortsighted:
        def probabilities(self, solutions):
            return [StepProbabilities([0.9] * len(steps[:2]), []) for _, steps in solutions]

    rollouts = [Rollout((), ("a",) * steps, "finished", 1, "p", 0, str(steps), steps == 2) for steps in (2, 3)]
    tree = Tree(Problem("?", "2"), rollouts)
    samples = collect_samples(tree, MathDomain(), Shortsighted().probabilities(answered(tree)))
    figures, _ = measure_reranking([samples], ScoringConfig())
    assert (figures["past_context"], figures["best_of_n"]["accuracy"]) == (1, 1)
