"""What prmflow assumes of DVC's private files, checked against what the installed DVC writes."""

import shutil

import pytest
from dvc.exceptions import ReproductionError
from dvc.repo import Repo
from dvc.rwlock import RWLockFileCorruptedError
from ruamel.yaml import YAML

from prmflow.workspace.dvc import internals
from prmflow.workspace.dvc.storage import default_remote, repair_cache
from prmflow.workspace.folder import Workspace

COMMAND = "cp input single && mkdir -p folder/inner && echo nested > folder/inner/file"


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "input").write_bytes(b"one\r\ntwo\r\n")  # DVC 2 changed line ends before it hashed.
    with Repo.init(no_scm=True) as repo:
        repo.run(name="prepare", cmd=COMMAND, deps=["input"], outs=["single", "folder"])
        yield repo


@pytest.fixture
def stage(repo, tmp_path):
    return YAML(typ="safe").load(tmp_path / "dvc.lock")["stages"]["prepare"]


@pytest.fixture
def hashes(stage):
    return {out["path"]: out["md5"] for out in stage["outs"]}


def test_files_and_folders_are_cached_where_prmflow_looks(hashes, tmp_path):
    cache = tmp_path / ".dvc/cache"
    assert [name for name in hashes if internals.is_listing(hashes[name])] == ["folder"]
    assert internals.cached_file(cache, hashes["single"]).read_bytes() == b"one\r\ntwo\r\n"
    [(name, md5)] = internals.listed_files(cache, hashes["folder"]).items()
    assert (name, internals.cached_file(cache, md5).read_text()) == ("inner/file", "nested\n")
    assert all(internals.has_hash(internals.cached_file(cache, each), each) for each in (md5, *hashes.values()))
    assert not internals.has_hash(tmp_path / "single", md5)


def test_the_run_cache_holds_each_run_as_the_lock_file_has_it(stage, tmp_path):
    assert [run for _, run in internals.cached_runs(tmp_path / ".dvc/cache")] == [stage]


def test_dvc_runs_again_once_a_truncated_rwlock_file_is_removed(repo, tmp_path):
    [rwlock] = tmp_path.glob(".dvc/**/rwlock")
    internals.remove_damaged_rwlock(tmp_path)
    rwlock.write_bytes(rwlock.read_bytes()[:-1])
    with pytest.raises(ReproductionError) as refusal:
        repo.reproduce("prepare", force=True)
    assert isinstance(refusal.value.__cause__, RWLockFileCorruptedError)
    internals.remove_damaged_rwlock(tmp_path)
    assert [each.name for each in repo.reproduce("prepare", force=True)] == ["prepare"]


def test_a_truncated_cached_file_is_copied_again_or_else_removed(hashes, tmp_path):
    cache = tmp_path / ".dvc/cache"
    [nested] = internals.listed_files(cache, hashes["folder"]).values()
    copies = [internals.cached_file(cache, md5) for md5 in (hashes["single"], nested)]
    for copy in copies:
        copy.chmod(0o644)
        copy.write_bytes(copy.read_bytes()[:2])
    shutil.rmtree(tmp_path / "folder")
    repair_cache(Workspace(tmp_path))
    assert copies[0].read_bytes() == b"one\r\ntwo\r\n"
    assert not copies[1].exists()


def test_a_remote_is_read_and_pulled_from_in_any_folder(repo, tmp_path, tmp_path_factory, monkeypatch):
    remote = {"url": str(tmp_path_factory.mktemp("remote"))}
    with repo.config.edit() as config:
        config["remote"]["team"], config["core"]["remote"] = remote, "team"
    repo.push()
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert default_remote(Workspace(tmp_path))["url"] == remote["url"]
    internals.contact_remote(tmp_path)
    shutil.rmtree(tmp_path / ".dvc/cache")
    shutil.rmtree(tmp_path / "folder")
    internals.pull_from(tmp_path, remote, ["prepare"])
    assert (tmp_path / "folder/inner/file").read_text() == "nested\n"
    internals.fetch_from(
        tmp_path, remote, {tmp_path / "found": internals.hash_of(tmp_path / "single"), tmp_path / "not": "0" * 32}
    )
    assert ((tmp_path / "found").read_bytes(), (tmp_path / "not").exists()) == (b"one\r\ntwo\r\n", False)
