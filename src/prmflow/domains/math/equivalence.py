"""Answer equivalence: by exact comparison where that decides it, value by value in a list, and else symbolically."""

import re
from functools import lru_cache

from prmflow.domains.math.answers import listed_values, named_option, normalize, without_option
from prmflow.domains.math.qualifiers import without_qualifiers
from prmflow.domains.math.quantities import in_digits, quantity, stated_quantity
from prmflow.domains.math.symbolic import compare_symbolically, differ_numerically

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

MAX_COMPARED_LENGTH, MAX_VALUES = 2000, 100
"""Beyond these limits, answers are equal only as identical strings."""
RELATION = re.compile(r"[<>]|\\[gln]eq?\b|\\in\b")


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


def compare(gold: str, answer: str) -> bool | None:
    """Whether `answer` equals `gold`, or None if the comparison timed out."""
    if max(len(gold), len(answer)) > MAX_COMPARED_LENGTH:
        return gold == answer
    if gold.isdecimal() and answer.isdecimal() and (gold + answer).isascii():  # The common case: two integers.
        return gold.lstrip("0") == answer.lstrip("0")
    if not LETTER.fullmatch(normalize(gold)):
        gold, answer = without_option(gold), without_option(answer)
    ours, theirs = normalize(gold), normalize(answer)
    if compare_exactly(ours, theirs):
        return True
    if values := without_qualifiers(gold, answer):
        verdict = _compare(*values)
        return verdict or _compare(ours, theirs) or verdict  # Keeps None if the stripped values timed out.
    return _compare(ours, theirs)


def _compare(gold: str, answer: str) -> bool | None:
    if (verdict := compare_exactly(gold, answer)) is not None:
        return verdict
    # `1,250` is one number, unless the other side lists several.
    given = [answer] if stated_quantity(answer) else listed_values(answer)
    expected = [gold] if stated_quantity(gold) and not (len(given) > 1 and "," in gold) else listed_values(gold)
    # `x < 1 or x > 2` is one set, and `1, 2` may be the pair (1, 2).
    is_tuple = any(len(values) == 1 and re.fullmatch(r"\(.*,.*\)", values[0]) for values in (expected, given))
    if is_tuple or RELATION.search(gold + answer):
        return compare_symbolically(gold, answer)
    if len(expected) == 1 and 1 < len(set(given)) == len(given) <= MAX_VALUES:  # `1/2, or 0.5` says one thing twice.
        expected *= len(given)
    return _same_values(expected, given)


def vote_together(a: str, b: str) -> bool:
    """Whether two answers count as one in a majority vote."""
    if max(len(a), len(b)) > MAX_COMPARED_LENGTH:
        return a == b
    if (our_ratio := _exact_ratio(a)) and (their_ratio := _exact_ratio(b)):
        return our_ratio == their_ratio
    a, b = without_option(a), without_option(b)
    ours, theirs = normalize(a), normalize(b)
    if (our_number := stated_quantity(ours)) and (their_number := stated_quantity(theirs)):
        return our_number.equals(their_number)
    needs_algebra = "%" not in ours + theirs and compare_exactly(ours, theirs) is None
    if needs_algebra and not without_qualifiers(a, b) and differ_numerically(_listed(ours), _listed(theirs)):
        return False
    # The grader is not symmetric, so both directions must agree.
    return bool(compare(a, b) and compare(b, a))


@lru_cache(maxsize=4096)
def _exact_ratio(answer: str) -> tuple[int, int] | None:
    """The value of an exact number with no unit. It is a fast path, since a vote compares every pair of answers."""
    number = stated_quantity(normalize(answer))
    if number is None or number.tolerance or number.is_percent or number.measure:
        return None
    return number.value.as_integer_ratio()


@lru_cache(maxsize=4096)
def _listed(answer: str) -> str:
    return ", ".join(listed_values(answer))


def _same_values(expected: list[str], given: list[str]) -> bool | None:
    """Each value once, in any order. Part of an answer is not the answer."""
    if len(expected) != len(given) or not 0 < len(given) <= MAX_VALUES:
        return False
    left = list(given)
    for value in expected:
        verdicts = []
        for other in sorted(left, key=lambda other: not compare_exactly(value, other)):
            verdict = compare_exactly(value, other)
            verdicts.append(compare_symbolically(value, other) if verdict is None else verdict)
            if verdicts[-1] is not False:
                left.remove(other)
                break
        if not verdicts[-1]:
            return verdicts[-1]
    return True
