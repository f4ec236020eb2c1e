from benchmarks.gate import equal_model_promoted


def test_an_equal_model_is_promoted_in_at_most_one_trial_in_twenty():
    assert 0 < equal_model_promoted(problems=30, trials=1000) <= 0.05
