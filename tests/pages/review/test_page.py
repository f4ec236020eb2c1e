"""The page in Chromium, used by its keys."""

import json
import re
import signal
from contextlib import ExitStack
from dataclasses import replace

import pytest
from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from playwright.sync_api import expect

from prmflow.config.data_stages import PrepareParams
from prmflow.core.splitter import BY_LINE
from prmflow.core.steps import MARK
from prmflow.core.tree import Label
from prmflow.data.logs import LogReader
from prmflow.model.scores import ScoringConfig
from prmflow.pages.review import ratings
from support import reviewing
from support.browsing import FORMULAS, TREES, check_formulas, expect_problem, expect_saved, press
from support.listening import listening
from support.reviewing import TOKEN, chat_log, empty_workspace, labels_in, queue_of, sampled, with_trees
from support.small import family, started
from support.tiny import tiny_classifier
from support.waiting import has_ended, wait_for

HOSTILE = (
    r"<script>document.title = 'x'</script> <img src=x onerror=alert(1)> $\frac{1}{2}$ "
    r"$\text{<b>no</b>} \href{javascript:alert(1)}{b}$ `<i>$x$</i>`"
)


@pytest.fixture
def visit(page):
    with ExitStack() as stack:

        def visit(workspace, scores=None):
            url = stack.enter_context(listening(reviewing.app_of(queue_of(workspace, scores))))
            page.goto(f"{url}/#{TOKEN}")
            page.wait_for_selector(".step")
            return url

        yield visit


def test_steps_are_rated_skipped_and_undone_by_key_also_across_solutions(page, workspace, visit):
    visit(with_trees(workspace, TREES))
    expect(page.locator("#notice")).to_contain_text("prmflow run")
    press(page, "r", "n", "w", "r", "Control+u")
    expect_saved(page, "right", "neutral", "wrong")
    assert labels_in(workspace) == [["right", "neutral", "wrong"]]
    press(page, "Enter")
    expect_problem(page, "b")
    press(page, "s")
    expect_problem(page, "c")
    press(page, "ArrowDown", "3")
    expect_saved(page, "", "wrong", "")
    page.click("[data-action=next]")
    expect(page.locator("#message")).to_contain_text(re.compile(r"\b1\b"))

    press(page, "u", "u")
    expect_problem(page, "b")
    press(page, "u", "ArrowUp", "r")
    expect_problem(page, "a")
    expect_saved(page, "right", "right", "")
    press(page, "u")
    expect_saved(page, "right", "neutral", "")
    assert labels_in(workspace) == [["right", "neutral", None]]
    page.reload()
    expect(page.locator(".step[aria-current]")).to_contain_text("End of a.")


def test_scores_labels_and_the_outcome_reach_the_page_only_when_asked_for(page, workspace, visit):
    trees = [sampled(f"Problem {name}?", (["One.", f"End of {name}."], False)) for name in "ab"]
    trees[0].labels = [Label(("One.",), 0.0, 0, "judge")]
    responses = []
    page.on("response", lambda response: "/api/" in response.url and responses.append(response))
    visit(with_trees(workspace, trees), {"End of a.": [0.91, 0.87], "End of b.": [0.91, 0.11]})
    press(page, "r")
    expect_saved(page, "right", "")
    secrets = re.compile(r"0\.91|0\.87|judge|outcome|\b4711\b")
    assert len(responses) == 2
    assert not secrets.search("".join([page.content(), *(response.text() for response in responses)]))
    press(page, "m")
    expect(page.locator(".hint span")).to_have_text(["model: 0.91", "judge: wrong", "model: 0.87"])
    expect(page.locator("#hints")).to_contain_text(re.compile("wrong.*4711"))
    press(page, "Enter")
    expect_problem(page, "b")
    assert not secrets.search(page.content())


def test_text_stays_text_and_is_never_cut_short(page, workspace, visit):
    trouble = []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or trouble.append(request.url))
    log = chat_log(HOSTILE, json.dumps({HOSTILE: [HOSTILE] * 3}))
    log["messages"][0]["content"] = HOSTILE
    log["messages"][4]["content"] = HOSTILE + " and on" * 400 + " to the end."
    tree = LogReader(PrepareParams(), BY_LINE).read(log)
    tree.labels = [Label(tree.logs[0].steps[:1], 1.0, 0, HOSTILE)]
    visit(with_trees(workspace, [], [tree]))
    press(page, "m", "e")
    expect(page.locator(".hint span")).to_contain_text("<script>")
    assert page.locator("body :is(script, img, a, i, [href], [onerror], math b)").count() == 0
    assert (page.title(), trouble, page.locator("mfrac").count()) == ("prmflow review", [], 3)
    expect(page.locator(".step").nth(1)).to_contain_text(re.compile(r"<script>.*<i>\$x\$</i>.*to the end\."))


def test_formulas_and_the_gold_answer_are_typeset_and_fit_a_phone(page, workspace, visit):
    trouble = []
    page.on("console", lambda message: trouble.append(message.text))
    page.set_viewport_size({"width": 390, "height": 800})
    tree = sampled("Which?", (FORMULAS, False))
    tree.problem = replace(tree.problem, answer=r"\frac{1}{3}")
    visit(with_trees(workspace, [tree]))
    press(page, "m")
    expect(page.locator("#hints mfrac")).to_be_visible()
    check_formulas(page, page.locator("#solution"))
    assert not trouble


