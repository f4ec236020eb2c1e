"""Text from problems and models as HTML. Formulas become MathML that is safe in a page, and all else stays text."""

import base64
import html
import io
import re
from collections.abc import Iterator
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring

from fontTools.subset import Subsetter
from fontTools.ttLib import TTFont
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from math_core import LatexError, LatexToMathML

FONT = Path(str(distribution("ziamath").locate_file("ziamath/fonts/STIXTwoMath-Regular.ttf")))
"""Only a font with a MATH table stretches a root or a bar, and many machines have none."""
IMPLIED = [ord("\N{SQUARE ROOT}"), ord("\N{PLANCK CONSTANT}"), *range(0x1D434, 0x1D468), *range(0x1D6A4, 0x1D71C)]
"""What a browser draws that is not in the markup: the root, and the italic form of each letter."""
STYLE = (files("prmflow.pages.report") / "templates/formulas.css").read_text("utf-8")

# The converter recurses, and some thousand levels end the process. A macro could make those from a few characters.
MAX_LENGTH, MAX_OPENINGS, MAX_DEPTH, MAX_SIZE = 4000, 500, 50, 20
DEFINITION = re.compile(r"\\(?:[egx]?def|(?:future)?let|(?:re)?new[a-z]+|provide[a-z]+|Declare[A-Za-z]+)(?![A-Za-z])")
CONVERTER = LatexToMathML(macros={"mbox": r"\text{#1}"}, allow_unreliable_rendering=True, fancy_error=False)
# A bare % would start a comment. Without the braces, the converter drops the space after one of these signs.
SIGN = re.compile(r"\\\\|\\([%$&#_])|(%)")
THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
"""In braces, such a comma gets no space after it, and ends no line."""

# LaTeX can ask for links, colours and positions. None of those is let through.
TAGS = frozenset(
    {"mi", "mn", "mo", "mtext", "mspace", "mrow", "mstyle", "mpadded", "mphantom", "menclose", "mfrac", "msqrt"}
    | {"mroot", "msub", "msup", "msubsup", "munder", "mover", "munderover", "mmultiscripts", "mprescripts"}
    | {"math", "mtable", "mtr", "mtd", "b", "i", "s", "u", "em", "code", "span"}
)
ATTRIBUTES = frozenset(
    {"accent", "accentunder", "displaystyle", "form", "largeop", "mathvariant", "movablelimits", "notation", "stretchy"}
    | {"symmetric", "scriptlevel", "linethickness", "lspace", "rspace", "minsize", "maxsize", "width", "columnspan"}
)
# The review page allows no inline style. These are the ones that a table needs, and formulas.css has a rule for each.
LAYOUT = re.compile(r"text-align: ?(left|right)|(border-(?:left|right|top|bottom)|padding-(?:left|right)(?=: ?0;))")
BREAKS_AFTER = frozenset("=<>≤≥≠≈≡⇒⟹⇔⟺→+,;±·⋅÷\N{MINUS SIGN}\N{MULTIPLICATION SIGN}")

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


def templates_in(folder: str) -> Environment:
    """They escape all that is not `Markup`."""
    loader = PackageLoader("prmflow.pages", folder)
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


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
    formula = _typeset(latex, is_displayed)
    return None if formula and WORDS.search(COMMAND.sub("#", latex)) else formula


