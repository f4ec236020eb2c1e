"""Comparisons that need no algebra. They settle nearly every word problem in microseconds."""

import re

from prmflow.domains.math.grading.number_words import in_digits
from prmflow.domains.math.grading.options import named_option
from prmflow.domains.math.grading.quantities import quantity, stated_quantity

WORDS = re.compile(r"\(?([^\W\d_]{4}[^\d(){}^=+*/\\,<>|]*|yes|no|odd|red|[a-z])\)?", re.IGNORECASE)
ANY_WORDS = re.compile(r"\(?((?:[^\W\d_]|[ '-])+)\)?")
LETTER = re.compile(r"\(?[A-J]\)?")
CHOICE = re.compile(
    r"(?i:(?:option|choice) )?\(?([A-Za-z])(?:\)|[.:](?!\S)|$)(?!.*(?:\b(?:and|or)\b|,) ?\(?[A-J]\b)(?![-+^*/]).*"
)
CLOCK = re.compile(r"(?i)(?P<hour>\d{1,2})(?::(?P<minute>[0-5]\d))? ?(?:(?P<half>[ap])\.? ?m\.?|(?P<full>o'clock))?")
NAMED_TIMES = {"noon": "12 pm", "midnight": "12 am"}
NUMERAL = re.compile(
    r"(?P<sign>-?)[({]?(?P<digits>(?:\d|[A-F](?=[\dA-F]))[\dA-F]*(?:\.[\dA-F]+)?)[)}]?"
    r"(?: ?_ ?\{? ?\(?(?P<base>\w+)\)? ?\}?| \(?(?:in )?base[ -](?P<named>\w+)\)?)?"
)
BASE = re.compile(r"(?<![\w\\])\d[\dA-F]*\)?_\{?(\d+)")
DAY = re.compile(r" on \w+day$")


def compare_exactly(gold: str, answer: str) -> bool | None:
    """Compares two normalised answers. None leaves the question to algebra."""
    if not gold or not answer:
        return False
    if gold == answer:
        return True
    if (numerals := _compare_numerals(gold, answer)) is not None:
        return numerals
    expected = quantity(gold)
    if expected and (given := stated_quantity(answer)):
        return expected.equals(given)
    if not expected and not quantity(answer) and gold.replace(" ", "") == answer.replace(" ", ""):
        return True
    if (times := _compare_times(gold, answer)) is not None:
        return times
    if LETTER.fullmatch(gold) and (choice := CHOICE.fullmatch(answer)):
        return gold.strip("()") == choice[1].upper()
    if LETTER.fullmatch(gold) and (option := named_option(answer)):
        return gold.strip("()") == option
    if (WORDS.fullmatch(gold) or WORDS.fullmatch(answer)) and (words := _both_words(gold, answer)):
        return words[0] == words[1]
    return None


def _both_words(*answers: str) -> list[str] | None:
    """As products of letters, "east" and "seat" would be equal."""
    matches = [
        match for answer in answers if (match := ANY_WORDS.fullmatch(answer)) and not re.search(r"\b\w-|-\w\b", answer)
    ]
    words = [re.sub(r"^(?:the|an?) (?=\w\w)", "", match[1].casefold()).replace("-", " ") for match in matches]
    return words if len(words) == len(answers) else None


def _compare_numerals(gold: str, answer: str) -> bool | None:
    """Compares numbers of which one names its base. The other may leave that out, as the question gives it."""
    if all(written := [set(BASE.findall(each)) for each in (gold, answer)]) and written[0].isdisjoint(written[1]):
        return False
    numerals = [numeral for each in (gold, answer) if (numeral := NUMERAL.fullmatch(each))]
    bases = {in_digits(base) for each in numerals if (base := each["base"] or each["named"])}
    if len(numerals) < 2 or not bases:
        return None
    return len(bases) == len({each["sign"] + each["digits"].lstrip("0") for each in numerals}) == 1


def _compare_times(gold: str, answer: str) -> bool | None:
    """As ratios, 1:10 and 2:20 would be equal."""
    gold, answer = (DAY.sub("", NAMED_TIMES.get(each.lower(), each)) for each in (gold, answer))
    ours, theirs = CLOCK.fullmatch(gold), CLOCK.fullmatch(answer)
    if not (ours and theirs) or max(int(ours["hour"]), int(theirs["hour"])) > 24:
        return None
    if not any(time["half"] or time["full"] for time in (ours, theirs)):
        return gold.lstrip("0") == answer.lstrip("0")
    return int(ours["minute"] or 0) == int(theirs["minute"] or 0) and not _hours(ours).isdisjoint(_hours(theirs))


def _hours(time: re.Match[str]) -> set[int]:
    """A time with no a.m. or p.m. may be either."""
    hour = int(time["hour"])
    if time["half"]:
        return {hour % 12 + 12 if time["half"].lower() == "p" else hour % 12}
    return {hour % 24} if hour > 12 or hour == 0 else {hour % 12, hour % 12 + 12}
