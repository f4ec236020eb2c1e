"""Text from problems and models as HTML: its formulas become MathML, and all else stays text."""

import html
import re
import unicodedata
from collections import Counter
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markupsafe import Markup, escape

MAX_CHARACTERS = 2000
MAX_SEARCHED = 20_000
"""The search for formulas takes quadratic time on a text with many that are never closed."""
FORMULA = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)"
    # A dollar sign opens a formula only if another closes it: "$5 and $6" are prices.
    r"|(?<!\\)\$(?!\s)((?:\\\$|[^$\n])+)(?<![\s(=\\])\$(?!\d)"
    r"|(\\begin\{align\*?\}.+?\\end\{align\*?\})"
    r"|(\\boxed\{[^\n]*\})",
    re.DOTALL,
)
# LaTeX would take the rest of the line for a comment.
PERCENT = re.compile(r"(\\.)|%")
# What the converter would show as something else: a number that is not struck out, or words that run together.
MISREAD = re.compile(r"\\(?:[bx]?cancel|sout)|\\text\w*\s*\{[^{}]*\{|^[^{\\]*[A-Za-z]{2} +[A-Za-z]{2}")
ENTITY = re.compile(r"&#x[0-9A-Fa-f]{1,6};")

# LaTeX can ask for links, styles and colours. None of those is let through.
TAGS = frozenset(
    {"math", "mi", "mn", "mo", "mtext", "mspace", "mrow", "mstyle", "mpadded", "mphantom", "menclose", "mfrac", "msqrt"}
    | {"mroot", "msub", "msup", "msubsup", "munder", "mover", "munderover", "mtable", "mtr", "mtd"}
)
ATTRIBUTES = frozenset(
    ["accent", "columnalign", "displaystyle", "fence", "form", "linethickness", "mathvariant", "stretchy"]
)


def shortened(text: str) -> str:
    text = text.strip("\n")
    excess = len(text) - MAX_CHARACTERS
    return f"{text[:MAX_CHARACTERS]} [and {excess} more]" if excess > 0 else text


def with_formulas(text: str) -> Markup:
    return whole_with_formulas(shortened(text))


def whole_with_formulas(text: str) -> Markup:
    if len(text) > MAX_SEARCHED:
        return escape(text)
    parts, end = [], 0
    for match in FORMULA.finditer(text):
        formula = _formula(match[match.lastindex or 0], is_displayed=match[0].startswith(("$$", r"\[", r"\begin")))
        parts += [escape(text[end : match.start()]), formula or escape(match[0])]
        end = match.end()
    return Markup().join([*parts, text[end:]])


def _formula(latex: str, is_displayed: bool) -> Markup | None:
    """None for LaTeX that is broken or would not be shown in full, which is shown as it was written."""
    try:
        formula = convert_to_element(PERCENT.sub(lambda mark: mark[1] or r"\%", latex))
        if is_displayed:
            formula.set("displaystyle", "true")
        return _markup(formula) if _is_faithful(formula, latex) else None
    except Exception:  # Its errors have no common type.
        return None


def _is_faithful(formula: Element, latex: str) -> bool:
    shown = unicodedata.normalize("NFKC", html.unescape("".join(formula.itertext())))
    lost_digits = Counter(re.findall("[0-9]", latex)) - Counter(shown)
    has_unknown_command = re.search(r"\\[A-Za-z]", shown) is not None
    has_whole_fractions = all(len(each) == 2 for each in formula.iter("mfrac"))
    return has_whole_fractions and not (lost_digits or has_unknown_command or MISREAD.search(latex))


def _markup(element: Element) -> Markup:
    """The converter's own output is not escaped, so `\\text{<script>}` would come out as a tag."""
    tag = element.tag if element.tag in TAGS else "mrow"
    attributes = [Markup(' {}="{}"').format(*each) for each in element.attrib.items() if each[0] in ATTRIBUTES]
    text = ENTITY.sub(lambda entity: html.unescape(entity[0]), element.text or "")
    text = re.sub(r"\\([%$&#_])", r"\1", text)  # Inside `\text`, the converter leaves the backslash.
    content = Markup().join([text, *map(_markup, element)])
    return Markup("<{0}{1}>{2}</{0}>").format(tag, Markup().join(attributes), content)
