from benchmarks.gate import equal_model_promoted, figures


def test_an_equal_model_is_promoted_in_at_most_one_trial_in_twenty():
    assert 0 < equal_model_promoted(problems=30, trials=1000) <= 0.05


def test_a_year_of_equal_models_seldom_brings_a_promotion_and_a_better_one_still_does():
    shares = figures(problems=100, trials=300)
    assert shares["equal_within_a_year"] < 0.12 < 0.25 < shares["each_alone_equal_within_a_year"]
    assert shares["better_by_5_after_26_weeks"] > 0.75 * shares["each_alone_better_by_5_after_26_weeks"]
