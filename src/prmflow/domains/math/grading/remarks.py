"""What an answer may say besides its value: a sentence around it, a name before it, a unit or a quantifier after it.

Each of these may also be part of the value. So two answers are the same if they are so bare, or as they stand.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from prmflow.domains.math.grading.notation import tidy
from prmflow.domains.math.grading.options import named_option
from prmflow.domains.math.grading.quantities import is_unit, measure_of
from prmflow.domains.math.grading.sentences import stated_value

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


class Bare(NamedTuple):
    value: str
    remarks: dict[str, str]
    """What was taken off, by its kind."""


def bare_values(gold: str, answer: str) -> tuple[str, str] | None:
    """None if neither has a remark, or if their remarks contradict each other."""
    ours = _bare(gold, False)
    # The s of `\sqrt{2} s` may be a side. In an answer to be compared with a number, it can only be seconds.
    theirs = _bare(answer, not VARIABLE.search(ours.value))
    if any(theirs.remarks.get(kind, remark) != remark for kind, remark in ours.remarks.items()):
        return None
    if ("name" in ours.remarks or "name" in theirs.remarks) and "=" in ours.value + theirs.value:
        return None
    return None if (ours.value, theirs.value) == (tidy(gold), tidy(answer)) else (ours.value, theirs.value)


@lru_cache(maxsize=4096)
def _bare(answer: str, is_number: bool) -> Bare:
    # As they stand, three quarters are coins.
    text, remarks = re.sub(r"^(\w+) (quarters?)$", r"\1-\2", tidy(answer)), {}
    if named_option(text):
        text = text.rpartition(" (")[0]
    if sentence := stated_value(text):
        remarks["subject"], text = sentence
    if (quantifier := QUANTIFIER.search(text)) and _is_about(quantifier, text[: quantifier.start()]):
        text = text[: quantifier.start()].rstrip(" ,;")
        if extent := _extent(quantifier):
            remarks["extent"] = extent
    if named := NAMED.fullmatch(text):
        text, remarks["name"] = named["value"], named["name"].replace(" ", "")
    if (unit := ONE_LETTER_UNIT.search(text)) and (is_number or WRITTEN_AS_UNIT.search(answer)):
        text, remarks["unit"] = ONE_LETTER_UNIT.sub("", text), measure_of(unit["unit"]) or unit["unit"]
    elif (unit := UNIT_IN_WORDS.search(text)) and is_unit(f" {unit['unit']}"):
        text = text[: unit.start()] + f" {unit['unit']}"
        if measure := measure_of(unit["unit"]):
            remarks["unit"] = measure
    elif not re.search("base|more|less|least|most|sin|cos|tan|log|abc|xyz", text):
        text = WORDS_IN_BRACKETS.sub("", text)
    return Bare(text.strip(), remarks)


def _is_about(quantifier: re.Match[str], value: str) -> bool:
    """In `a = 2, b \\in R`, what is said of b is a second part of the answer."""
    is_marked = quantifier["lead"] or (quantifier["after"] and not quantifier["bound"])
    if quantifier["bound"] and not re.match(r"for|\\forall", quantifier["lead"] or ""):
        return False
    letters = re.sub(r"\\[A-Za-z]+", "", value)
    return bool(is_marked) and any(letter in letters for letter in re.findall(r"\w", quantifier["letters"]))


def _extent(quantifier: re.Match[str]) -> str:
    """What the letters range over, in one spelling."""
    if quantifier["bound"]:
        return re.sub(r"[ q]", "", quantifier["bound"])
    said = (quantifier["before"] or "") + (quantifier["after"] or "")
    names = [letter for word, letter in NUMBER_SETS.items() if word in said] or re.findall("[A-Z]", said)
    return "".join(names[:1]) + "+" * bool(re.search(r"positive|\+", said))
