"""Text from problems and models as HTML: its formulas are typeset, and all else stays text."""

import re

from markupsafe import Markup, escape

from prmflow.report.typesetting import typeset

MAX_CHARACTERS = 2000
MAX_SEARCHED = 20_000
"""The search for formulas takes quadratic time on a text with many that are never closed."""

GROUP = r"\{(?:[^{}]|" * 6 + r"\{[^{}]*+\}" + r")*+\}" * 6
"""Braces, with up to six levels of others in them."""
FORMULA = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)"
    # A dollar sign opens a formula only if another closes it: "$5 and $6" are prices.
    r"|(?<!\\)\$(?!\s)((?:\\\$|[^$\n])+)(?<![\s(=\\])\$(?!\d)"
    r"|(\\begin\{(?:align|equation|gather)\*?\}.+?\\end\{(?:align|equation|gather)\*?\})"
    rf"|(\\boxed{GROUP})",
    re.DOTALL,
)
COMMAND = re.compile(rf"\\(?:text\w*|math\w*|[mf]box|operatorname|begin|end)\s*{GROUP}|\\[A-Za-z]+")
# A formula has no spaces, so words would run together. Two letters, such as "dx", are no word yet.
WORDS = re.compile(r"\w\s+[^\W\d_A-Z]{3}|[^\W\d_A-Z]{3}[,.;:]?\s+\w")
# After an amount, less will do: a short word, or one letter of a script in which nobody names a variable.
PRICES = re.compile(r"\$\d[^\\^_={]*(?:\s[A-Za-z][a-z]+[,.;:]?\s+\w|[\u0400-\u1cff\u2e80-\ud7ff])[^\\^_={]*\$")


def shortened(text: str) -> str:
    text = text.strip("\n")
    excess = len(text) - MAX_CHARACTERS
    return f"{text[:MAX_CHARACTERS]} [and {excess} more]" if excess > 0 else text


def with_formulas(text: str) -> Markup:
    """A formula that the limit falls into is shown to its end."""
    text = text.strip("\n")
    formulas = FORMULA.finditer(text[: 2 * MAX_CHARACTERS])
    end = max([MAX_CHARACTERS, *(each.end() for each in formulas if each.start() < MAX_CHARACTERS)])
    return whole_with_formulas(text[:end]) + (f" [and {len(text) - end} more]" if len(text) > end else "")


def whole_with_formulas(text: str) -> Markup:
    if len(text) > MAX_SEARCHED:
        return escape(text)
    parts, end = [], 0
    for match in FORMULA.finditer(text):
        latex, is_displayed = match[match.lastindex or 0], match[0].startswith(("$$", r"\[", r"\begin"))
        formula = None if PRICES.fullmatch(match[0]) else _formula(latex, is_displayed)
        parts += [escape(text[end : match.start()]), formula or escape(match[0])]
        end = match.end()
    return Markup().join([*parts, text[end:]])


def as_answer(text: str) -> Markup:
    """An answer is stored without the dollar signs or the box around it."""
    return (re.search(r"[\\^{]", text) and not re.search(r"(?<!\\)\$", text) and _formula(text)) or with_formulas(text)


def _formula(latex: str, is_displayed: bool = False) -> Markup | None:
    formula = typeset(latex, is_displayed)
    return None if formula and WORDS.search(COMMAND.sub("#", latex)) else formula
