"""Answer normalisation: one form for the many ways to write an answer in LaTeX, Unicode or plain text."""

import re
import unicodedata
from functools import lru_cache

SYMBOLS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{NON-BREAKING HYPHEN}", "-")
    | dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}", r"\times ")
    | {"\N{DIVISION SIGN}": "/", "±": r"\pm ", "π": r"\pi ", "∞": r"\infty ", "≥": r"\geq ", "≤": r"\leq "}
    | {"≠": r"\neq ", "∈": r"\in ", "\N{UNION}": r"\cup ", "√": r"\sqrt ", "\N{MASCULINE ORDINAL INDICATOR}": "°"}
    | {"∛": r"\sqrt[3] ", "∜": r"\sqrt[4] ", "∀": r"\forall ", "∃": r"\exists "}
)
EMOJI = "[\u2600-\u27bf\u2b50\ufe0f\U0001f300-\U0001faff]"
SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹⁻]+")
VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
REPEATING = re.compile(r"(?<!\d)(\d{0,20})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}")
GROUP = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:[dtcs]|nice)frac", r"\\frac"),
        (r"\\(?:text)?color\{\w+\}\s*(?:\{([^{}]*)\})?|" + EMOJI, r"\1"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"(?<=\d) ?x ?(?=10\^)", r"\\times "),
        (r"\^(-\d+)", r"^{\1}"),
        (r"\{,\}|,\\!\s*", ","),
        (r"\\(?:displaystyle|left|right|[bB]igg?[lr]?|rm|bf)(?![a-zA-Z])", ""),
        # An upright e or i is no unit.
        (r"\\math(?:rm(?!\{\s*[ghklmsA-Z])|it|bf)\{\s*([a-zA-Z])\s*\}", r"{\1}"),
        *[(rf"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boxed|underline)\s*{GROUP}", r" \1 ")] * 2,
        (r"\\%|(?i:\bper ?cent\b)", "%"),
        (r"\^\s*\{?\s*\\circ\s*\}?|\\degree|°", " degrees "),
        (r"\\q?quad|~|(?<!\\)\\ ", " "),
        # Decoration: currency, math delimiters and spacing. A row break (\\) is kept.
        (r"(\\\\)|\(\\?[$€£]\)|\\?[$€£¥₹¢]|\b(?:USD|EUR|GBP|Rs)\b\.?|\\[()\[\]!,;:]", r"\1"),
        (r"\+/-|^\s*\+-", r"\\pm "),
        (r"(?<![\\a-zA-Z])(sqrt|pi)(?![a-zA-Z])", r"\\\1"),
        (r"(?<![\\a-zA-Z])cbrt(?![a-zA-Z])", r"\\sqrt[3]"),
        (r"(\\sqrt(?:\[\w+\])?)\s*\(([^()]*)\)", r"\1{\2}"),
        (r"\\sqrt +(\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
        (rf"(\\sqrt\[\w+\])\s*(-?\d+(?:\.\d+)?|[a-zA-Z]|\\pi|\\frac{GROUP}{GROUP})", r"\1{\2}"),
        (r"\\frac\s*(\d)", r"\\frac{\1}"),
        (r"(\\frac\{\d+\})\s*([\da-z])", r"\1{\2}"),
        (r"^\s*\{?\s*(-?\w+)\s*\\over\s*(\w+)\s*\}?\s*$", r"\\frac{\1}{\2}"),
        (r"^\s*(?:\\approx|≈|=)|^\s*\{([^{}]*)\}\s*$", r"\1"),
        (r"^\s*\\\{\s*[a-z]\s*(?:\\mid|\||:)(.*)\\\}\s*$", r"\1"),  # Set-builder notation.
        (r"\s+", " "),
    ]
]
SEPARATOR = re.compile(r"\\.|[(\[{]|[)\]}]|[,;]? \b(?:and|or)\b |[,;]")
OPENING, CLOSING = ("(", "[", "{", r"\{"), (")", "]", "}", r"\}")


@lru_cache(maxsize=4096)
def normalize(answer: str) -> str:
    answer = SUPERSCRIPT.sub(lambda power: f"^{{{unicodedata.normalize('NFKC', power[0])}}}", answer)
    answer = VULGAR_FRACTION.sub(_as_latex_fraction, answer)
    answer = REPEATING.sub(_as_fraction, answer)
    answer = unicodedata.normalize("NFKC", answer.translate(SYMBOLS)).translate(SYMBOLS)
    for pattern, replacement in REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer.strip().removesuffix(".").strip()


def listed_values(answer: str) -> list[str]:
    """The unordered values in a normalised answer: `2, 3`, `8 and 27`, `x = 1 or x = 2`, `\\pm 3`, or a set."""
    parts, depth, start = [], 0, 0
    is_set = answer.startswith(r"\{") and answer.endswith(r"\}") and answer.count(r"\{") == 1
    if is_set and not re.search(r"[|:]|\\mid", answer):
        answer = answer[2:-2]
    for mark in SEPARATOR.finditer(answer):
        if mark[0] in OPENING:
            depth += 1
        if mark[0] in CLOSING:
            depth -= 1
        elif depth == 0 and not mark[0].startswith("\\"):
            parts.append(answer[start : mark.start()])
            start = mark.end()
    parts = [part.strip() for part in (*parts, answer[start:]) if part.strip()]
    return [each for part in parts for each in _both_signs(part)]


def _both_signs(value: str) -> list[str]:
    if value.count(r"\pm") != 1 or r"\pmatrix" in value or r"\pmod" in value:
        return [value]
    return [re.sub(r"(^|= ?)\+ ?", r"\1", value.replace(r"\pm", sign)) for sign in "+-"]


def _as_latex_fraction(fraction: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", fraction[0]).split("\N{FRACTION SLASH}")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, period = decimal.groups()
    top = int(f"{whole}{fixed}{period}") - int(f"0{whole}{fixed}")
    return rf"\frac{{{top}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"
