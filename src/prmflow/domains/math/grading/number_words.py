"""Numbers in words."""

import re

SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: value for value, word in enumerate(SMALL.split())} | {
    word: 10 * n for n, word in enumerate(TENS.split(), 2)
}
PARTS = (
    "third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth fifteenth sixteenth "
    "seventeenth eighteenth nineteenth twentieth"
)
DENOMINATORS = {word: value for value, word in enumerate(PARTS.split(), 3)} | {
    "half": 2,
    "halve": 2,
    "quarter": 4,
    "hundredth": 100,
    "thousandth": 1000,
}
AT_START = r"(?:^|(?<=^negative )|(?<=^minus ))"
WHOLE = rf"(?:(?:{TENS.replace(' ', '|')})[ -])?(?:{'|'.join(NUMBER_WORDS)})"
WHOLE_NUMBER = re.compile(rf"(?ai){AT_START}{WHOLE}\b")
FRACTION = re.compile(
    rf"(?ai){AT_START}(?:(?P<whole>{WHOLE}|\d+)[ -]and[ -])?(?:(?P<top>{WHOLE}|\d+|an?)(?P<gap>[ -]))?"
    rf"(?P<part>{'|'.join(DENOMINATORS)})(?P<plural>s)?(?= |$)"
)


def in_digits(text: str) -> str:
    """Rewrites a number in words at the start of `text` in digits."""
    return WHOLE_NUMBER.sub(lambda words: str(_value(words[0])), FRACTION.sub(_fraction, text))


def _fraction(words: re.Match[str]) -> str:
    part, rest = words["part"].lower(), words.string[words.end() :]
    top = _value(words["top"] or "one")
    is_ordinal = (top != 1 and not words["plural"]) or (not words["top"] and part != "half")
    # "One fifth grader" is a child, and "three quarters" may be coins.
    is_plain = words["whole"] or words["gap"] == "-" or rest.startswith(" of ") or (not rest and part != "quarter")
    if is_ordinal or not is_plain:
        return words[0]
    whole = f"{_value(words['whole'])} " if words["whole"] else ""
    return f"{whole}{top}/{DENOMINATORS[part]}"


def _value(words: str) -> int:
    return int(words) if words.isdigit() else sum(NUMBER_WORDS.get(word, 1) for word in re.split("[ -]", words.lower()))
