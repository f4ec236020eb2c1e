"""The commands, parameters, routes and Python calls of each release are still there, and give the same answers."""

import dataclasses
import re

import httpx
import pytest

import prmflow
from compatibility import interface
from compatibility.releases import differences, json_values
from compatibility.serving import served
from prmflow.config.document import RETIRED
from support.commands import in_process


@pytest.fixture(scope="module")
def root(release, policy, tmp_path_factory):
    return release.workspace(tmp_path_factory.mktemp("released").resolve(), policy)


@pytest.fixture(scope="module")
def url(root, tmp_path_factory):
    with served(root, tmp_path_factory.mktemp("serve") / "log") as url:
        yield url


def test_every_command_and_flag_is_taken_as_before(release):
    today, released = interface.commands(), release.read("interface")["commands"]
    assert [each for each in differences(today, released) if "/default was" not in each] == []
    added = {name: flag for name, flag in today.items() if name not in released}
    assert [name for name, flag in added.items() if flag.get("required") and name.rpartition(" ")[0] in released] == []


def test_every_parameter_still_opens_with_its_choices(release):
    released, choices = release.read("interface"), interface.choices()
    assert interface.defaults().keys() | RETIRED.keys() >= released["defaults"].keys()
    # A parameter that has come to take an import path too has no list.
    for key in released["choices"].keys() & choices.keys():
        assert set(choices[key]) >= set(released["choices"][key]), key


def test_every_preset_is_still_offered(release, tmp_path):
    listed = [line.split()[0] for line in in_process("init", "--list", cwd=tmp_path).splitlines()]
    assert set(listed) >= set(release.read("interface")["presets"])


def test_python_names_keep_their_arguments_and_fields_in_order(release):
    today, released = interface.python_names(), release.read("interface")["python"]
    assert [name for name in released["all"] if name not in today["all"] or not hasattr(prmflow, name)] == []
    for kind in ("arguments", "fields"):
        assert {name: today[kind][name][: len(each)] for name, each in released[kind].items()} == released[kind]


def test_commands_answer_as_they_did_in_the_releases_workspace(release, root):
    released = release.read("answers")["commands"]
    today = {line: json_values(in_process(*line.split(), cwd=root)) for line in released}
    # On two or three problems, the releases' intervals were too narrow.
    assert [each for each in differences(today, released) if not re.search("/evaluate .*_(low|high) was", each)] == []


def test_the_recorded_scores_tell_steps_and_versions_apart(release):
    """Else any model would pass the tests here."""
    first = release.scores("models:/prm/1")
    scores = [score for row in release.scores() for score in row["scores"]]
    assert len({round(score, 3) for score in scores}) > 10
    assert len(differences(first, release.scores())) >= len(scores)


def test_labels_convert_to_the_same_rows(release, root):
    for name, released in release.read("answers")["conversions"].items():
        in_process("data", "convert", "inputs/labels.jsonl", f"{name}.jsonl", "--to", name, cwd=root)
        assert differences(json_values((root / f"{name}.jsonl").read_text()), released) == []


def test_reward_model_gives_the_released_scores(release, root):
    rows = json_values((root / "inputs/solutions.jsonl").read_text())
    solutions = [(row["problem"], row["steps"]) for row in rows]
    released = release.scores("outputs/model")
    model = prmflow.RewardModel.load(str(root / "outputs/model"))
    for scored in (model.score_many(solutions), [model.score(problem, steps) for problem, steps in solutions]):
        assert differences([dataclasses.asdict(each) for each in scored], released) == []
    with pytest.raises(prmflow.InputError):
        prmflow.RewardModel.load(str(root / "inputs"))


def test_routes_answer_as_they_did(release, url):
    for request in release.read("answers")["requests"]:
        reply = httpx.post(url + request["route"], json=request["body"], timeout=60)
        assert differences(reply.json(), request["reply"]) == []
    assert differences(httpx.get(f"{url}/health").json(), {"model": "prm", "version": 3, "status": "ok"}) == []
    assert httpx.post(f"{url}/v1/score", json={"problem": "Why?", "steps": []}).status_code == 422


def test_routes_keep_their_fields_and_ask_for_no_new_one(release, url):
    today, released = route_fields(httpx.get(f"{url}/openapi.json").json()), route_fields(release.read("openapi"))
    for route, fields in released.items():
        assert set(today[route]["needs"]) <= set(fields.pop("needs"))
        changes = differences(today[route], fields)
        assert [each for each in changes if not each.endswith("/score was 'number', and is ['number', 'null']")] == []
        assert set(today[route]["always gives"]) >= set(fields["always gives"])


def route_fields(openapi):
    """By route and not by schema, whose names are no promise."""
    routes = {}
    for path, methods in openapi["paths"].items():
        for method, operation in methods.items():
            takes, gives = (
                resolved(body.get("content", {}).get("application/json", {}).get("schema", {}), openapi)
                for body in (operation.get("requestBody", {}), operation["responses"]["200"])
            )
            routes[f"{method} {path}"] = {
                "takes": outline(takes, openapi, variants=1),
                "gives": outline(gives, openapi),
                "needs": dict.fromkeys(takes.get("required", [])),
                "always gives": dict.fromkeys(gives.get("required", [])),
            }
    return routes


def resolved(schema, openapi):
    return openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def outline(schema, openapi, variants=None):
    """A request's field may come to take more kinds of value, after the one that was released."""
    schema = resolved(schema, openapi)
    if "properties" in schema:
        return {name: outline(field, openapi, variants) for name, field in schema["properties"].items()}
    if "items" in schema:
        return [outline(schema["items"], openapi, variants)]
    kinds = [outline(variant, openapi, variants) for variant in schema.get("anyOf", [])[:variants]]
    return kinds[0] if len(kinds) == 1 else kinds or schema.get("type")
