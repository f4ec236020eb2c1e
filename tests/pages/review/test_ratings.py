"""The file of reviews loses nothing, and prepare reads it back."""

import errno
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prmflow.stages.prepare import prepare

from prmflow.core.errors import InputError
from prmflow.core.labels import training_trees
from prmflow.core.problem import Problem, read_problems
from prmflow.core.tree import REVIEW, read_trees, step_id
from prmflow.data.builtin import builtin_problems
from prmflow.pages.review.ratings import ChangedError, ReviewFile, Solution, ratings_in
from support import TESTS
from support.labelled import saved
from support.reviewing import chat_log, empty_workspace, labels_in, queue_of, rows_in, sampled
from support.small import configure

FIXTURE = TESTS / "fixtures/reviews-1/reviews.jsonl"
SOLUTION = Solution(Problem("Сколько?", ""), ("One.\n", "Two.\n", "Three."))
SIBLING = Solution(SOLUTION.problem, ("One.\n", "Four."))


@pytest.fixture
def workspace(tmp_path):
    return empty_workspace(tmp_path, prepare__builtin=150)


def file_of(workspace):
    return ReviewFile.of(workspace, workspace.params().prepare)


def prepared_reviews(workspace):
    prepare(workspace, workspace.params())
    assert len(workspace.skipped.read_text().splitlines()) == 1
    return {
        step_id(tree.problem, label.node): "neutral" if label.neutral else "right" if label.value else "wrong"
        for tree in read_trees(workspace.imported("train"))
        for label in tree.labels
        if label.source == REVIEW
    }


def test_format_1_is_read_by_the_page_and_by_prepare_and_is_what_is_written(workspace):
    file = file_of(workspace)
    shutil.copyfile(FIXTURE, file.path)
    reviews = file.read()
    assert [each.ratings for each in reviews] == [("right", "neutral", None, "wrong", None), ("right", "wrong")]
    assert prepared_reviews(workspace) == ratings_in(reviews)
    file.path.unlink()
    for review in reviews:
        for index, rating in enumerate(review.ratings):
            file.rate(review.solution, index, rating)
    assert file.path.read_bytes() == FIXTURE.read_bytes()


def test_a_rating_of_a_sampled_solution_replaces_its_label_and_can_be_undone(workspace):
    prepare(workspace, workspace.params())
    problems = workspace.problems("train").read_bytes()
    tree = sampled(read_problems(workspace.problems("train"))[0].question, (["  One.\n\n", "Two."], False))
    tree.labels = tree.rollout_labels()
    saved([tree], workspace.labels)
    queue = queue_of(workspace)
    queue.file.rate(solution := queue.next(None), 0, "right")
    assert prepared_reviews(workspace) == {solution.step_ids[0]: "right"}
    labels = [label for each in training_trees(workspace.training_files) for label in each.labels]
    assert [(len(each.node), each.value, each.source) for each in labels] == [(2, 0, "rollouts"), (1, 1, REVIEW)]
    assert workspace.problems("train").read_bytes() == problems

    queue.file.rate(solution, 0, None, replaces="right")
    assert list((workspace.root / "data").iterdir()) == []
    assert prepared_reviews(workspace) == {}


