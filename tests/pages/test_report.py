import json
import re
import shutil
import sqlite3
from dataclasses import replace

import mlflow
import pytest

from prmflow.core.problem import Problem, write_problems
from prmflow.core.tree import ROOT, Rollout, Tree, tree_writer
from prmflow.evaluation.calibration import Calibration
from prmflow.evaluation.samples import ProblemSamples, Sample, read_samples, write_samples
from prmflow.model.scores import ScoringConfig
from prmflow.pages.report.exhibits import KINDS, MAX_NODES, classify, first_errors, marked_example, pruned
from prmflow.pages.report.page import difficulty_bands, score_bins, write_report
from prmflow.pages.report.summary import Status, read_status
from prmflow.registry.connection import open_registry
from prmflow.workspace.folder import Workspace
from support.browsing import FORMULAS, check_formulas
from support.commands import in_process, prmflow

CALIBRATION = Calibration(ScoringConfig(), "weighted_vote", [])
HOSTILE = r"<script>document.title = 'x'</script> <img src=x> $\frac{1}{2} \text{<b>no</b>}$ and $\href{http://a}{b}$"


def scored(name, *votes):
    """Each vote is an answer and a score. The answer 0 is right."""
    return ProblemSamples(name, [Sample(answer, answer == 0, 1, [score]) for answer, score in votes])


def grown(*rollouts, problem=None):
    drawn = [Rollout(tuple(start), tuple(rest), "finished", 1, "p", 0, "1", right) for start, rest, right in rollouts]
    tree = Tree(problem or Problem("Q?", "1"), drawn)
    tree.labels = tree.rollout_labels()
    return tree


@pytest.fixture
def workspace(first_run, tmp_path):
    for name in ("outputs", "metrics"):
        shutil.copytree(first_run.snapshot / name, tmp_path / name)
    shutil.copy(first_run.snapshot / "params.yaml", tmp_path)
    return Workspace(tmp_path)


def plant(workspace, text, problems, steps):
    """Replaces the test split and the training trees with ones whose steps are `text`."""
    samples, path = [], [f"{text} {step}" for step in range(steps)]
    with tree_writer(workspace.samples("test")) as write, tree_writer(workspace.labels) as write_labels:
        for number in range(problems):
            problem = Problem(f"{text} {number}", text)
            write(
                tree := grown((ROOT, ["right", *path], True), *[(ROOT, ["wrong", *path], False)] * 2, problem=problem)
            )
            write_labels(tree)
            own = scored(problem.id, (0, 0.9), (1, 0.1), (1, 0.1)).samples
            samples.append(ProblemSamples(problem.id, [replace(s, scores=s.scores * (steps + 1)) for s in own]))
    write_samples(workspace.scores("test"), samples)
    write_report(workspace, Status("Not decided", text))


@pytest.fixture(scope="module")
def browser():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--no-proxy-server"])


def opened(browser, file):
    page, trouble = browser.new_page(offline=True), []
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))
    page.on("console", lambda message: trouble.append(message.text))
    page.goto(file.as_uri())
    assert not trouble
    return page


def test_problems_are_sorted_by_what_the_model_did_to_the_vote():
    problems = [
        scored("fixed", (0, 0.9), (1, 0.1), (1, 0.1)),
        scored("broken", (0, 0.2), (0, 0.2), (1, 0.5)),
        scored("confident", (0, 0.6), (0, 0.6), (1, 0.95)),
        scored("plain", (0, 0.6), (0, 0.6), (1, 0.1)),
    ]
    assert classify([scored("timid", (0, 0.1), (1, 0.2))], CALIBRATION)["confident"] == []
    assert classify(problems, CALIBRATION) == {name: [name] for name in KINDS}
    bands = difficulty_bands(problems, CALIBRATION.scoring, CALIBRATION.selection)
    assert {name: band.problems for name, band in bands.items()} == {"to 50%": 1, "to 75%": 3}
    assert [bands["to 50%"].accuracies[name].value for name in ("majority_vote", "weighted_vote")] == [0, 1]
    assert [each.value for each in score_bins(problems, CALIBRATION.scoring).values()] == [0, 1, 0, 1, 0.5]


