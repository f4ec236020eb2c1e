"""Extracts the value from a sentence that holds other numbers too: `The least n such that S_n > 70 is 12`."""

import re

from prmflow.domains.math.grading.number_words import in_digits
from prmflow.domains.math.grading.quantities import CHANGES_VALUE, MAX_NUMBER_LENGTH, quantity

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
