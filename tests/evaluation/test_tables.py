"""One table, as text, Markdown and HTML."""

import re
from html.parser import HTMLParser

from jinja2 import Template

from prmflow.evaluation.figures import Estimate
from prmflow.evaluation.tables import Table, signed

HOSTILE = '<script>alert("a & b")</script>{0}'


class Page(HTMLParser):
    """A table as the report's templates put it into a page."""

    def __init__(self, table):
        super().__init__()
        self.tags, self.rows, self.classes = set(), [], []
        self.feed(Template("{{ table }}", autoescape=True).render(table=table))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
            self.classes.append(dict(attributes).get("class"))
        elif tag in ("th", "td"):
            self.rows[-1].append("")

    def handle_data(self, text):
        if text.strip():
            self.rows[-1][-1] += text.strip()


def test_a_users_text_stays_text_in_html():
    table = Table(HOSTILE, HOSTILE)
    table.heading(HOSTILE)
    table.add(HOSTILE, HOSTILE)
    table.add(HOSTILE, HOSTILE, is_warning=True)
    page = Page(table)
    assert page.tags == {"table", "tr", "th", "td"}
    assert page.rows == [[HOSTILE] * cells for cells in (2, 1, 2, 2)]
    assert page.classes == [None, None, None, "warning"]


def test_the_three_renderings_hold_the_same_cells():
    table = Table("Method", "Accuracy", "Gain", "Tokens")
    table.heading("On test")
    table.add("best of 8", Estimate(0.625, 0.5, 0.75), signed(Estimate(0.125, -0.0001, 0.25)), 400)
    table.add("pass@1", 0.5, None, 50, is_warning=True)
    table.add("greedy")
    cells = [
        ["Method", "Accuracy", "Gain", "Tokens"],
        ["On test"],
        ["best of 8", "62.5 [50.0, 75.0]", "+12.5 [+0.0, +25.0]", "400"],
        ["pass@1", "50.0", "", "50"],
        ["greedy", "", "", ""],
    ]
    assert Page(table).rows == cells

    columns, rule, *rows = ([cell.strip(" *") for cell in row.split("|")[1:-1]] for row in table.markdown().split("\n"))
    assert ([columns, *rows], rule) == (cells, ["---"] * 4)

    lines = table.text().split("\n")
    assert [re.split(r"\s{3,}", line.strip()) for line in lines] == [list(filter(None, row)) for row in cells]
    assert len({len(lines[row]) for row in (0, 2, 3)}) == 1, "an empty cell keeps its place"
