"""Every link in the manual, and every page that the code names, leads somewhere."""

import re

import pytest
from markdown_it import MarkdownIt

from support import TESTS

ROOT = TESTS.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
MARKDOWN = MarkdownIt().enable("table")


def links(page):
    inline = [child for token in MARKDOWN.parse(page.read_text()) for child in token.children or []]
    targets = [each.attrGet("href") or each.attrGet("src") for each in inline]
    return [target for target in targets if target and "://" not in target]


def anchors(page):
    """The ids that GitHub gives to a page's headings."""
    tokens = MARKDOWN.parse(page.read_text())
    headings = [tokens[place + 1].content for place, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def target_of(page, link):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page


def resolves(page, link):
    target, anchor = target_of(page, link), link.partition("#")[2]
    return target.exists() and (not anchor or anchor in anchors(target))


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `cpu` preset\n\n```sh\n# Comment\n```\n[a](#the-cpu-preset) [b](#comment) ![c](gone.png)\n")
    assert [resolves(page, link) for link in links(page)] == [True, False, False]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    assert {link for link in links(page) if not resolves(page, link)} == set()


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(ROOT.resolve().glob("docs/**/*.md")) <= {target_of(readme, link) for link in links(readme)}


def test_the_pages_that_the_code_names_exist():
    files = [ROOT / "Makefile", *ROOT.glob(".ci/*")]
    for folder in ("src", "flows", "stages"):
        files += [file for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".yaml", ".html")]
    named = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert "docs/parameters.md" in named
    assert {page for page in named if not (ROOT / page).exists()} == set()
