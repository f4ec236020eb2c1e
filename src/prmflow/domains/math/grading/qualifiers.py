"""Strips an answer's qualifiers: a sentence around its value, a name before it, a unit or a quantifier after it.

Each of these may also be part of the value. So two answers are equal if they match stripped or as written.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from prmflow.domains.math.grading.notation import normalize
from prmflow.domains.math.grading.options import named_option
from prmflow.domains.math.grading.quantities import is_unit, unit_name
from prmflow.domains.math.grading.sentences import value_in_sentence

# With one argument that is a sum, `x(x - 1)` is a product.
NAMED = re.compile(
    r"(?P<name>[A-Za-z](?:_\{?\w+\}?)?'* ?[(\[]-?[\w .|]+[)\]]|\\?[A-Za-z]+(?:_\{?\w+\}?)? ?\([^(),=]+,[^()=]+\))"
    r" ?= ?(?P<value>[^=]+)"
)
NUMBER_SETS = {"integer": "Z", "whole": "Z", "real": "R", "natural": "N", "rational": "Q", "complex": "C"}
NUMBER_SET = rf"(?:{'|'.join(NUMBER_SETS)})s?(?: numbers?| values? of| constant)?|values? of|constant"
QUANTIFIER = re.compile(
    r"(?:(?P<mark>[,;] ?\(?| \()| )(?P<lead>(?:for(?: all| any| every| each| some| an?)?|where|with|\\forall) )?"
    rf"(?P<before>(?:positive |nonnegative |non-negative )?(?:{NUMBER_SET}) )?"
    r"(?P<letters>[A-Za-z](?:(?(lead)|(?(mark)|(?!))) ?, ?[A-Za-z]){0,3})"
    r"(?P<after> ?\\in ?(?:\\math[a-z]+)? ?\\?\{? ?[A-Z] ?\}?(?: ?\^\{?[+*]\}?)?"
    rf"| (?:is|are|being)(?: an?| any| some)?(?: arbitrary| positive)? (?:{NUMBER_SET})"
    r"|(?P<bound> ?(?:[<>]|\\[gln]eq?) ?-?\d+))? ?\)?$"
)
UNIT_LETTERS = "mgshlLNJWVAKCTFH\N{GREEK CAPITAL LETTER OMEGA}"
POWER = r"(?: ?\^\{?-?[123]\}?)?"
ONE_LETTER_UNIT = re.compile(
    rf"(?:(?<=[\w)}}]) |(?<=[\d)}}])(?=\{{[{UNIT_LETTERS}]\}}))(\{{)?(?P<unit>[{UNIT_LETTERS}])(?(1)\}})"
    rf"{POWER}(?:(?: ?(?:/|\\cdot) ?| )\{{?(?:[{UNIT_LETTERS}]|kg|cm|km|hr|min|sec|mol)\}}?{POWER}){{0,2}}"
    r"(?= ?,| and |$)"
)
WRITTEN_AS_UNIT = re.compile(
    rf"(?:\\(?:text\w*|mathrm|mbox)\s*\{{(?:\s|~|\\[, ])*|(?:\$|\\\)|10\^\{{?-?\d+\}}?) )[{UNIT_LETTERS}]\b"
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
    if (quantifier := QUANTIFIER.search(text)) and _applies_to(quantifier, text[: quantifier.start()]):
        text = text[: quantifier.start()].rstrip(" ,;")
        if extent := _range_of(quantifier):
            qualifiers["extent"] = extent
    if named := NAMED.fullmatch(text):
        text, qualifiers["name"] = named["value"], named["name"].replace(" ", "")
    if (unit := ONE_LETTER_UNIT.search(text)) and (is_number or WRITTEN_AS_UNIT.search(answer)):
        text, qualifiers["unit"] = ONE_LETTER_UNIT.sub("", text), unit_name(unit["unit"]) or unit["unit"]
    elif (unit := UNIT_IN_WORDS.search(text)) and is_unit(f" {unit['unit']}"):
        text = text[: unit.start()] + f" {unit['unit']}"
        if measure := unit_name(unit["unit"]):
            qualifiers["unit"] = measure
    elif not re.search("base|more|less|least|most|sin|cos|tan|log|abc|xyz", text):
        text = WORDS_IN_BRACKETS.sub("", text)
    return Stripped(text.strip(), qualifiers)


def _applies_to(quantifier: re.Match[str], value: str) -> bool:
    """In `a = 2, b \\in R`, what is said of b is a second part of the answer."""
    is_marked = quantifier["lead"] or (quantifier["after"] and not quantifier["bound"])
    if quantifier["bound"] and not re.match(r"for|\\forall", quantifier["lead"] or ""):
        return False
    letters = re.sub(r"\\[A-Za-z]+", "", value)
    return bool(is_marked) and any(letter in letters for letter in re.findall(r"\w", quantifier["letters"]))


def _range_of(quantifier: re.Match[str]) -> str:
    """The set that the variables range over, in a normal form."""
    if quantifier["bound"]:
        return re.sub(r"[ q]", "", quantifier["bound"])
    said = (quantifier["before"] or "") + (quantifier["after"] or "")
    names = [letter for word, letter in NUMBER_SETS.items() if word in said] or re.findall("[A-Z]", said)
    name = names[0] if names else ""
    return f"{name}+" if re.search(r"positive|\+", said) else name
