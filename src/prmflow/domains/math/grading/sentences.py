"""Extracts the value from a sentence that holds other numbers too: `The least n such that S_n > 70 is 12`."""

import re

VERB = re.compile(
    r" (?:is|are|was|were|equals|(?:will|would|must) be|has|have|needs|gets|costs|takes)"
    r"(?: equal to| exactly| therefore| thus| then)?:? (?=[-\d(\[\\]|\.\d|[A-Za-z] ?[=^+/<>-])"
)
OPENING_WORD = re.compile(r"[A-Za-z]{2,},? |A [a-z]{2}")
DOUBT = re.compile(r"(?i)\b(?:not|never|false|wrong|maybe|perhaps|unless|whether|neither)\b|n't")
RELATIVE_CLAUSE = re.compile(r"\b(?:that|which|who|whose)\b")
NEXT_CLAUSE = re.compile(r"[,;]? (?:and|or|while|whereas|but) |[,;] (?=[A-Za-z]{2})")
CONDITION = re.compile(r",? (?:(?:attained|achieved|reached) )?(?:when|if|at|where)\b")


def value_in_sentence(text: str) -> tuple[str, str] | None:
    """The subject of a normalised sentence, and what it is said to be. Clauses side by side give a list of values."""
    if not OPENING_WORD.match(text):
        return None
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