def test_a_first_error_is_marked_only_where_rollouts_have_placed_it():
    tree = grown(("", "ab!", True), ("", "axy?", False), ("ax", "z?", False), ("", "uv?", False), ("", "ab?", False))
    assert first_errors(tree) == [tuple("ax"), tuple("ab?")]
    a, u = pruned(tree).children
    assert (a.is_open, u.is_open, a.tally.wins, a.tally.visits) == (True, False, 1, 3)


def test_a_large_tree_says_how_much_is_not_shown():
    def sizes(branch):
        below = [sizes(child) for child in branch.children]
        return 1 + sum(shown for shown, _ in below), branch.left_out + sum(hidden for _, hidden in below)

    tree = grown(*((ROOT, [f"{n}.{step}" for step in range(100)], n % 2 == 0) for n in range(10)))
    assert sizes(pruned(tree)) == (MAX_NODES, 1001 - MAX_NODES)


def test_the_flow_logs_the_report_and_links_it_from_prefect(first_run):
    client = mlflow.MlflowClient(f"sqlite:///{first_run.snapshot / 'mlflow.db'}")
    run_id = client.get_model_version("prm", "1").run_id
    assert "report.html" in [each.path for each in client.list_artifacts(run_id)]
    [database] = first_run.snapshot.rglob("prefect.db")
    [(artifact,)] = sqlite3.connect(database).execute("select data from artifact")
    assert f"{run_id}/artifacts/report.html>)" in json.loads(artifact)


def test_the_report_works_in_a_browser(first_run, browser, tmp_path):
    root = shutil.copytree(first_run.snapshot, tmp_path / "copy")
    (root / "report.html").unlink()
    assert in_process("report", cwd=root).strip() == str(root / "report.html")
    page = opened(browser, root / "report.html")
    assert "prm version 1" in page.locator("body > .promoted:first-child h1").inner_text()
    [version] = json.loads(in_process("models", "list", "--json", cwd=root))
    figures = version["decisions"][-1]["figures"]
    leads = [f"{100 * each:+.1f}" for each in (figures["ranking"] - 0.5, figures["lead_low"])]
    assert re.findall(r"\+[\d.]+", page.locator(".lead").inner_text()) == leads
    assert page.locator("#solutions .warning").count() == 0
    assert page.locator("img").evaluate_all("all => all.map(each => each.naturalWidth > 0)") == [True] * 6
    times = page.locator("#cost td:nth-child(2)").all_inner_texts()
    assert {bool(re.fullmatch(r"\d+:\d\d:\d\d", each)) for each in times} == {True}

    everything = page.locator("article:visible").count()
    for kind, title in KINDS.items():
        if shown := page.locator(f"article.{kind}").count():
            page.get_by_label(title).check()
            assert page.locator("article:visible").count() == shown < everything
        else:
            assert page.get_by_label(title).is_disabled()
    assert page.locator("article.fixed").count() > 0

    steps, error = page.locator(".tree .step:visible"), page.locator("summary.first-error").first
    assert "0 of " in error.inner_text()
    before = steps.count()
    error.click()
    assert steps.count() > before

    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_text_stays_text_and_formulas_are_rendered(workspace, browser):
    plant(workspace, HOSTILE + "\ud800", problems=2, steps=2)
    page = opened(browser, workspace.report)
    assert page.locator("script, body img:not([alt]), math b, math [href]").count() == 0
    step = page.locator("article.fixed .step", has_text="<script>document.title = 'x'</script> <img src=x>").first
    assert "<b>no</b>" in step.inner_text()
    above, below = (step.locator("mfrac mn").nth(n).bounding_box() for n in range(2))
    assert above["y"] + above["height"] <= below["y"]


def test_formulas_answers_and_deep_wrong_steps_can_be_read_on_a_phone(workspace, browser):
    problem, path = Problem("Which?", r"\frac{1}{3}"), [*FORMULAS, *(f"Then comes step {n}." for n in range(20))]
    tree = grown((ROOT, [*path, "Right."], True), (ROOT, [*path, "This step is wrong."], False), problem=problem)
    tree.rollouts[1] = replace(tree.rollouts[1], answer=r"\sqrt{2}")
    for file in (workspace.samples("test"), workspace.labels):
        with tree_writer(file) as write:
            write(tree)
    samples = [Sample(vote, vote == 0, 1, [0.9] * (len(path) + 1)) for vote in (0, 1)]
    write_samples(workspace.scores("test"), [ProblemSamples(problem.id, samples)])
    write_report(workspace, Status("Not decided", ""))
    page = opened(browser, workspace.report)
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator(".first-error .text").bounding_box()["width"] > 200
    check_formulas(page, page.locator(".tree"))
    entry = page.locator("article", has_text="Which?")
    assert (entry.locator("> .aside mfrac").count(), entry.locator("b msqrt").count()) == (1, 1)


