"""Whether two answers are equal: exactly where that decides it, value by value in a list, and else symbolically.

An answer may have qualifiers: a sentence around its value, its name, its unit or a quantifier. Each of these may also
be part of the value. So two answers are equal if they match stripped or as written.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from prmflow.domains.math.answers import listed_values, named_option, normalize, without_option
from prmflow.domains.math.quantities import (
    CHANGES_VALUE,
    MAX_NUMBER_LENGTH,
    MICRO,
    OHM,
    UNIT_SYMBOL,
    in_digits,
    is_unit,
    quantity,
    stated_quantity,
    unit_name,
)
from prmflow.domains.math.symbolic import compare_symbolically, differ_numerically

MAX_COMPARED_LENGTH, MAX_VALUES = 2000, 100
"""Beyond these limits, answers are equal only as identical strings."""
LETTER = re.compile(r"\(?[A-J]\)?")
RELATION = re.compile(r"[<>]|\\[gln]eq?\b|\\in\b")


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


WORDS = re.compile(r"\(?([^\W\d_]{4}[^\d(){}^=+*/\\,<>|]*|yes|no|odd|red|[a-z])\)?", re.IGNORECASE)
ANY_WORDS = re.compile(r"\(?((?:[^\W\d_]|[ '-])+)\)?")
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
    values = expected.value, given.value
    return None if values == (normalize(gold), normalize(answer)) else values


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


VERB = re.compile(
    r" (?:is|are|was|were|equals|(?:will|would|must) be|has|have|needs|gets|costs|takes)"
    r"(?: equal to| exactly| therefore| thus| then)?:? (?=[-\d(\[\\]|\.\d|[A-Za-z] ?[=^+/<>-])"
)
OPENING_WORD = re.compile(r"[A-Za-z]{2,},? |A [a-z]{2}")
DOUBT = re.compile(r"(?i)\b(?:(?:can)?not|never|false|wrong|maybe|perhaps|unless|whether|neither)\b|n't")
RELATIVE_CLAUSE = re.compile(r"\b(?:that|which|who|whose)\b")
NEXT_CLAUSE = re.compile(r"[,;]? (?:and|or|while|whereas|but) |[,;] (?=[A-Za-z]{2})")
CONDITION = re.compile(r",? (?:(?:attained|achieved|reached) )?(?:when|if|at|where)\b")

NUMBER = re.compile(r"(?<!\S)((?:-|negative )?(?:(?:\d+ ?)?\\frac\{\d+\}\{\d+\}|(?:\d+ )?\d+/\d+|\d+(?:[,.]\d+)*))")
PROSE = re.compile(r"(?:[A-Za-z ,'%]|(?<! )[-/](?=[a-z]))*")
PASSIVE = re.compile(r"\S+(?: [a-z]+)+ (?:is|are|was|were|will|can) ")
DETERMINER = r"(?:the|all|these|those|his|her|their|its|each|every|first|last|next|day|week|month|year) "
PREPOSITION = r"(?:in|on|at|for|with|after|over|during|within|per|among|across|into|(?<!total )(?<!out )of) "
# What stands before a number that the question gave, though "a profit of 5" is a result.
GIVEN = re.compile(rf"(?i)\b(?:{PREPOSITION}|{DETERMINER})(?:{DETERMINER})*$")
RESULT_OF = re.compile(r"\ban?(?: \w+){1,2} of $")
OPENING_CLAUSE = re.compile(
    rf"(?:If|When|Since|Given|After \w+ing) [^,]*|(?:(?i:{PREPOSITION})|(?:To \w+|From|By|Out of|\w+ing) )"
    rf"(?:{DETERMINER})*"
)
PURPOSE = re.compile(rf" to [a-z]+ (?:{DETERMINER})*$")
# What follows a number that is only part of a value ("1 in 6", "20% of 50"), of the subject, or of a purchase.
PART_OF_MORE = re.compile(
    r"%? (?:of|over|in(?! \S+ (?:second|minute|hour|day|week|month|year))) (?:the |every )?\d"
    r"|.*\d.* (?:is|was) |.* (?:for|at) [\d.,]+$"
)


def value_in_sentence(text: str) -> tuple[str, str] | None:
    """What a normalised sentence is about, and the value that it gives."""
    if OPENING_WORD.match(text):
        return _only_result(text) or _predicate(text)
    return _only_result(text) if PASSIVE.match(text) else None


def _only_result(text: str) -> tuple[str, str] | None:
    """The one number that is no circumstance: in `In 6 days the hens lay 72 eggs`, the 6 only says when."""
    if len(text) > MAX_NUMBER_LENGTH or DOUBT.search(text):
        return None
    parts = NUMBER.split(in_digits(text))
    # One number in digits needs no choosing, and is left to `stated_quantity`.
    if (len(parts) <= 3 and "".join(parts) == text) or not all(map(PROSE.fullmatch, parts[::2])):
        return None
    if (at := _place_of_result(parts)) is None:
        return None
    (number, after), rest = parts[at : at + 2], "".join(parts[:at] + parts[at + 2 :])
    is_pronoun = number == "1" and not re.search(r"\b1\b", text)  # The red one.
    if is_pronoun or "than" in rest or CHANGES_VALUE.search(rest.removeprefix("Over ")):
        return None
    unit = GIVEN.sub("", PURPOSE.sub("", after)).rstrip(" ,")
    return (rest.casefold(), number + unit) if quantity(number + unit) else None


def _place_of_result(parts: list[str]) -> int | None:
    """`parts` are a sentence's words and numbers in turn. None unless all numbers but one are circumstances."""
    results: list[int] = []
    opens = OPENING_CLAUSE.fullmatch(parts[0])
    for at in range(1, len(parts), 2):
        before = parts[at - 1]
        in_clause = PURPOSE.search(before) if results else at == 1 and opens
        is_result = not in_clause and (not GIVEN.search(before) or RESULT_OF.search(before))
        # `2 hours 30 minutes` is one value, and `5 pens and the 3 books` are two.
        runs_on = is_result and len(before.split()) < 2 and not (opens and "," in before)
        if at > 1 and (runs_on or " and " in before):
            return None
        if is_result:
            results.append(at)
    if not results and len(parts) == 5 and re.search(r"\w \w+ in $", parts[2]):  # The 3 painters finish in 8 hours.
        return 3
    return results[0] if len(results) == 1 and not PART_OF_MORE.match("".join(parts[results[0] + 1 :])) else None


def _predicate(text: str) -> tuple[str, str] | None:
    """The subject, and what it is said to be. Clauses side by side give a list of values."""
    subject, *said = VERB.split(text)
    if not said or DOUBT.search(RELATIVE_CLAUSE.split(subject)[0]):
        return None
    values = [CONDITION.split(said.pop())[0]]
    for earlier in reversed(said):
        if earlier.endswith(","):  # `The chance of a six, given that the sum is 7, is 1/3`
            break
        if CONDITION.search(earlier):  # In `the least is 3 when x is 2`, either may be meant.
            return None
        value, *rest = NEXT_CLAUSE.split(earlier)
        if not rest:
            break
        values.insert(0, value)
    return subject.casefold(), ", ".join(values)
