import pytest
from scipy import stats

from prmflow.config.model_stages import EvaluateParams
from prmflow.core.problem import Problem
from prmflow.core.tree import Rollout, Tree
from prmflow.domains.math.problems import MathDomain
from prmflow.evaluation.calibration import calibrate
from prmflow.evaluation.figures import read_votes, write_search_plot
from prmflow.evaluation.held_out import HeldOut, answered, collect_samples
from prmflow.evaluation.intervals import mean_estimate
from prmflow.evaluation.measures import Graded, calibration_errors, length_bias, measure_reranking, measure_searches
from prmflow.evaluation.samples import ProblemSamples, Sample, read_samples, write_samples
from prmflow.evaluation.tables import search_findings
from prmflow.evaluation.votes import Outcomes, accuracy, outcomes, ranking
from prmflow.model.scores import AGGREGATIONS, ScoringConfig, StepProbabilities
from support import TESTS


def problem(*samples, name="p"):
    """Each sample is its vote and its step scores. Vote 0 is the right answer."""
    return ProblemSamples(name, [Sample(vote, vote == 0, 10, scores) for vote, *scores in samples])


def calibrated(problems, scoring=None, **params):
    named = [ProblemSamples(str(number), each.samples) for number, each in enumerate(problems)]
    return calibrate(HeldOut(samples=named), scoring or ScoringConfig(), EvaluateParams(**params))


def of(values):
    return Outcomes([problem((0, 0.5), name=str(number)) for number in range(len(values))], values)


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
    assert (figures.samples, figures.methods["majority_vote"].accuracy.value) == (7, 0.5)


def test_a_worked_example_of_calibration():
    figures = calibration_errors([0.9, 0.9, 0.2, 0.2], [True, False, False, False])
    assert figures == pytest.approx(((0.4 + 0.2) / 2, (0.01 + 0.81 + 0.04 + 0.04) / 4))


@pytest.mark.parametrize(("aggregation", "share"), [("product", 1), ("min", 0.5)])
def test_a_bias_toward_short_solutions_shows_among_equals(aggregation, share):
    samples = problem((0, 0.9), (0, 0.9, 0.9), (1, 0.99, 0.99, 0.99))
    assert length_bias(samples, ScoringConfig(aggregation=aggregation)) == share


def test_calibration_finds_how_neutral_should_count():
    samples = [Sample(0, True, 1, [0.6], [0.1]), Sample(1, False, 1, [0.1], [0.8])]
    problems = [ProblemSamples(str(number), samples) for number in range(10)]
    assert calibrated(problems).scoring.neutral == "negative"
    fixed = calibrated(problems, neutral="positive", threshold=0.25).scoring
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
    monkeypatch.delattr("prmflow.domains.math.equivalence.compare_symbolically")
    assert not MathDomain().same(a, "\\sum_{k=1}^\\infty \\frac{p}{k^3}")


def test_intervals_are_paired():
    majority = [0.0, 1.0] * 50
    ours = of([1.0] * 16 + majority[16:])
    gain = (ours - of(majority)).estimate()
    assert (gain.value, gain.count) == (pytest.approx(0.08), 100)
    assert (gain.low, gain.high) == pytest.approx((0.03, 0.135), abs=0.011)
    assert ours.estimate().low < 0.5


def test_agreement_on_a_few_problems_is_no_certainty():
    own = of([0.0] * 5)
    figures = own.estimate().low, own.estimate().high, (own - own).estimate().low
    assert figures == pytest.approx((0, 0.522, -0.522), abs=1e-3)


@pytest.mark.parametrize("gains", [[1.0], [0.25, 0.5], [1.0, 1.0, 1.0], [0.5, 1.0, 0.75, 1.0]])
def test_a_gain_on_a_handful_of_problems_or_families_may_be_a_loss(gains):
    assert mean_estimate(gains, lowest=-1).low < 0
    assert mean_estimate(gains * 20, list("abcd"[: len(gains)]) * 20, lowest=-1).low < 0
    assert mean_estimate(gains * 20, lowest=-1).low > 0


def test_an_interval_on_a_dozen_problems_is_as_wide_as_students():
    values = [0.3 + number / 30 for number in range(12)]
    found, (low, high) = mean_estimate(values), stats.ttest_1samp(values, 0).confidence_interval()
    assert found.high - found.low == pytest.approx(high - low, rel=0.06)


def test_the_curve_doubles_n_and_counts_tokens():
    figures, curve = measure_reranking([WORKED], ScoringConfig())
    assert {n: methods["majority_vote"].tokens for n, methods in curve.items()} == {1: 10, 2: 20, 4: 40, 7: 70}
    assert (figures.methods["weighted_vote"].gain.value, figures.methods["pass_at_1"].tokens) == (1, 10)