def test_a_huge_run_gives_a_report_under_10_mb(workspace):
    plant(workspace, "&" * 3000, problems=40, steps=80)
    assert workspace.samples("test").stat().st_size > 15e6
    assert 3e6 < workspace.report.stat().st_size < 10e6


def test_poor_data_is_warned_of(workspace):
    unsolved = [
        ProblemSamples(each.id, [replace(sample, correct=False) for sample in each.samples])
        for each in read_samples(workspace.scores("test"))
    ]

    def warnings():
        write_report(workspace, Status("Not decided", ""))
        data = workspace.report.read_text().partition('<section id="data">')[2].partition("</section>")[0]
        return {row for row in data.split("<tr ") if row.startswith('class="warning"')}

    before = warnings()
    write_samples(workspace.scores("test"), unsolved)
    [new] = warnings() - before
    assert int(re.search(r"<td>(\d+) of", new)[1]) >= len(unsolved)


def test_a_workspace_with_no_run_is_told_to_make_one(first_run, tmp_path):
    for name in ("params.yaml", "dvc.yaml"):
        shutil.copy(first_run.snapshot / name, tmp_path)
    assert "prmflow run" in prmflow("report", cwd=tmp_path, status=2).stderr


def test_a_model_that_the_registry_does_not_hold_is_said_to_be_missing(workspace):
    with open_registry(workspace, "prm") as registry:
        status = read_status(registry, workspace)
    assert (status.is_promoted, "MLFLOW_TRACKING_URI" in status.reason) == (False, True)


def test_the_report_gives_no_score_to_what_the_model_did_not_read(workspace):
    for split in ("validation", "test"):
        cut = [
            ProblemSamples(each.id, [replace(own, unread=min(len(own.scores), 1)) for own in each.samples])
            for each in read_samples(workspace.scores(split))
        ]
        write_samples(workspace.scores(split), cut)
    write_report(workspace, Status("Not decided", ""))
    page = workspace.report.read_text()
    solutions = re.findall(r'<p class="text flowing">(.*?)</div>', page, re.DOTALL)
    assert solutions
    for solution in solutions:
        summary, *steps = re.findall(r'<span class="(?:aside|figure)">(.*?)</span>', solution, re.DOTALL)
        assert len(re.findall(r"\d\.\d\d", summary)) == 1, "its weight, and no score"
        assert [bool(re.search(r"\d", each)) for each in steps] == [True] * (len(steps) - 1) + [False]
    assert marked_example(workspace) == []


def test_a_run_ends_with_the_clearest_wrong_step_as_text(tmp_path):
    workspace, problem = Workspace(tmp_path), Problem("What is 2 + 3?", "5")
    solutions = {
        ("2 + 3 = 5.\n", "It is 5."): ([0.9, 0.1], True),
        ("Add.\n", "2 + 3 = 7.\n", "It is 7."): ([0.6, 0.4, 0.1], False),
        ("Add\x1b[2J.\n", "2 + 3 = 6.\n", "It is 6."): ([0.9, 0.2, 0.1], False),
    }
    rollouts = [Rollout((), steps, "finished", 9, "p", 0, "", right) for steps, (_, right) in solutions.items()]
    with tree_writer(workspace.samples("validation")) as write:
        write(Tree(problem, rollouts))
    samples = [Sample(0, right, 9, scores) for scores, right in solutions.values()]
    write_samples(workspace.scores("validation"), [ProblemSamples(problem.id, samples)])
    write_problems(workspace.problems("validation"), [problem])
    CALIBRATION.save(workspace.calibration)
    lines = [line.partition("<-") for line in marked_example(workspace)[2:]]
    assert [(text.strip(), bool(arrow)) for text, arrow, _ in lines] == [
        ("What is 2 + 3?", False),
        ("0.90  Add [2J.", False),
        ("0.20  2 + 3 = 6.", True),
        ("0.10  It is 6.", False),
    ]
