import re

import pytest
from dvc.utils.serialize import load_yaml
from ruamel.yaml import YAML
from tools import generate

from prmflow.config.document import list_presets, load_preset, make_readable_for_dvc, read_document, render, validate
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.data.splits import TrainingData
from prmflow.workspace.dvc.lock_file import STAGES
from prmflow.workspace.folder import Workspace
from prmflow.workspace.needs import refuse_conflicts
from prmflow.workspace.preflight import data_conflicts, update_params


@pytest.fixture
def workspace(tmp_path, backbone):
    params = Params(policy={"model": backbone}, train={"backbone": backbone})
    (tmp_path / "params.yaml").write_text(render(params))
    return Workspace(tmp_path)


@pytest.mark.parametrize("name", list_presets())
def test_each_preset_is_valid_and_survives_its_file(name):
    params = refuse_conflicts(validate(load_preset(name)))
    assert YAML(typ="safe").load(render(params)) == params.model_dump()


def test_only_fine_tuning_needs_a_max_length_within_the_context(workspace):
    assert update_params(workspace, ["train.mode=frozen", "train.max_length=9999"]).train.max_length == 9999
    with pytest.raises(InputError, match="reads at most 2048"):
        update_params(workspace, ["train.mode=fine_tune"])


def test_a_change_touches_its_own_line_alone(workspace):
    before = workspace.params_file.read_text().splitlines()
    assert update_params(workspace, ["train.learning_rate=1e-5"]).train.learning_rate == 1e-5
    after = workspace.params_file.read_text().splitlines()
    [changed] = [new for old, new in zip(before, after, strict=True) if old.split() != new.split()]
    assert changed.split(maxsplit=2) == ["learning_rate:", "1e-5", "# Peak learning rate of the backbone."]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.epoch=3", r"train\.epoch is not a parameter\. Did you mean train\.epochs\?"),
        ("budget=3", r"Did you mean annotate\.budget or search\.budget\?"),
        ("train.epochs=0", r"train\.epochs cannot be 0"),
        ("train.loss=sift", "none of chain, soft"),
        ("train.epochs", "KEY=VALUE"),
        ("prepare.test_share=0.9", "nothing to train on"),
        ("prepare.data=absent.jsonl", r"absent\.jsonl does not exist"),
        ("train.backbone=./absent/model", r"Set train\.backbone to"),
        ("policy.model=.", r"Set policy\.model to"),
        ("policy.step_pattern=(", "not a regular expression"),
        ("search.method=bean", "none of beam, dvts"),
        ("search.method=absent:search", "cannot be imported"),
    ],
)
def test_a_bad_change_is_explained_and_nothing_is_written(workspace, assignment, message):
    before = workspace.params_file.read_text()
    with pytest.raises(InputError, match=message):
        update_params(workspace, ["train.seed=1", assignment])
    assert workspace.params_file.read_text() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [("trian: {epochs: 1}", "Did you mean train"), ("train: [", "not valid YAML"), ("format: 2", "Upgrade prmflow")],
)
def test_a_bad_file_is_explained(workspace, text, message):
    workspace.params_file.write_text(text)
    with pytest.raises(InputError, match=message):
        workspace.params()


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        ({"policy": {"prompt": "chat_api"}}, "needs a server(.|\n)*as omegaprm needs(.|\n)*a search by steps"),
        ({"policy": {"prompt": "chat_api", "steps": "thought_expression"}}, "thought_expression needs"),
        ({"generate": {"samples": {"train": 1}}}, "a right and a wrong sample"),
        ({"generate": {"samples": {"test": 0}}}, "measured against those samples"),
        ({"annotate": {"method": "every_step", "budget": 4}}, "does not pay for one probe"),
        ({"annotate": {"method": "mcts", "budget": 4}}, "does not pay for one expansion"),
        ({"annotate": {"method": "mcts", "spans": 16}}, "cuts inside steps"),
        ({"annotate": {"method": "mcts", "select": {"method": "uniform"}}}, "writes its own solutions"),
        ({"annotate": {"method": "consensus"}}, "needs a judge"),
        ({"annotate": {"method": "teacher"}}, r"teacher\.model is not set"),
        ({"annotate": {"method": "teacher", "teacher": {"model": "models:/prm@champion"}}}, "a fixed input"),
        ({"annotate": {"select": {"method": "active", "model": "./outputs/model"}}}, "a fixed input"),
        ({"train": {"loss": "outcome"}, "annotate": {"method": "mcts"}}, "none gets an outcome label"),
        ({"train": {"loss": "outcome", "view": "last_expression"}}, "never shows one"),
        ({"train": {"loss": "outcome", "min_visits": 2}}, "each seen once"),
        ({"train": {"loss": "outcome"}, "evaluate": {"aggregation": "min"}}, "read at their end"),
        ({"annotate": {"method": "mutation"}, "policy": {"steps": "paragraph"}}, "labels lines"),
        ({"domain": "code", "policy": {"steps": "paragraph"}}, "A step of code is a statement"),
        ({"domain": "code", "train": {"view": "math"}}, "Set it to full for code"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_the_reason(document, reason):
    with pytest.raises(InputError, match=reason):
        refuse_conflicts(validate(document))


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        ({"generate": {"samples": {"train": 0}}}, "no imported label"),
        ({"train": {"loss": "three_class"}}, "no training label is neutral"),
        ({"train": {"loss": "pairwise"}, "annotate": {"method": "outcome"}}, "nothing gives pairs"),
        ({"train": {"tune_epochs": 1}}, "has a worked solution"),
        ({"domain": "code", "annotate": {"method": "mutation"}, "train": {"loss": "three_class"}}, "to mutate"),
        ({"search": {"split": "extra"}}, "there is no such set"),
    ],
)
def test_some_combinations_depend_on_the_data(document, reason):
    [found] = data_conflicts(validate(document), TrainingData(0, 0, 0, 0))
    assert reason in found
    assert list(data_conflicts(validate(document), TrainingData(9, 9, 1, 9, 9))) == []