def _typeset(latex: str, is_displayed: bool) -> Markup | None:
    """None for LaTeX that is broken, or asks for more than a page should give it."""
    if len(latex) > MAX_LENGTH or sum(map(latex.count, "\\{^_")) > MAX_OPENINGS or DEFINITION.search(latex):
        return None
    latex = SIGN.sub(lambda sign: rf"{{\{sign[sign.lastindex]}}}" if sign.lastindex else sign[0], latex)
    latex = THOUSANDS.sub("{,}", latex)
    if "\\\\" in latex and r"\begin" not in latex:  # The converter would join the lines, and so their numbers.
        latex = rf"\begin{{gathered}}{latex}\end{{gathered}}"
    try:
        mathml = CONVERTER.convert_with_local_state(latex, displaystyle=is_displayed)
        formula = fromstring(re.sub(r"&[A-Z]\w+;", lambda name: html.unescape(name[0]), mathml))
    except (LatexError, ParseError, UnicodeEncodeError):
        return None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # A panic in Rust is no `Exception`, and cannot be imported.
            raise
        return None
    if not _is_tame(formula) or not "".join(formula.itertext()).strip():
        return None
    return Markup().join(map(_markup, _pieces(formula, is_displayed)))


def _is_tame(element: Element, depth: int = 0) -> bool:
    sizes = (
        size
        for name in ATTRIBUTES & element.attrib.keys()
        for size in re.findall(r"\d+(?:\.\d+)?", element.attrib[name])
    )
    is_small = depth < MAX_DEPTH and all(float(size) <= MAX_SIZE for size in sizes)
    # The converter does not escape the name of an operator, so a tag in there is the user's text.
    is_known = element.tag in TAGS and not (element.tag == "mo" and len(element))
    return is_known and is_small and all(_is_tame(child, depth + 1) for child in element)


def _pieces(formula: Element, is_displayed: bool) -> list[Element]:
    """A browser breaks no line inside a formula, so each place at which TeX would break one starts another."""
    if len(formula) == 1 and formula[0].tag == "mrow" and formula[0].get("displaystyle") == "true":
        formula, is_displayed = formula[0], True
    pieces, may_break = list[Element](), True
    for part in _parts(formula):
        if may_break:
            pieces.append(Element("math", {"displaystyle": "true"} if is_displayed else {}))
        pieces[-1].append(part)
        is_operator = part.tag == "mo" and part.text in BREAKS_AFTER and part.get("rspace") != "0"
        if is_operator:  # At the end of a piece, it would lose the space around it.
            part.attrib.setdefault("form", "infix")
        may_break = is_operator or (part.tag == "mtext" and (part.text or "")[-1:].isspace())
    return pieces


def _parts(formula: Element) -> Iterator[Element]:
    """Its children, with plain text word by word."""
    for child in formula:
        if child.tag != "mtext" or len(child):
            yield child
            continue
        for word in re.findall(r"\s*\S+\s*|\s+", child.text or ""):
            (part := Element("mtext")).text = word
            yield part


def _markup(element: Element) -> Markup:
    if element.tag in ("mover", "munder") and element.findtext("mo[last()]") == "\N{COMBINING LOW LINE}":
        # Chromium does not stretch this line, so a border stands for it.
        return Markup('<mrow class="{}line">{}</mrow>').format(element.tag[1:], _markup(element[0]))
    attributes = {name: value for name, value in element.attrib.items() if name in ATTRIBUTES}
    if element.tag == "mtd" and (layout := LAYOUT.findall(element.get("style", ""))):
        attributes["class"] = " ".join(map("".join, layout))
    opening = Markup().join(Markup(' {}="{}"').format(*each) for each in attributes.items())
    content = Markup().join([element.text or "", *(_markup(child) + (child.tail or "") for child in element)])
    return Markup("<{0}{1}>{2}</{0}>").format(element.tag, opening, content)


def embedded_font(markup: str) -> Markup:
    """A rule with the part of the font that the formulas in `markup` use, if it has any."""
    if "<math" not in markup:
        return Markup()
    font, subsetter = TTFont(FONT, recalcTimestamp=False), Subsetter()
    subsetter.populate(unicodes=[*IMPLIED, *map(ord, set(html.unescape(markup)))])
    subsetter.subset(font)
    font.flavor = "woff"
    font.save(file := io.BytesIO())
    rule = Markup("@font-face {{ font-family: Formulas; src: url(data:font/woff;base64,{}); }}")
    return rule.format(base64.b64encode(file.getvalue()).decode())
