"""The order of champions, on the embedded registry."""

import pytest
from aiohttp import web
from mlflow.exceptions import MlflowException

from prmflow.core.errors import InputError, RunError
from prmflow.registry.connection import Registry, open_registry
from prmflow.registry.garbage import spared_versions
from prmflow.registry.history import History
from prmflow.workspace.folder import Workspace
from support.server import StandIn, serving
from support.unity_catalog import as_unity_catalog


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("history"))


@pytest.fixture
def registry(workspace, request):
    with open_registry(workspace, request.node.name) as opened:
        History.start(opened)
        for _ in range(5):
            opened.client.create_model_version(opened.name, str(workspace.root), tags={"prmflow.format": "1"})
        yield opened


def moved(registry, *moves):
    history = History.settled(registry)
    assert all(history.move(*move) for move in moves)
    return history


def test_of_two_moves_from_one_champion_only_the_first_counts(registry):
    ours, theirs = moved(registry, ("gate", "1")), History.settled(registry)
    assert (theirs.move("gate", "2"), ours.move("gate", "3")) == (True, False)
    assert [(move.before, move.after) for move in History.read(registry).moves] == [(None, "1"), ("1", "2")]
    assert registry.aliases() == {"champion": "2"}


def test_unity_catalog_keeps_tags_that_it_would_refuse_and_opens_earlier_versions(registry, monkeypatch):
    moved(registry, ("gate", "1"))
    as_unity_catalog(monkeypatch)
    earlier, unity = Registry(registry.name), Registry("unity")
    assert (earlier.own_version("1").tags, History.read(earlier).champion) == ({"prmflow.format": "1"}, "1")
    History.start(unity)
    run_id = unity.client.create_run(unity.experiment()).info.run_id
    tags = {"prmflow.format": "1", "prmflow.params": "x" * 5000}
    for _ in range(2):
        unity.client.create_model_version("unity", "s3://a", run_id, unity.tags.for_new_version(run_id, tags))
    for name in ("prmflow.freed", "prmflow.decision"):
        unity.tags.set(unity.version("2"), name, "now")
    unity.tags.delete(unity.version("2"), "prmflow.freed")
    found = [{name: value for name, value in each.tags.items() if "." in name} for each in unity.versions()]
    assert found == [tags, tags | {"prmflow.decision": "now"}]
    assert moved(unity, ("gate", "2")).champion == History.read(unity).champion == "2"
    with pytest.raises(InputError, match=r"prmflow\.params.*8000"):
        unity.tags.for_new_version(run_id, {"prmflow.params": "x" * 9000})


def test_a_move_that_was_cut_short_is_finished(registry, monkeypatch):
    history = moved(registry, ("gate", "1"))
    with monkeypatch.context() as patch:
        patch.setattr(registry.client, "set_registered_model_alias", None)
        with pytest.raises(TypeError):
            history.move("gate", "2")
    assert registry.aliases() == {"champion": "1"}
    assert [move.action for move in History.settled(registry).moves] == ["gate", "gate"]
    assert registry.aliases() == {"champion": "2"}


def test_a_move_that_another_machine_marks_as_applied_at_the_same_moment_stands(registry, monkeypatch):
    history, set_tag = History.settled(registry), registry.client.set_tag

    def second_of_two(*arguments):
        set_tag(*arguments)
        raise MlflowException("duplicate key value violates unique constraint")

    monkeypatch.setattr(registry.client, "set_tag", second_of_two)
    assert history.move("gate", "1")
    assert registry.aliases() == {"champion": "1"}


def test_rollbacks_go_back_one_champion_at_a_time(registry, workspace):
    history = moved(registry, ("gate", "1"), ("gate", "2"), ("gate", "3"), ("rollback", "2"), ("gate", "4"))
    assert (history.succession, history.rejected) == (["1", "2", "4"], {"3"})
    assert [[each.version for each in spared_versions(registry, workspace, depth)] for depth in (None, 1, 0)] == [
        [1, 2, 4, 5],
        [2, 4, 5],
        [4, 5],
    ]
    assert moved(registry, ("promote", "3")).rejected == {"4"}


def test_an_earlier_releases_version_from_another_repository_is_not_the_workspaces_own(registry, workspace):
    tags = {"prmflow.format": "1", "prmflow.commit": "a" * 40}
    registry.client.create_model_version(registry.name, str(workspace.root), tags=tags)
    assert [each.version for each in spared_versions(registry, workspace, None)] == [5], "its own latest"


def test_an_alias_that_was_moved_in_mlflow_is_respected(registry):
    moved(registry, ("gate", "1"), ("gate", "2"))
    registry.client.set_registered_model_alias(registry.name, "champion", "1")
    history = History.settled(registry)
    assert (history.moves[-1].action, history.succession, history.rejected) == ("outside", ["1"], {"2"})


def test_an_unreachable_registry_is_an_error_and_not_an_empty_one(workspace, monkeypatch):
    class Failing(StandIn):
        def app(self):
            async def fail(request):
                return web.Response(status=503)

            app = web.Application()
            app.router.add_route("*", "/{path:.*}", fail)
            return app

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with serving("", Failing) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("//", "//user:secret@"))
        for ask in (lambda registry: registry.aliases(), History.settled):
            with pytest.raises(RunError) as failure, open_registry(workspace, "prm") as registry:
                ask(registry)
            assert "MLFLOW_TRACKING_URI" in str(failure.value)
            assert "secret" not in str(failure.value)
