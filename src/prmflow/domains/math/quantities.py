"""A number, in digits or in words, with what surrounds it in an answer: a unit, a percent sign, or a sentence."""

import re
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: value for value, word in enumerate(SMALL.split())}
NUMBER_WORDS |= {word: 10 * tens for tens, word in enumerate(TENS.split(), 2)}
PARTS = (
    "third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth fifteenth sixteenth "
    "seventeenth eighteenth nineteenth twentieth"
)
DENOMINATORS = {word: value for value, word in enumerate(PARTS.split(), 3)}
DENOMINATORS |= {"half": 2, "halve": 2, "quarter": 4, "hundredth": 100, "thousandth": 1000}
SCALES = {"dozen": 12, "hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
WORD, SCALE = (rf"(?:{'|'.join(words)})\b" for words in (NUMBER_WORDS, SCALES))
WHOLE = rf"(?:{WORD}|a(?= {SCALE}))(?:[ -](?:{SCALE}(?:(?:(?<!hundred),| and) {WORD})?|{WORD})){{0,30}}"
DIGIT = "|".join(SMALL.split()[:10])
DECIMAL_IN_WORDS = re.compile(rf"(?ai)\b(?P<whole>{WHOLE})(?: point(?P<places>(?: (?:{DIGIT})\b)+))?")
FRACTION = re.compile(
    rf"(?ai)\b(?:(?P<whole>{WHOLE}|\d+)[ -]and[ -])?(?:(?P<top>{WHOLE}|\d+|an?)(?P<gap>[ -]))?"
    rf"(?P<part>{'|'.join(DENOMINATORS)})(?P<plural>s)?(?= |$)"
)

MAX_NUMBER_LENGTH = 200
ROUNDED_DIGITS = 6

DECIMAL = r"(?:[1-9]\d{0,2}(?:[, ]\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?|\.\d+"
NUMBER = re.compile(
    r"(?P<sign>[-+]|negative |minus )? ?(?:(?P<whole>\d+ (?:and )?|\d+(?=\\))?"
    r"(?:(?P<top>\d+) ?/ ?(?P<bottom>\d+)|\\frac\{(?P<over>-?\d+)\} ?\{(?P<under>\d+)\})"
    rf"|(?P<decimal>{DECIMAL}))(?:st|nd|rd|th)?(?P<rest>.*)",
    re.ASCII,
)
IN_BRACKETS = re.compile(r" ?[(\[] ?(?!a )([^()\[\]]+?)(?:(?<=m)[23])? ?[)\]]")
ASIDE = re.compile(r" \((?!or |\\)[^()]*\)$| (?:for|after|per) \d[\d.]* [a-z ]+$")
WORKING = re.compile(r"[a-zA-Z]|[a-zA-Z ]{4,}|(?:[\d\s+\-*/().]|(?<=\d),(?=\d{3})|\\times|\\div|\\cdot)+")
SENTENCE = re.compile(r"([A-Za-z][A-Za-z', ]*? )((?:-|negative )?\d.*)")
CHANGES_VALUE = re.compile(
    r"(?i)\b(?:or|not|no|plus|minus|over|than(?! [a-z]{2})|least|most|under|above|below|between"
    r"|squared|cubed|factorial|root|twice|thrice"
    r"|half|halves|(?:(?:and |(?<![a-z] ))first|third|fourth|fifth|sixth|seventh|eighth|ninth|tenth)s?$"
    rf"|sin|cos|tan|log|ln|abc|xyz|[ap]\.?m|o'clock|{'|'.join([*NUMBER_WORDS, *SCALES])})\b"
)
UNITS = {
    "mm": "millimet(?:er|re)s?",
    "cm": "centimet(?:er|re)s?",
    "m": "met(?:er|re)s?",
    "km": "kilomet(?:er|re)s?",
    "in": "inch(?:es)?",
    "ft": "foot|feet",
    "yd": "yards?",
    "mi": "miles?",
    "g": "grams?",
    "kg": "kilograms?",
    "oz": "ounces?",
    "lb": "lbs|pounds?",
    "ml": "millilit(?:er|re)s?",
    "l": "lit(?:er|re)s?",
    "s": "secs?|seconds?",
    "min": "mins|minutes?",
    "h": "hrs?|hours?",
}
SHORT_UNITS = {*UNITS, "hr", "mg", "sq", "cu", "kw", "hz", "kj", "of", "to", "on", "at", "is"}
OHM, MICRO = "\N{GREEK CAPITAL LETTER OMEGA}", "\N{GREEK SMALL LETTER MU}"
UNIT_NAMES = UNITS | {
    OHM: "ohms?",
    "V": "volts?",
    "A": "amps?|amperes?",
    "W": "watts?",
    "J": "joules?",
    "N": "newtons?",
    "Hz": "hertz",
    "Pa": "pascals?",
    "K": "kelvins?",
    "C": "celsius|coulombs?",
    "F": "fahrenheit|farads?",
}
UNIT_SYMBOL = (
    rf"(?:(?:[kMm] ?)?(?:{OHM}|\\Omega)|\\AA|Å|h|dB|AU|Nm|Ns|[kMGT][Bb]"
    rf"|(?!pm)(?:[GMkdcmnp]|(?:{MICRO}|\\mu) ?)?(?:Pa|Hz|eV|[WA]h|Wb|mol|cal|[mgslLNJWVAKCTFH]))\b"
)


class Quantity(NamedTuple):
    value: Fraction
    tolerance: Fraction
    """How far off it may be for being rounded."""
    is_percent: bool
    measure: str | None
    """Its unit, if that is a known one."""

    def equals(self, other: "Quantity") -> bool:
        """With a percent sign on one side only, 40% is both 40 and 0.4: data sets write it both ways."""
        if self.measure and other.measure and self.measure != other.measure:
            return False
        if self.is_percent != other.is_percent:
            share, plain = (self, other) if self.is_percent else (other, self)
            if abs(share.value / 100 - plain.value) <= max(share.tolerance / 100, plain.tolerance):
                return True
        return abs(self.value - other.value) <= max(self.tolerance, other.tolerance)


@lru_cache(maxsize=4096)
def stated_quantity(text: str) -> Quantity | None:
    """Also from a short sentence with one number in it, or from a sum that is worked out: `3 + 4 = 7 apples`."""
    if len(text) > MAX_NUMBER_LENGTH:
        return None
    if found := quantity(text):
        return found
    if re.search(r"[a-z]{3}", text) and (found := quantity(ASIDE.sub("", text))):
        return found
    *working, result = map(str.strip, text.split("="))
    if working:
        return quantity(result) if all(map(WORKING.fullmatch, working)) else None
    sentence = SENTENCE.fullmatch(text)
    if sentence is None or CHANGES_VALUE.search(sentence[1]) or re.search("n't|than", sentence[1]):
        return None
    return quantity(sentence[2]) if re.search(r"[A-Za-z]{3}|\bis |^an? $", sentence[1]) else None


@lru_cache(maxsize=4096)
def quantity(text: str) -> Quantity | None:
    """None unless the normalised `text` is one number, with at most a unit."""
    if len(text) > MAX_NUMBER_LENGTH:
        return None
    if (match := NUMBER.fullmatch(in_digits(text))) is None or (value := _value(match)) is None:
        return None
    tolerance, rest = _rounding(match["decimal"] or "", value), match["rest"]
    if (aside := IN_BRACKETS.fullmatch(rest)) and (aside[1] == "%" or is_unit(f" {aside[1]}")):
        rest = f" {aside[1]}"
    while rest.split() and (scale := SCALES.get(rest.split()[0].lower())):
        value, tolerance, rest = value * scale, tolerance * scale, rest.lstrip().partition(" ")[2]
        rest = rest and f" {rest}"
    is_percent = rest.lstrip().startswith("%")
    if not is_unit(rest := rest.lstrip().removeprefix("%") if is_percent else rest):
        return None
    return Quantity(value, tolerance, is_percent, unit_name(rest.strip()) if rest else None)


def _value(match: re.Match[str]) -> Fraction | None:
    if match["decimal"]:
        value = Fraction(re.sub("[, ]", "", match["decimal"]))
    elif denominator := int(match["bottom"] or match["under"]):
        whole = int((match["whole"] or "0").split()[0])
        if whole and (match["over"] or "").startswith("-"):
            return None
        value = whole + Fraction(int(match["top"] or match["over"]), denominator)
    else:
        return None
    return value if match["sign"] in (None, "+") else -value


def _rounding(decimal: str, value: Fraction) -> Fraction:
    """How far off a long decimal may be: 0.6666666667 stands for 2/3, while 0.3 does not stand for 1/3."""
    decimals = re.search(r"\.(\d+)$", decimal)
    if decimals is None or len(decimals[1].rstrip("0")) < ROUNDED_DIGITS:
        return Fraction(0)
    last_place = Fraction(1, 10 ** len(decimals[1]))
    if abs(value) < last_place * 10 ** (ROUNDED_DIGITS - 1):
        return Fraction(0)
    return max(last_place * Fraction(999, 1000), abs(value) / 10**12)


def is_unit(rest: str) -> bool:
    """Words after a number are its unit, unless they change its value. A letter or two may be variables instead."""
    if not rest:
        return True
    if not re.fullmatch(r"(?:[^\W\d_]|[ /.'-]|\^\{?[23]\}?)+", rest) or CHANGES_VALUE.search(rest):
        return False
    first = re.match(r" ?([^\W\d_]*)", rest)
    word = first[1].lower() if first else ""
    if re.match(r" \w \w\b(?! )", rest):  # The m of `1/2 m v^2` is a mass.
        return False
    if len(word) == 1:
        return (word in SHORT_UNITS and rest.startswith(" ")) or rest.startswith(" a ")
    return len(word) > 2 or word in SHORT_UNITS


@lru_cache(maxsize=4096)
def unit_name(unit: str) -> str | None:
    """One spelling for each unit that is known."""
    unit = unit.removeprefix("degrees ")
    for name, spelt in UNIT_NAMES.items():
        if re.fullmatch(f"{name}|{spelt}", unit.lower()):
            return name
    is_symbol = re.fullmatch(UNIT_SYMBOL, unit)
    return unit.replace(r"\Omega", OHM).replace(r"\mu", MICRO).replace(" ", "") if is_symbol else None


def in_digits(text: str) -> str:
    """Rewrites the numbers that `text` has in words."""
    return DECIMAL_IN_WORDS.sub(_decimal, FRACTION.sub(_fraction, text))


def _decimal(words: re.Match[str]) -> str:
    if (whole := _value_of_words(words["whole"])) is None:
        return words[0]
    places = "".join(str(_value_of_words(word)) for word in (words["places"] or "").split())
    return f"{whole}.{places}" if places else str(whole)


def _fraction(words: re.Match[str]) -> str:
    part, rest = words["part"].lower(), words.string[words.end() :]
    whole, top = _value_of_words(words["whole"] or "zero"), _value_of_words(words["top"] or "one")
    is_ordinal = (top != 1 and not words["plural"]) or (not words["top"] and part != "half")
    # "One fifth grader" is a child, and "three quarters" may be coins.
    is_plain = words["whole"] or words["gap"] == "-" or rest.startswith(" of ") or (not rest and part != "quarter")
    if is_ordinal or not is_plain or None in (whole, top):
        return words[0]
    return f"{whole or ''} {top}/{DENOMINATORS[part]}".lstrip()


def _value_of_words(words: str) -> int | None:
    """None if the words are several numbers, as in "one hundred and two hundred"."""
    if words.isdigit():
        return int(words)
    terms: list[tuple[int, int]] = []  # Each with the limit below which the next must stay.
    for word in re.findall(r"\b(?!and)\w+", words.lower()):
        if limit := SCALES.get(word):
            value = 0
            while terms and terms[-1][1] < limit:
                value += terms.pop()[0] * limit
        else:
            value = NUMBER_WORDS.get(word, 1)
            limit = 10 if value >= 20 else 0
        if terms and not 0 < value < terms[-1][1]:
            return None
        terms.append((value, limit))
    return sum(value for value, _ in terms)