def test_a_conversation_has_its_context_between_the_steps_and_fits_a_narrow_window(page, workspace, visit):
    result = '{"days": [{"rain": 0.10, "rain": [], "note": "' + "dry" * 200 + '\\nuntil noon"}]}'
    visit(with_trees(workspace, [], [LogReader(PrepareParams(), BY_LINE).read(chat_log("Rain?", result))]))
    expect(page.locator(".step .text")).to_have_text(['Call weather({"city": "Oslo"})', "It rains.", "Yes."])
    expect(page.locator(".speaker")).to_have_text(["System", "User", "Result of weather", "User"])
    assert MARK not in page.content()
    expect(page.locator("details .text")).to_be_hidden()
    press(page, "r", "e")
    assert re.search(r"rain: 0\.10\nrain: \[\]\nnote: (dry)+\nuntil noon", page.inner_text("details .text"))
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 340, "height": 600})
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_code_keeps_its_white_space_and_its_dollar_signs(page, tmp_path, visit):
    steps = ["def f(a):\n", "    if a:\n\t\treturn  '$x$'\n"]
    visit(with_trees(empty_workspace(tmp_path, "code"), [sampled("Write f.", (steps, False))]))
    assert page.locator(".step .text").all_inner_texts() == [step.rstrip() for step in steps]


def test_a_failed_save_is_shown_and_made_up_for(page, workspace, visit, monkeypatch):
    visit(with_trees(workspace, TREES))
    (file := workspace.root / "data/reviews.jsonl").write_text("{damaged")
    press(page, "r", "w")
    expect(page.locator("#error")).to_contain_text("reviews.jsonl, line 1")
    expect(page.locator("#saved")).to_have_text("2 ratings not saved")
    expect(page.locator(".step[data-state=unsaved]")).to_have_count(2)
    assert file.read_text() == "{damaged"
    with monkeypatch.context() as patch:
        patch.setattr(ratings, "is_in_use", lambda *_: True)
        file.unlink()
        with page.expect_response(lambda response: response.status == 423) as refusal:
            pass
        expect(page.locator("#error")).to_contain_text(refusal.value.json()["error"])
        assert labels_in(workspace) == []
    expect(page.locator("#saved")).to_have_text("Saved")
    assert labels_in(workspace) == [["right", "wrong", None]]


def test_two_tabs_keep_each_others_ratings(page, workspace, visit):
    url = visit(with_trees(workspace, TREES))
    (other := page.context.new_page()).goto(f"{url}/#{TOKEN}")
    expect_problem(other, "a")
    press(page, "r")
    expect_saved(page, "right", "", "")
    other.evaluate("dispatchEvent(new Event('focus'))")
    expect_saved(other, "right", "", "")
    press(other, "n", "w")
    expect_saved(other, "neutral", "wrong", "")
    press(page, "u")
    expect(page.locator("#refused li")).to_have_count(1)
    expect_saved(page, "neutral", "wrong", "")
    assert labels_in(workspace) == [["neutral", "wrong", None]]


def test_another_site_can_neither_frame_the_page_nor_post_to_it(page, workspace, visit):
    url, site = visit(with_trees(workspace, TREES)), FastAPI()
    site.get("/")(lambda: HTMLResponse(f'<iframe src="{url}/#{TOKEN}"></iframe>'))
    rating = json.dumps({"solution": next(iter(queue_of(workspace).candidates)), "step": 0, "rating": "wrong"})
    post = """async ([url, body, token]) => {
        await fetch(url, {method: "POST", body, mode: "no-cors"}).catch(() => null);
        const headers = {"X-Review-Token": token, "Content-Type": "application/json"};
        return fetch(url, {method: "POST", body, headers}).then(() => "answered", () => "refused");
    }"""
    with listening(site) as other:
        page.goto(other)
        assert page.frames[1].locator("nav").count() == 0
        assert page.evaluate(post, [f"{url}/api/rate", rating, TOKEN]) == "refused"
    assert labels_in(workspace) == []
    page.goto(url)
    expect(page.locator("#error")).to_contain_text("prmflow review")
    assert page.evaluate(post, [f"{url}/api/rate", rating, TOKEN]) == "answered"
    assert labels_in(workspace) == [["wrong", None, None]]


def test_the_command_scores_behind_the_page_and_a_kill_loses_nothing(page, workspace, tokenizer, tmp_path):
    with_trees(workspace, TREES)
    tiny_classifier().save_pretrained(workspace.model)
    tokenizer.save_pretrained(workspace.model)
    ScoringConfig().save(workspace.model)

    def printed_url(log):
        return wait_for(lambda: re.search(r"http://\S+(?=\n)", log.read_text()), 120)[0]

    with started("review", "--port", 0, cwd=tmp_path, log=tmp_path / "first.log") as process:
        page.goto(url := printed_url(tmp_path / "first.log"))
        page.wait_for_selector(".step", timeout=120_000)
        question = page.inner_text(".question")
        press(page, "m", "r")
        expect(page.locator(".hint span")).to_have_text([re.compile(r"model: [01]\.\d\d")] * 3)
        expect_saved(page, "right", "", "")
        process.kill()
    press(page, "n")
    expect(page.locator("#error")).to_contain_text("does not answer")
    assert labels_in(workspace) == [["right", None, None]]

    port = re.search(r":(\d+)/", url)[1]
    with started("review", "--port", port, cwd=tmp_path, log=tmp_path / "second.log") as process:
        page.goto(second := printed_url(tmp_path / "second.log"))
        assert second != url
        expect_saved(page, "right", "neutral", "")
        page.reload()
        expect(page.locator("#prompt")).to_have_text("Step 3 of 3")
        assert page.inner_text(".question") == question
        children = family(process)
        process.send_signal(signal.SIGINT)
        process.wait()
        wait_for(lambda: all(map(has_ended, children)), 120)
    assert "Traceback" not in (tmp_path / "second.log").read_text()
