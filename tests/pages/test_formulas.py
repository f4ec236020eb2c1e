"""The report shows all that a formula says, or else the formula as it was written."""

import re
import unicodedata

import pytest

from prmflow.pages.formulas import MAX_CHARACTERS, as_answer, whole_with_formulas, with_formulas


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (r"So $20% \times 50 = 10$ apples", "So 20%\N{MULTIPLICATION SIGN}50=10 apples"),
        (r"\(20\% + 5%\)", "20%+5%"),
        (r"$\text{20\% of \$}5$", "20% of $5"),
        (r"\boxed{50% + x}", "50%+x"),
        (r"So \begin{align*} a &= 1 \\ b &= 2 \end{align*}", "So a=1b=2"),
        (r"$\mathbf{12} \le x^2$", "12≤x2"),
        (r"\boxed{5} or {6}", "5 or {6}"),
        (r"$\int x dx + 2ab$", "∫xdx+2ab"),
        (r"$5 \mbox{ big apples}$", "5 big apples"),
    ],
)
def test_nothing_is_lost_from_a_formula(text, shown):
    markup = with_formulas(text)
    assert ("<math" in markup, " ".join(unicodedata.normalize("NFKC", markup.striptags()).split())) == (True, shown)


@pytest.mark.parametrize("text", [r"$\hspace 5 + 3$", r"$\own{3} 4$", r"$\text{\frac{1}{2}}$", r"\(5 apples\)"])
def test_a_formula_that_would_say_something_else_stays_as_written(text):
    assert with_formulas(text) == text


@pytest.mark.parametrize("text", [r"$\frac{1}$", "$x^$", r"\(\left(\)"])
def test_a_broken_formula_stays_as_written(text):
    assert with_formulas(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5 and $6.",
        "2 * $3 = $6",
        "$5 apples and 3$",
        "$5 for A and 10$",
        "$5 or 10$",
        "$5/hour, 10$",
        "$5 и 10$",
    ],
)
def test_prices_are_no_formula(text):
    assert with_formulas(text) == text


def test_lines_stay_apart_and_a_cancelled_number_is_struck_out():
    assert with_formulas(r"$$1 \\ 2$$").count("<mtr>") == 2
    assert "strike" in with_formulas(r"$\cancel{5} 2$")


def test_a_line_may_end_after_an_operator_but_not_inside_a_number():
    assert with_formulas("$1,000 + 2,500$").count("<math") == 2


def test_a_long_text_is_not_cut_inside_a_formula():
    markup = with_formulas("." * (MAX_CHARACTERS - 5) + r" $\frac{1}{2} + 345$ and so on")
    assert ("<mfrac>" in markup, "345" in markup, "so on" in markup) == (True, True, False)


@pytest.mark.parametrize(
    ("answer", "is_formula"),
    [(r"\frac{1}{2}", True), (r"$\pi$", True), ("x^2", True), ("1,000", False), ("New York", False), (r"C:\x", False)],
)
def test_an_answer_is_typeset_if_it_is_latex(answer, is_formula):
    assert "<math" in as_answer(answer) if is_formula else as_answer(answer) == answer


@pytest.mark.parametrize(
    "latex",
    [
        "x^{" * 4900 + "x" + "}" * 4900,
        "x^{" * 240 + "x" + "}" * 240,
        "{" * 499,
        "(" * 40,
        r"\operatorname{<b>a</b>}",
        r"\operatorname{</mo><script>a</script><mo>}",
        r"\operatorname{</mo><mover/><mo>}",
        r"\sqrt" * 490 + " x",
        r"\def\a{\a\a}\a",
        r"\newcommand{\a}[1]{x^{x^{x^{x^{#1}}}}}" + r"\a{" * 200 + "}" * 200,
        r"\href{javascript:alert(1)}{a}",
        r"\eqref{a}",
        r"a\hspace{99999em}b",
        r"\genfrac{}{}{9999em}{}{1}{2}",
        r"\text{</math><script>a</script>}\operatorname{<img>}",
        r"\color{white}1\hspace{-99em}2",
        r"""\begin{align}1\label{" onclick="a}\\[999em]2\end{align}""",
        "\ud800\x00\x01\uffff",
    ],
    ids=lambda latex: ascii(latex[:20]),
)
def test_a_hostile_formula_gives_plain_text_or_plain_mathml(latex):
    markup = whole_with_formulas(rf"\({latex}\)")
    tags = re.findall(r"<[^>]*>", markup)
    assert len(tags) < 100
    assert all(re.match(r"</?m", tag) and not re.search(r"href|\bstyle|\bon|\bid|999", tag) for tag in tags)
