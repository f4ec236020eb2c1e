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
SCALES = {"dozen": 12, "hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
WORD, SCALE = (rf"(?:{'|'.join(words)})\b" for words in (NUMBER_WORDS, SCALES))
WHOLE = rf"(?:{WORD}|a(?= {SCALE}))(?:[ -](?:{SCALE}(?:(?:(?<!hundred),| and) {WORD})?|{WORD})){{0,30}}"
DIGIT = "|".join(SMALL.split()[:10])
DECIMAL = re.compile(rf"(?ai)\b(?P<whole>{WHOLE})(?: point(?P<places>(?: (?:{DIGIT})\b)+))?")
FRACTION = re.compile(
    rf"(?ai)\b(?:(?P<whole>{WHOLE}|\d+)[ -]and[ -])?(?:(?P<top>{WHOLE}|\d+|an?)(?P<gap>[ -]))?"
    rf"(?P<part>{'|'.join(DENOMINATORS)})(?P<plural>s)?(?= |$)"
)


def in_digits(text: str) -> str:
    """Rewrites the numbers that `text` has in words."""
    return DECIMAL.sub(_decimal, FRACTION.sub(_fraction, text))


def _decimal(words: re.Match[str]) -> str:
    if (whole := _value(words["whole"])) is None:
        return words[0]
    places = "".join(str(_value(word)) for word in (words["places"] or "").split())
    return f"{whole}.{places}" if places else str(whole)


def _fraction(words: re.Match[str]) -> str:
    part, rest = words["part"].lower(), words.string[words.end() :]
    whole, top = _value(words["whole"] or "zero"), _value(words["top"] or "one")
    is_ordinal = (top != 1 and not words["plural"]) or (not words["top"] and part != "half")
    # "One fifth grader" is a child, and "three quarters" may be coins.
    is_plain = words["whole"] or words["gap"] == "-" or rest.startswith(" of ") or (not rest and part != "quarter")
    if is_ordinal or not is_plain or None in (whole, top):
        return words[0]
    return f"{whole or ''} {top}/{DENOMINATORS[part]}".lstrip()


def _value(words: str) -> int | None:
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