@pytest.mark.parametrize(("folder", "encoding"), [("data", None), ("other/logs", "utf-16"), ("data", "cp1251")])
def test_ratings_of_a_chat_log_reach_training_in_any_folder_and_encoding(tmp_path, folder, encoding):
    workspace = empty_workspace(tmp_path, "logs", prepare__data=folder, prepare__encoding=encoding)
    rows = [chat_log(f"Дождь? {problem.question}") for problem in builtin_problems(60)]
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    (tmp_path / folder / "logs.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding)
    prepare(workspace, workspace.params())
    queue = queue_of(workspace)
    solution, ratings = queue.next(None), ["right", "wrong", "neutral"]
    for index, rating in enumerate(ratings):
        queue.file.rate(solution, index, rating)
    assert prepared_reviews(workspace) == dict(zip(solution.step_ids, ratings, strict=True))
    assert solution.id not in queue_of(workspace).candidates


@pytest.mark.parametrize("name", ["params.yaml", "gone"])
def test_data_that_is_no_folder_is_refused(workspace, name):
    configure(workspace, prepare__data=name)
    with pytest.raises(InputError, match=f"prepare.data.*{name}"):
        file_of(workspace)


def test_a_step_that_two_solutions_share_has_one_rating(workspace):
    file = file_of(workspace)
    file.rate(SOLUTION, 0, "right")
    file.rate(SIBLING, 1, "wrong")
    file.rate(SIBLING, 0, "neutral")
    assert labels_in(workspace) == [["neutral", None, None], [None, "wrong"]]
    file.rate(SIBLING, 0, None)
    assert labels_in(workspace) == [[None, "wrong"]]


def test_an_undo_keeps_what_another_tab_has_put_there_since(workspace):
    file_of(workspace).rate(SOLUTION, 0, "wrong")
    with pytest.raises(ChangedError):
        file_of(workspace).rate(SOLUTION, 0, None, replaces="right")
    assert labels_in(workspace) == [["wrong", None, None]]


def test_edits_by_hand_are_kept(workspace):
    (file := file_of(workspace)).rate(SOLUTION, 0, "right")
    added = '{"source":"review",  "problem":"Ещё?", "steps":["a\u2028b"], "labels":[false]}'
    file.path.write_text(file.path.read_text().replace('"right", null', '"Neutral", true').replace("}", ', "by": "A"}'))
    file.path.write_text(file.path.read_text() + added)
    file.path.chmod(0o640)
    file.rate(SOLUTION, 2, "wrong")
    first, second, _ = file.path.read_text().split("\n")
    assert (json.loads(first)["labels"], json.loads(first)["by"], second) == (["Neutral", True, "wrong"], "A", added)
    assert file.path.stat().st_mode & 0o777 == 0o640
    assert prepared_reviews(workspace) == ratings_in(file.read())


ROW = {"format": 1, "source": "review", "problem": "Q?", "steps": ["a"], "labels": ["right"]}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (json.dumps(ROW)[:-9], "JSON"),
        ("[1]", '"source"'),
        (json.dumps(ROW | {"format": 2}), "format 2"),
        (json.dumps(ROW | {"problem": None}), "`problem`"),
        (json.dumps(ROW | {"steps": "a"}), "`steps`"),
        (json.dumps(ROW | {"labels": []}), "`labels`.* 1 "),
        (json.dumps(ROW | {"labels": ["rihgt"]}), "'rihgt'"),
    ],
)
def test_a_damaged_file_is_refused_and_left_alone(workspace, line, cause):
    (file := file_of(workspace)).path.write_text(content := f"{json.dumps(ROW)}\n{line}\n")
    with pytest.raises(InputError, match=f"reviews.jsonl, line 2: .*{cause}"):
        file.rate(SOLUTION, 0, "right")
    assert file.path.read_text() == content


def test_writers_that_share_only_the_file_lose_nothing(workspace):
    solutions = [Solution(Problem(f"Q{number}", ""), tuple("abcde")) for number in range(6)]
    jobs = [(file_of(workspace), solution, index) for solution in solutions for index in range(5)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda job: job[0].rate(*job[1:], "right"), jobs))
    assert labels_in(workspace) == [["right"] * 5] * 6


def test_data_on_another_disk_is_written_too(workspace, monkeypatch):
    replace = Path.replace

    def within_one_folder(source, target):
        if source.parent != target.parent:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", within_one_folder)
    file_of(workspace).rate(SOLUTION, 1, "wrong")
    assert [row["labels"] for row in rows_in(workspace)] == [[None, "wrong", None]]
    assert [each.name for each in (workspace.root / "data").iterdir()] == ["reviews.jsonl"]
