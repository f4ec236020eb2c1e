"""Strips an answer's qualifiers: a sentence around its value, its name, its unit or a quantifier.

Each of these may also be part of the value. So two answers are equal if they match stripped or as written.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from prmflow.domains.math.grading.notation import normalize
from prmflow.domains.math.grading.options import named_option
from prmflow.domains.math.grading.quantities import MICRO, OHM, UNIT_SYMBOL, is_unit, quantity, unit_name
from prmflow.domains.math.grading.sentences import value_in_sentence

# With one argument that is a sum, `x(x - 1)` is a product.
NAMED = re.compile(
    r"(?P<name>[A-Za-z](?:_\{?\w+\}?)?'* ?[(\[]-?[\w .|]+[)\]]|\\?[A-Za-z]+(?:_\{?\w+\}?)? ?\([^(),=]+,[^()=]+\))"
    r" ?= ?(?P<value>[^=]+)"
)
NUMBER_SETS = {"integer": "Z", "whole": "Z", "real": "R", "natural": "N", "rational": "Q", "complex": "C"}
NUMBER_SET = rf"(?:{'|'.join(NUMBER_SETS)})s?(?: numbers?| values? of| constant)?|values? of|constant"
RANGE = (
    r"(?:\\math[a-z]+)? ?\\?\{? ?[A-Z] ?\}?"
    r"(?P<part>(?: ?[_^](?:\{[^{}]*\}|[+*0]))?(?: ?(?:\\setminus|-) ?\\\{[^{}]*\\\})?)"
    r"|(?P<interval>[(\[][^()\[\]]+[)\]])"
)
QUANTIFIER = (
    r"(?P<lead>(?:[Ff]or(?: all| any| every| each| some| an?)?|where|with|\\forall|\\exists) )?"
    rf"(?P<before>(?:positive |nonnegative |non-negative )?(?:{NUMBER_SET}) )?"
    r"(?P<letters>[A-Za-z](?:(?(lead)|(?(mark)|(?!))) ?, ?[A-Za-z]){0,3})"
    rf"(?P<after> ?(?:\\in|in\b) ?(?:{RANGE})"
    rf"| (?:is|are|being)(?: an?| any| some)?(?: arbitrary| positive)? (?:{NUMBER_SET})"
    r"|(?P<bound> ?(?:[<>]|\\[gln]eq?) ?-?\d+))? ?\)?"
)
QUANTIFIER_AFTER = re.compile(rf"(?:(?P<mark>[,;] ?\(?| \()| ){QUANTIFIER}$")
QUANTIFIER_BEFORE = re.compile(
    rf"(?P<mark>\(? ?)(?=[Ff]or |\\forall|\\exists){QUANTIFIER}[,:.]? ?(?:we have |such that )?"
    r"(?=[A-Za-z](?![A-Za-z,]| ?\\in\b).*(?:[=<>]|\\[gl]eq?\b))"
)
POWER = r"(?: ?\^\{?-?[123]\}?)?"
# With only spaces between its letters, `m g` is a weight.
UNIT_IN_SYMBOLS = re.compile(
    rf"(?<=[\w)}}])(?: |(?=\\Omega|\\mu|\\AA|[{OHM}{MICRO}])| ?(?P<ratio>\\frac\{{ ))(?P<unit>{UNIT_SYMBOL}){POWER}"
    rf"(?:(?: ?(?:/ ?\(?|\\cdot|\\times|\}}\{{) ?| (?!g$))(?:{UNIT_SYMBOL}|hr|min|sec){POWER}(?: ?\))?){{0,3}}"
    r"(?(ratio) ?\})(?= ?,| and |$)"
)
WRITTEN_AS_UNIT = re.compile(
    rf"(?:\\(?:text\w*|mathrm|mbox)\s*\{{(?:\s|~|\\[, ])*|(?:\$|\\\)|10\^\{{?-?\d+\}}?) |\\[, ](?=\\mu)){UNIT_SYMBOL}"
    rf"|[\d{{}},~] ?\\Omega(?!\^)|[{OHM}\N{{OHM SIGN}}]"
)
UNIT_IN_WORDS = re.compile(r" (\()?(?P<unit>[a-z]{2,})(?(1)\))$")
WORDS_IN_BRACKETS = re.compile(r"(?<=[\d}]) \((?!or |not |and )[A-Za-z]{3}[A-Za-z .'/-]*\)$")
VARIABLE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]+(?![A-Za-z]| ?=)")


class Stripped(NamedTuple):
    value: str
    qualifiers: dict[str, str]
    """What was stripped, by its kind."""


def without_qualifiers(gold: str, answer: str) -> tuple[str, str] | None:
    """None if neither has a qualifier, or if their qualifiers contradict each other."""
    expected = _strip(gold, False)
    # The s of `\sqrt{2} s` may be a side. In an answer to be compared with a number, it can only be seconds.
    given = _strip(answer, not VARIABLE.search(expected.value))
    if any(given.qualifiers.get(kind, qualifier) != qualifier for kind, qualifier in expected.qualifiers.items()):
        return None
    if ("name" in expected.qualifiers or "name" in given.qualifiers) and "=" in expected.value + given.value:
        return None
    return (
        None if (expected.value, given.value) == (normalize(gold), normalize(answer)) else (expected.value, given.value)
    )


@lru_cache(maxsize=4096)
def _strip(answer: str, is_number: bool) -> Stripped:
    # Without the hyphen, "three quarters" would be read as coins.
    text, qualifiers = re.sub(r"^(\w+) (quarters?)$", r"\1-\2", normalize(answer)), {}
    if named_option(text):
        text = text.rpartition(" (")[0]
    if sentence := value_in_sentence(text):
        qualifiers["subject"], text = sentence
    quantifier = QUANTIFIER_BEFORE.match(text) or QUANTIFIER_AFTER.search(text)
    if quantifier and _applies_to(quantifier, value := text[: quantifier.start()] + text[quantifier.end() :]):
        text = value.rstrip(" ,;")
        if extent := _range_of(quantifier):
            qualifiers["extent"] = extent
    if named := NAMED.fullmatch(text):
        text, qualifiers["name"] = named["value"], named["name"].replace(" ", "")
    if (unit := UNIT_IN_SYMBOLS.search(text)) and (is_number or WRITTEN_AS_UNIT.search(answer)):
        text, qualifiers["unit"] = UNIT_IN_SYMBOLS.sub("", text), unit_name(unit["unit"]) or unit["unit"]
    elif (unit := UNIT_IN_WORDS.search(text)) and is_unit(f" {unit['unit']}"):
        text = text[: unit.start()] + f" {unit['unit']}"
        if measure := unit_name(unit["unit"]):
            qualifiers["unit"] = measure
    elif not re.search("base|more|less|least|most|sin|cos|tan|log|abc|xyz", text):
        text = WORDS_IN_BRACKETS.sub("", text)
    if (number := quantity(text)) and number.measure:
        qualifiers["unit"] = number.measure
    return Stripped(text.strip(), qualifiers)


def _applies_to(quantifier: re.Match[str], value: str) -> bool:
    """In `a = 2, b \\in R`, what is said of b is a second part of the answer."""
    lead = (quantifier["lead"] or "").lower()
    is_marked = lead or (quantifier["after"] and not quantifier["bound"])
    if not is_marked or (quantifier["bound"] and "for" not in lead):
        return False
    letters, value = set(re.findall(r"\w", quantifier["letters"])), re.sub(r"\\[A-Za-z]+", "", value)
    # `f(x) = x for some x` says less than `f(x) = x`.
    if re.search("some|exists", lead) and letters.intersection(value.rpartition("=")[0]):
        return False
    return not letters.isdisjoint(value)


def _range_of(quantifier: re.Match[str]) -> str:
    """The set that the variables range over, in a normal form."""
    if limits := quantifier["bound"] or quantifier["interval"]:
        return re.sub(r"[ q]", "", limits)
    said = (quantifier["before"] or "") + (quantifier["after"] or "")
    names = [letter for word, letter in NUMBER_SETS.items() if word in said] or re.findall("[A-Z]", said)
    part = "+" if "positive" in said else re.sub(r"[ _^{}]", "", quantifier["part"] or "").replace(">0", "+")
    return (names[0] if names else "") + part
