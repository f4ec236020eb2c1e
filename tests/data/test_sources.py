"""What is read is what DVC watches, and a Hub data set stays at its commit."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from datasets import config
from huggingface_hub import constants

from prmflow import InputError
from prmflow.config.hub import start_lock
from prmflow.data.sources import problem_files, read_hub
from prmflow.workspace.folder import Workspace
from prmflow.workspace.preflight import check_data_files
from support.logs import write_rows

ROW = {"question": "One?", "answer": "1"}


@pytest.mark.parametrize(
    ("link", "target"), [("weekly", "store"), ("old/a.jsonl", "gone.jsonl"), ("loop", "data/loop")]
)
def test_a_link_to_a_folder_or_to_nothing_is_refused_by_name(tmp_path, link, target):
    write_rows(tmp_path / "store/week1.jsonl", [ROW])
    write_rows(tmp_path / "data/old/b.jsonl", [ROW])
    (tmp_path / "data" / link).symlink_to(tmp_path / target)
    with pytest.raises(InputError, match=f"data/{link} "):
        problem_files(tmp_path / "data")


def test_a_linked_file_and_a_linked_data_folder_are_read(tmp_path):
    write_rows(tmp_path / "store/a.jsonl", [ROW])
    (tmp_path / "store/b.jsonl").symlink_to(write_rows(tmp_path / "elsewhere.jsonl", [ROW]))
    (tmp_path / "data").symlink_to("store")
    check_data_files(Workspace(tmp_path), "data")
    assert [file.name for file in problem_files(tmp_path / "data")] == ["a.jsonl", "b.jsonl"]


@pytest.mark.parametrize("rule", ["*.jsonl", "weekly/", "/data/weekly/a.jsonl"])
def test_a_file_that_dvc_ignores_is_refused(tmp_path, rule):
    write_rows(tmp_path / "data/weekly/a.jsonl", [ROW])
    (tmp_path / "data/README.md").touch()
    (tmp_path / ".dvcignore").write_text("*.md\n")
    check_data_files(Workspace(tmp_path), "data")
    (tmp_path / ".dvcignore").write_text(rule)
    with pytest.raises(InputError, match=r"weekly/a\.jsonl"):
        check_data_files(Workspace(tmp_path), "data")


class Hub(BaseHTTPRequestHandler):
    """One data set of one row, whose answer is its commit. `main` is the server's `commit`."""

    def do_GET(self):
        commit = next(iter(re.findall("[ab]{40}", self.path)), self.server.commit)
        files = {"README.md": "Sums.", "train.jsonl": json.dumps(ROW | {"answer": commit})}
        listing = [{"type": "file", "path": name, "size": len(text), "oid": commit} for name, text in files.items()]
        body = files.get(self.path.rpartition("/")[2])
        if self.path.startswith("/api/"):
            body = json.dumps(listing if "/tree/" in self.path else {"id": "team/sums", "sha": commit})
        if "paths-info" in self.path:
            asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
            body = json.dumps([each for each in listing if each["path"] in asked])
        if re.search(r"/tree/\w+/", self.path):
            body = None
        self.send_response(404 if body is None else 200)
        headers = {"X-Repo-Commit": commit, "ETag": f"{commit}{len(body or '')}", "Content-Length": len(body or "")}
        for name, value in (headers | ({"X-Error-Code": "EntryNotFound"} if body is None else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write((body or "").encode())

    do_HEAD = do_POST = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        # Without the last two, `datasets` would also call hosts other than the Hub.
        own = {"HF_ENDPOINT": url, "HF_DATASETS_CACHE": tmp_path / "sets", "HF_HUB_OFFLINE": False}
        for name, value in (own | {"USE_PARQUET_EXPORT": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}).items():
            monkeypatch.setattr(config, name, value)
        for name, value in {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_a_data_set_keeps_the_commit_that_it_had_at_first(hub, tmp_path, monkeypatch):
    def read(spec="team/sums", workspace=tmp_path, offline=False):
        monkeypatch.setattr(config, "HF_HUB_OFFLINE", offline)
        return [row.fields["answer"] for row in read_hub(spec, workspace)]

    start_lock(tmp_path)
    hub.commit = first = "a" * 40
    assert read() == read(offline=True) == [first]
    hub.commit = second = "b" * 40
    assert (read(), read(f"team/sums@{second}"), read(workspace=None)) == ([first], [second], [second])
    with pytest.raises(InputError, match=f"{first}.*{second}"):
        read(offline=True)


def test_only_notices_are_passed_over(tmp_path):
    for name in ("LICENSE-MIT", "README.pdf", "readme_first.txt", "~$book.xlsx", "license_questions.jsonl"):
        (tmp_path / name).touch()
    assert [file.name for file in problem_files(tmp_path)] == ["license_questions.jsonl"]
