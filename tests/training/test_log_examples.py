"""A frozen backbone's training set, from logs."""

from prmflow.config.model_stages import TrainParams
from prmflow.core.labels import whole_solution, with_outcome_labels
from prmflow.core.problem import Problem
from prmflow.core.tree import LOG, Tree
from prmflow.model.scores import ScoringConfig
from prmflow.training.frozen.features import FeatureStore
from prmflow.training.frozen.training_set import build_examples


def test_steps_past_the_limit_are_counted_and_only_the_first_is_encoded(tmp_path, backbone, monkeypatch):
    logs = [
        whole_solution(["So.", "5 + " * 100, *["So."] * 20], LOG, False),
        whole_solution(["Well.", "So."], LOG, True),
    ]
    store = FeatureStore(tmp_path, TrainParams(backbone=backbone), ScoringConfig())
    encoder, depths = store.encoder, []
    last_step = encoder.last_step
    monkeypatch.setattr(encoder, "last_step", lambda asked, steps: depths.append(len(steps)) or last_step(asked, steps))
    counts = build_examples(
        [with_outcome_labels(Tree(Problem("Why?", ""), logs))], store, TrainParams(max_length=50)
    ).counts
    assert (counts["labels"], counts["labels_past_max_length"], max(depths)) == (3, 21, 2)
