import json
import re
from functools import reduce
from operator import getitem

import pytest
from dvc.utils.serialize import load_yaml
from ruamel.yaml import YAML
from tools import generate

from prmflow.config.document import (
    RETIRED,
    _warn_of_retired,
    list_presets,
    load_preset,
    make_readable_for_dvc,
    parameter_names,
    read_document,
    render,
    validate,
    write_document,
)
from prmflow.config.model_stages import TrainParams
from prmflow.config.params import Params
from prmflow.core.errors import InputError
from prmflow.data.splits import TrainingData
from prmflow.workspace.creation import DEPLOYMENT, params_text
from prmflow.workspace.dvc.dependencies import TEMPLATE
from prmflow.workspace.dvc.lock_file import STAGES
from prmflow.workspace.folder import Workspace
from prmflow.workspace.needs import refuse_conflicts, unused_parameters
from prmflow.workspace.preflight import data_conflicts, update_params


@pytest.fixture
def workspace(tmp_path, backbone):
    params = Params(policy={"model": backbone}, train={"backbone": backbone})
    (tmp_path / "params.yaml").write_text(render(params))
    return Workspace(tmp_path)


def has_key(document, key):
    for name in key.split("."):
        if name not in document:
            return False
        document = document[name]
    return True


def new_file_of(preset):
    return YAML(typ="safe").load(params_text(validate(load_preset(preset))))


@pytest.mark.parametrize("preset", list_presets())
def test_each_preset_is_valid_and_survives_its_file(preset):
    params = refuse_conflicts(validate(load_preset(preset)))
    assert YAML(typ="safe").load(render(params)) == params.model_dump()
    assert validate(new_file_of(preset)) == params


@pytest.mark.parametrize("preset", list_presets())
def test_a_new_file_has_every_key_that_the_pipeline_names(preset):
    template, document = TEMPLATE.read_text(), new_file_of(preset)
    stages = [stage.get("do", stage) for stage in YAML(typ="safe").load(template)["stages"].values()]
    named = {key for stage in stages for key in stage.get("params", [])} | set(re.findall(r"\${(\w+\.\w+)}", template))
    keys = {key.replace("${item}", split) for key in named for split in ("train", "validation", "test", "extra")}
    assert {"prepare.data", "search.split", "generate.logged.extra"} < keys
    assert [key for key in keys if not has_key(document, key)] == []


@pytest.mark.parametrize("preset", list_presets())
def test_a_new_file_lacks_the_parameters_of_other_methods(preset):
    own, document = load_preset(preset), new_file_of(preset)
    params = validate(own)
    is_used = {
        "code.seconds": params.domain == "code",
        "policy.thought_prompt": params.policy.steps == "thought_expression",
        **{f"annotate.{name}": params.annotate.method == name for name in ("omegaprm", "adaptive", "mcts", "teacher")},
        "annotate.judge": False,
        "train.warmup": params.train.mode == "fine_tune",
        "train.frozen": params.train.mode == "frozen",
        "train.pair_gap": params.train.loss == "pairwise",
        "search.max_steps": bool(params.search.methods),
        "search.accept": "hgs" in params.search.methods,
        "search.walks": "mcts" in params.search.methods,
    }
    expected = {key: used or has_key(own, key) for key, used in is_used.items()}
    assert {key: has_key(document, key) for key in is_used} == expected


def test_every_parameter_that_can_be_left_out_exists():
    names = {key[: match.start()] for key in parameter_names() for match in re.finditer(r"\.|$", key)}
    assert set().union(*(unused_parameters(validate(load_preset(preset))) for preset in list_presets())) < names


@pytest.mark.parametrize("changed", [None, *RETIRED])
def test_a_file_with_retired_parameters_opens_unchanged_and_warns_only_of_another_value(workspace, changed, capsys):
    expected, document = workspace.params(), read_document(workspace.params_file)
    for key, constant in RETIRED.items():
        *sections, name = key.split(".")
        other = not constant if isinstance(constant, bool) else constant + 1
        reduce(getitem, sections, document)[name] = other if key == changed else constant
    write_document(workspace.params_file, document)
    before = workspace.params_file.read_bytes()
    _warn_of_retired.cache_clear()
    assert update_params(workspace) == workspace.params() == expected
    assert workspace.params_file.read_bytes() == before
    assert [changed in line for line in capsys.readouterr().err.splitlines()] == ([True] if changed else [])


