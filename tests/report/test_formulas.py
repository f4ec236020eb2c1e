"""The report shows all that a formula says, or else the formula as it was written."""

import pytest

from prmflow.report.formulas import with_formulas


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (r"So $20% \times 50 = 10$ apples", "So 20%\N{MULTIPLICATION SIGN}50=10 apples"),
        (r"\(20\% + 5%\)", "20%+5%"),
        (r"$\text{20\% of \$}5$", "20% of $5"),
        (r"\boxed{50% + x}", "50%+x"),
        (r"So \begin{align*} a &= 1 \\ b &= 2 \end{align*}", "So a=1b=2"),
        (r"$\mathbf{12} \le x^2$", "12≤x2"),
    ],
)
def test_nothing_is_lost_from_a_formula(text, shown):
    markup = with_formulas(text)
    assert ("<math" in markup, " ".join(markup.striptags().split())) == (True, shown)


@pytest.mark.parametrize(
    "text", [r"$\hspace 5 + 3$", r"$\cancel{5} 2$", r"$\own{3} 4$", r"$\text{\frac{1}{2}}$", "$5 apples and 3$"]
)
def test_a_formula_that_would_say_something_else_stays_as_written(text):
    assert with_formulas(text) == text