def test_slips_of_arithmetic_give_no_neutral_labels():
    params = validate({"annotate": {"method": "mutation"}, "train": {"loss": "three_class"}})
    [found] = data_conflicts(params, TrainingData(0, 0, 0, 9))
    assert "no training label is neutral" in found


def test_algorithm_versions_are_kept_current(workspace):
    workspace.params_file.write_text(re.sub(r"  annotate: \d+", "  annotate: 0", workspace.params_file.read_text()))
    assert workspace.params().algorithms.annotate == 0
    update_params(workspace)
    assert workspace.params().algorithms == Params().algorithms


def test_the_checkouts_files_follow_the_code():
    remedy = "run `make generated`"
    assert (generate.ROOT / "dvc.yaml").read_text() == generate.checkout_pipeline(), remedy
    assert (generate.ROOT / "docs/parameters.md").read_text() == generate.parameters_page(), remedy
    document = read_document(generate.ROOT / "params.yaml")
    assert validate(document).model_dump() == document, remedy


def test_a_stage_depends_on_the_code_that_it_uses_and_on_no_run_time_setting():
    stages = YAML(typ="safe").load(generate.checkout_pipeline())["stages"]
    stages["generate"] = stages["generate"]["do"]
    assert stages.pop("headline")["metrics"]
    assert stages.keys() == {name.partition("@")[0] for name in STAGES}
    trainer = {"src/prmflow/training", "src/prmflow/training/trainer.py"}
    assert [name for name, stage in stages.items() if trainer & set(stage["deps"])] == ["train"]
    assert [name for name, stage in stages.items() if "src/prmflow/annotators" in stage["deps"]] == ["annotate"]
    assert not [key for stage in stages.values() for key in stage["params"] if key.startswith(("runtime", "registry"))]


def test_urls_that_an_earlier_release_left_unquoted_are_made_readable_for_dvc(tmp_path):
    (file := tmp_path / "params.yaml").write_text("runtime:\n  urls: [http://127.0.0.1:8000]  # Ours.\n")
    make_readable_for_dvc(file)
    assert load_yaml(file) == {"runtime": {"urls": ["http://127.0.0.1:8000"]}}
    assert "# Ours." in file.read_text()