@pytest.mark.parametrize("key", RETIRED)
def test_a_retired_parameter_cannot_be_set(workspace, key):
    before, constant = workspace.params_file.read_bytes(), json.dumps(RETIRED[key])
    with pytest.raises(InputError, match=f"{key} .* {constant}"):
        update_params(workspace, [f"{key}={constant}"])
    assert workspace.params_file.read_bytes() == before


def test_only_fine_tuning_needs_a_max_length_within_the_context(workspace):
    assert update_params(workspace, ["train.mode=frozen", "train.max_length=9999"]).train.max_length == 9999
    with pytest.raises(InputError, match=r"2048.*train\.max_length"):
        update_params(workspace, ["train.mode=fine_tune"])


def test_a_change_touches_its_own_line_alone(workspace):
    before = workspace.params_file.read_text().splitlines()
    assert update_params(workspace, ["train.learning_rate=1e-5"]).train.learning_rate == 1e-5
    after = workspace.params_file.read_text().splitlines()
    [changed] = [new for old, new in zip(before, after, strict=True) if old.split() != new.split()]
    comment = TrainParams.model_fields["learning_rate"].description
    assert changed.split(maxsplit=2) == ["learning_rate:", "1e-5", f"# {comment}"]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.epoch=3", r"train\.epoch .*train\.epochs"),
        ("budget=3", r"annotate\.budget.*search\.budget"),
        ("train.epochs=0", r"train\.epochs.* 0"),
        ("train.loss=sift", "sift.*chain, soft"),
        ("train.epochs", "KEY=VALUE"),
        ("prepare.test_share=0.9", "validation_share.*test_share"),
        ("prepare.data=absent.jsonl", r"absent\.jsonl"),
        ("train.backbone=./absent/model", r"absent/model.*train\.backbone"),
        ("policy.model=.", r"policy\.model"),
        ("policy.step_pattern=(", "step_pattern"),
        ("search.method=bean", "bean.*beam, dvts"),
        ("search.method=absent:search", r"search\.method.*absent:search"),
    ],
)
def test_a_bad_change_is_explained_and_nothing_is_written(workspace, assignment, message):
    before = workspace.params_file.read_text()
    with pytest.raises(InputError, match=message):
        update_params(workspace, ["train.seed=1", assignment])
    assert workspace.params_file.read_text() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [("trian: {epochs: 1}", "trian.*train"), ("train: [", r"(?s)params\.yaml.*line 1"), ("format: 2", "format 2")],
)
def test_a_bad_file_is_explained(workspace, text, message):
    workspace.params_file.write_text(text)
    with pytest.raises(InputError, match=message):
        workspace.params()


CHAT_API = ["runtime.urls", "annotate.method", "search.method"]