@pytest.mark.parametrize(("tokens", "samples"), [(21, 3), (30, 3), (900, 7)])
def test_a_search_is_set_beside_voting_that_costs_as_much(tokens, samples):
    assert measure_searches([WORKED], {"beam_search": [Graded(True, tokens)]}, ScoringConfig()).samples == samples


def test_a_dearer_search_changes_no_figure_of_another_and_is_flagged_if_the_votes_cost_less():
    cheap = {"hgs_search": [Graded(True, 15)]}
    alone = measure_searches([WORKED], cheap, ScoringConfig())
    beside = measure_searches([WORKED], cheap | {"beam_search": [Graded(True, 900)]}, ScoringConfig())
    assert beside.methods["hgs_search"] == alone.methods["hgs_search"]
    assert [each.votes for each in beside.searches.values()] == [2, 7]
    assert [len(search_findings({"test": each})) for each in (alone, beside)] == [1, 3]


def test_a_search_that_beats_majority_vote_may_gain_nothing_over_the_weighted_vote(tmp_path):
    figures = measure_searches([WORKED], {"beam_search": [Graded(True, 65)]}, ScoringConfig())
    [search] = figures.searches.values()
    assert (search.gain.value, search.over_weighted_vote.value) == (1, 0)
    write_search_plot(tmp_path / "plot.json", {"test": (figures, measure_reranking([WORKED], ScoringConfig())[1])})
    votes = read_votes(tmp_path / "plot.json", "test")
    assert {name: (list(own), own[70].value) for name, own in votes.items()} == {
        "majority_vote": ([10, 20, 40, 70], 0),
        "weighted_vote": ([10, 20, 40, 70], 1),
    }
    assert not read_votes(tmp_path / "plot.json", "validation")


def test_calibration_finds_the_aggregation_and_threshold_that_work():
    problems = [problem((0, 0.8, 0.6), (1, 0.2, 0.9))] * 10
    scoring = calibrated(problems).scoring
    assert (scoring.aggregation, scoring.threshold) == ("min", pytest.approx(0.4))
    assert calibrated(problems[:3]).scoring.aggregation == "last", "three problems are too few to leave the default"
    assert calibrated(problems, aggregation="mean").scoring.aggregation == "mean"
    assert calibrated([], ScoringConfig(threshold=0.3)).scoring == ScoringConfig(threshold=0.3)


@pytest.mark.parametrize(("wins", "selection"), [(1, "weighted_vote"), (7, "best_of_n")])
def test_calibration_leaves_a_default_only_on_evidence(wins, selection):
    only_best_is_right, both_are_right = problem((0, 0.9), (1, 0.6), (1, 0.6)), problem((0, 0.9), (1, 0.1))
    assert calibrated([only_best_is_right] * wins + [both_are_right] * 7).selection == selection


@pytest.mark.parametrize("metric", ["ranking", "weighted_vote"])
def test_a_lead_is_paired_on_the_problems_that_both_models_have(metric):
    def model(right_score, names):
        return outcomes([problem((0, right_score), (1, 0.5), name=name) for name in names], metric, ScoringConfig())

    lead = (model(0.9, "abcdefgh") - model(0.1, "cdefghij")).estimate()
    assert (lead.value, lead.low) == (1, pytest.approx(2 * 0.025 ** (1 / 6) - 1))
    assert not model(0.9, "ab") - model(0.1, "cd")


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_a_solution_past_the_context_is_counted_and_cannot_win(aggregation, tmp_path):
    class Shortsighted:
        def probabilities(self, solutions):
            return [StepProbabilities([0.2 if len(steps) == 2 else 0.9] * 2, []) for _, steps in solutions]

    rollouts = [Rollout((), ("a",) * steps, "finished", 1, "p", 0, str(steps), steps == 2) for steps in (2, 3)]
    tree = Tree(Problem("?", "2"), rollouts)
    samples = collect_samples(tree, MathDomain(), Shortsighted().probabilities(answered(tree)))
    write_samples(tmp_path / "scores.jsonl", [samples])
    scoring = ScoringConfig(aggregation=aggregation)
    figures, _ = measure_reranking(stored := read_samples(tmp_path / "scores.jsonl"), scoring)
    assert (figures.past_context, figures.methods["best_of_n"].accuracy.value) == (1, 1)
    whole, cut = (each.score(scoring) for each in stored[0].samples)
    assert (cut, figures.brier) == (None, pytest.approx((1 - whole) ** 2))


def test_stored_scores_of_format_2_say_what_was_not_read():
    [stored] = read_samples(TESTS / "fixtures/scores-2/scores.jsonl")
    assert stored.samples == [Sample(0, True, 14, [0.75, 0.5]), Sample(1, False, 20, [0.75, 0.0], unread=1)]
