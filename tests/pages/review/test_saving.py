"""No rating is lost in Chromium, whatever happens to the server or the tab, and each can be corrected."""

import secrets
import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from prmflow.pages.review import queue as queues
from prmflow.pages.review import ratings
from prmflow.pages.review.ratings import ReviewFile
from prmflow.pages.review.site import make_app, page_path
from support import TESTS
from support.browsing import TREES, expect_problem, expect_saved, press
from support.listening import listening
from support.reviewing import empty_workspace, labels_in, queue_of, sampled, with_trees


@pytest.fixture
def workspace(tmp_path):
    return with_trees(empty_workspace(tmp_path / "own"), TREES)


@contextmanager
def started(workspace, page, port=0):
    """One start of the server, with its address opened in `page`. Gives its port."""
    queue = queue_of(workspace)
    with listening(make_app(queue, token := secrets.token_hex(), False), port) as url:
        page.goto(f"{url}{page_path(queue.file)}#{token}")
        page.wait_for_selector(".step, #message:visible")
        yield urlsplit(url).port


def expect_status(page, text):
    expect(page.locator("#saved")).to_have_text(text)


def rate_elsewhere(workspace, index, rating):
    file = ReviewFile.of(workspace, workspace.params().prepare)
    file.rate(file.read()[0].solution, index, rating)


@pytest.mark.parametrize("is_resampled", [False, True])
def test_a_change_to_a_finished_solution_is_saved_by_the_next_start(page, workspace, is_resampled):
    with started(workspace, page) as port:
        press(page, "r", "r", "r")
        expect_status(page, "Saved")
    press(page, "ArrowUp", "w", "ArrowUp")
    expect_status(page, "1 rating not saved")
    with started(with_trees(workspace, TREES[1:]) if is_resampled else workspace, page, port):
        expect_status(page, "Saved")
    assert labels_in(workspace) == [["right", "right", "wrong"]]


def test_unsaved_ratings_outlive_reloads(page, workspace, monkeypatch):
    with started(workspace, page):
        with monkeypatch.context() as patch:
            patch.setattr(ratings, "is_in_use", lambda *_: True)
            press(page, "r", "w", "u", "n")
            for _ in range(2):
                page.reload()
                expect_status(page, "4 ratings not saved")
                expect(page.locator(".step .rating")).to_have_text(["right", "neutral", ""])
        expect_status(page, "Saved")
    assert labels_in(workspace) == [["right", "neutral", None]]


def test_unsaved_ratings_outlive_their_tab_and_port_and_reach_only_their_workspace(
    page, workspace, tmp_path, monkeypatch
):
    with started(workspace, page) as port:
        press(page, "s")
        expect_problem(page, "b")
    press(page, "r", "w")
    expect_status(page, "2 ratings not saved")
    new = page.context.new_page()
    page.close()
    monkeypatch.setattr(queues, "READ_AT_ONCE", 1)
    with started(other := with_trees(empty_workspace(tmp_path / "other"), TREES), new, port):
        press(new, "n")
        expect_status(new, "Saved")
        with started(workspace, new):
            expect_status(new, "Saved")
    assert (labels_in(workspace), labels_in(other)) == ([["right", "wrong", None]], [["neutral", None, None]])


def test_an_old_tab_does_not_repeat_what_a_new_one_has_saved_for_it(page, workspace):
    with started(workspace, page) as port:
        pass
    press(page, "r")
    expect_status(page, "1 rating not saved")
    with started(workspace, new := page.context.new_page()):
        expect_status(new, "Saved")
    rate_elsewhere(workspace, 0, None)
    with started(workspace, page, port):
        expect_status(page, "Saved")
    assert labels_in(workspace) == []


@pytest.mark.parametrize(("choice", "kept"), [("Save mine", "neutral"), ("Discard mine", "wrong")])
def test_a_newer_rating_is_kept_until_the_rater_of_the_older_one_decides(page, workspace, choice, kept):
    with started(workspace, page) as port:
        press(page, "r")
        expect_status(page, "Saved")
    press(page, "r", "ArrowUp", "n")
    rate_elsewhere(workspace, 1, "wrong")
    with started(workspace, page, port):
        expect(page.locator("#refused li")).to_have_count(1)
        press(page, "r")
        expect_saved(page, "right", "wrong", "right")
        expect_status(page, "1 rating not saved")
        page.reload()
        page.get_by_role("button", name="Show").click()
        expect(page.locator(".step[aria-current]")).to_contain_text("Two.")
        assert labels_in(workspace) == [["right", "wrong", "right"]]
        page.get_by_role("button", name=choice).click()
        expect_saved(page, "right", kept, "right")
        expect(page.locator("#refused")).to_be_hidden()
    assert labels_in(workspace) == [["right", kept, "right"]]


def test_a_rating_of_a_solution_that_is_gone_is_held_until_it_is_back(page, workspace):
    with started(workspace, page) as port:
        pass
    press(page, "w")
    with started(with_trees(workspace, [sampled("Problem a?"), *TREES[1:]]), page, port):
        expect(page.locator("#refused li")).to_have_count(1)
        press(page, "Enter")
        expect_problem(page, "b")
        press(page, "r")
        expect_saved(page, "right", "", "")
        expect_status(page, "1 rating not saved")
        with_trees(workspace, TREES)
        page.get_by_role("button", name="Try again").click()
        expect_status(page, "Saved")
    assert labels_in(workspace) == [["right", None, None], ["wrong", None, None]]


def test_more_ratings_than_the_browser_holds_are_warned_of_and_saved_from_the_tab(page, tmp_path):
    workspace = with_trees(empty_workspace(tmp_path), [sampled("Long?", ([f"{n}.\n" for n in range(90)], False))])
    with started(workspace, page) as port:
        pass
    press(page, *"r" * 90)
    expect(page.locator("#error")).to_contain_text("Keep this tab open")
    page.context.clear_cookies()
    with started(workspace, page, port):
        expect_status(page, "Saved")
    assert labels_in(workspace) == [["right"] * 90]


def test_finished_solutions_are_found_and_corrected_after_a_restart(page, workspace):
    with started(workspace, page):
        press(page, "r", "w", "Enter")
        expect_problem(page, "b")
        press(page, "r", "r", "r")
        expect_saved(page, "right", "right", "right")
    with started(workspace, page):
        press(page, "ArrowLeft")
        expect(page.locator("#rated button")).to_contain_text(["Problem b?", "Problem a?"])
        page.keyboard.type("a? one")
        press(page, "Enter")
        expect_problem(page, "a")
        press(page, "n", "w")
        expect_saved(page, "right", "neutral", "wrong")
        press(page, "Enter")
        expect_problem(page, "c")
    assert labels_in(workspace) == [["right", "neutral", "wrong"], ["right"] * 3]


def test_stored_reviews_open_whole_without_their_samples(page, workspace):
    shutil.copyfile(TESTS / "fixtures/reviews-1/reviews.jsonl", workspace.root / "data/reviews.jsonl")
    with started(workspace, page):
        for place, labels in enumerate(reversed(labels_in(workspace))):
            press(page, "l")
            page.locator("#rated button").nth(place).click()
            expect_saved(page, *(label or "" for label in labels))