@pytest.mark.parametrize(
    ("document", "named"),
    [
        ({"policy": {"prompt": "chat_api"}}, CHAT_API),
        ({"policy": {"prompt": "chat_api", "steps": "thought_expression"}}, [*CHAT_API, "policy.steps"]),
        ({"generate": {"samples": {"train": 1}}}, ["generate.samples.train"]),
        ({"annotate": {"method": "every_step", "budget": 4}}, ["annotate.budget"]),
        ({"annotate": {"method": "mcts", "budget": 4}}, ["annotate.budget"]),
        ({"annotate": {"method": "mcts", "spans": 16}}, ["annotate.spans"]),
        ({"annotate": {"method": "mcts", "select": {"method": "uniform"}}}, ["annotate.select.method"]),
        ({"annotate": {"method": "consensus"}}, ["runtime.judge_url"]),
        ({"annotate": {"method": "teacher"}}, ["annotate.teacher.model"]),
        ({"annotate": {"method": "teacher", "teacher": {"model": "models:/prm@champion"}}}, ["models:/prm@champion"]),
        ({"annotate": {"select": {"method": "active", "model": "./outputs/model"}}}, ["./outputs/model"]),
        ({"train": {"loss": "outcome"}, "annotate": {"method": "mcts"}}, ["annotate.method"]),
        ({"train": {"loss": "outcome", "view": "last_expression"}}, ["train.view"]),
        ({"train": {"loss": "outcome", "min_visits": 2}}, ["train.min_visits"]),
        ({"train": {"loss": "outcome"}, "evaluate": {"aggregation": "min"}}, ["evaluate.aggregation"]),
        ({"annotate": {"method": "mutation"}, "policy": {"steps": "paragraph"}}, ["policy.steps"]),
        ({"domain": "code", "policy": {"steps": "paragraph"}}, ["policy.steps"]),
        ({"domain": "code", "train": {"view": "math"}}, ["train.view"]),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_a_line_for_each_reason(document, named):
    with pytest.raises(InputError) as refusal:
        refuse_conflicts(validate(document))
    reasons = str(refusal.value).splitlines()
    assert [sum(name in reason for reason in reasons) for name in named] == [1] * len(reasons)


@pytest.mark.parametrize(
    ("document", "named"),
    [
        ({"generate": {"samples": {"train": 0}}}, "generate.samples.train"),
        ({"train": {"loss": "three_class"}}, "three_class"),
        ({"train": {"loss": "pairwise"}, "annotate": {"method": "outcome"}}, "train.pair_gap"),
        ({"train": {"tune_epochs": 1}}, "train.tune_epochs"),
        ({"domain": "code", "annotate": {"method": "mutation"}, "train": {"loss": "three_class"}}, "annotate.method"),
        ({"search": {"split": "extra"}}, "search.split"),
    ],
)
def test_some_combinations_depend_on_the_data(document, named):
    [found] = data_conflicts(validate(document), TrainingData(0, 0, 0, 0))
    assert named in found
    assert list(data_conflicts(validate(document), TrainingData(9, 9, 1, 9, 9))) == []


def test_slips_of_arithmetic_give_no_neutral_labels():
    params = validate({"annotate": {"method": "mutation"}, "train": {"loss": "three_class"}})
    [found] = data_conflicts(params, TrainingData(0, 0, 0, 9))
    assert "three_class" in found


def test_algorithm_versions_are_kept_current(workspace):
    workspace.params_file.write_text(re.sub(r"  annotate: \d+", "  annotate: 0", workspace.params_file.read_text()))
    assert workspace.params().algorithms.annotate == 0
    update_params(workspace)
    assert workspace.params().algorithms == Params().algorithms


def test_the_checkouts_files_follow_the_code():
    remedy = "run `make generated`"
    assert (generate.ROOT / "dvc.yaml").read_text() == generate.checkout_pipeline(), remedy
    assert (generate.ROOT / "prefect.yaml").read_text() == DEPLOYMENT.read_text(), remedy
    assert (generate.ROOT / "docs/parameters.md").read_text() == generate.parameters_page(), remedy
    document = read_document(generate.ROOT / "params.yaml")  # A run in the checkout may have set values in it.
    assert validate(document).algorithms == Params().algorithms, remedy
    new = new_file_of("demo")
    assert [key for key in parameter_names() if has_key(new, key) and not has_key(document, key)] == [], remedy


def test_the_checkouts_pipeline_is_a_workspaces_and_the_code_of_each_stage():
    own = (generate.ROOT / "dvc.yaml").read_text()
    code = re.findall(r"(?m)^ +- ((?:stages|src)/.*)\n", own)
    assert [path for path in code if not (generate.ROOT / path).exists()] == []
    assert {f"stages/{name.partition('@')[0]}.py" for name in STAGES} < set(code)
    assert re.sub(r"(?m)^ +- (stages|src)/.*\n", "", own).endswith(TEMPLATE.read_text())


def test_a_stage_depends_on_the_code_that_it_uses_and_on_no_run_time_setting():
    stages = YAML(typ="safe").load(generate.checkout_pipeline())["stages"]
    stages["generate"] = stages["generate"]["do"]
    assert stages.pop("headline")["metrics"]
    assert stages.keys() == {name.partition("@")[0] for name in STAGES}
    assert [name for name, stage in stages.items() if "src/prmflow/training" in stage["deps"]] == ["train"]
    assert [name for name, stage in stages.items() if "src/prmflow/annotators" in stage["deps"]] == ["annotate"]
    assert not [key for stage in stages.values() for key in stage["params"] if key.startswith(("runtime", "registry"))]


def test_urls_that_an_earlier_release_left_unquoted_are_made_readable_for_dvc(tmp_path):
    (file := tmp_path / "params.yaml").write_text("runtime:\n  urls: [http://127.0.0.1:8000]  # Ours.\n")
    make_readable_for_dvc(file)
    assert load_yaml(file) == {"runtime": {"urls": ["http://127.0.0.1:8000"]}}
    assert "# Ours." in file.read_text()
