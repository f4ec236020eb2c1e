"""Finding a solution's final answer, and one form for the many ways to write it in LaTeX, Unicode or plain text.

A solution that states no final answer has none, and its last number is not taken for one.
"""

import re
import unicodedata
from collections import deque
from functools import lru_cache
from itertools import islice

EMOJI = "[\u2600-\u27bf\u2b50\ufe0f\U0001f300-\U0001faff]"

BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+([^\s${]+))")
# Boxes with only this between them give one answer of several values.
BETWEEN_BOXES = re.compile(
    r"(?:[\s$,;]|\\[()\[\], ]|\\q?quad|\\text\{[\sandor,]*\}|\b(?:and|or)\b|\b[a-z](?:_\w)? ?=)*"
)
# So do boxes in two clauses side by side, unless the second is worked out from the first.
NEXT_CLAUSE = re.compile(r"[^\d\n.:;]{0,30}?(?:\b(?:and|while|whereas|or else|as well as)\b|;)[^\n.:]{0,80}")
# "The other" needs no conjunction, and may start a sentence.
THE_OTHER = re.compile(
    r"(?i)[^\d\n.:;]{0,30}[.,\n][\s*-]{0,9}(?:and |but |while |with )?"
    r"(?:the other(?! way| method| approach)|another(?= one| root))(?: \w+){0,2} (?:is|being|equals)\b[^.,]{0,30}"
)
INFERENCE = re.compile(
    r"(?i)\b(?:so|then|thus|hence|therefore|consequently|finally|now|total|sum|product|difference|together|altogether"
    r"|answer|result|final|this|that|which|we|after|by|since|because|if|not|instead|wait|actually|wrong)\b"
    r"|\bbut\b(?! the other)|(?<!the )\b(?!being)\w+ing\b"
)
DECORATION = rf"(?:[ \t\#*_>]|{EMOJI}|\\(?:textbf|text|section\*?)\{{){{0,12}}"
HEADING = (
    rf"^{DECORATION}(?:(?:step[ ])?\d+[:.)]?{DECORATION}(?:[-\u2013\u2014][ ])?)?"
    r"(?:the[ ])?(?:(?:final[ ])?answer|final[ ]result:?)"
    rf"(?:[ \t*_}}.]|{EMOJI})*$"
)
FIELD_NAME = r"""(?i:["'](?:final[_ ]?)?answer["']\s*:)"""
FIELD = re.compile(
    FIELD_NAME
    + r"""\s*(?:(["'])(?P<text>(?:\\.|(?!\1)[^\\\n])*)\1|\[(?P<list>[^\[\]\n]*)\]|(?P<number>[-\d][^,}\n]*))"""
)
MARKER = re.compile(
    rf"(?i:{HEADING}) | (?P<field>{FIELD_NAME}) | \#\#\#\#(?![ ]?{EMOJI}+[ *]*[A-Za-z]{{3}})"
    r"""(?![ \t]*(?:\d+\.[ ]\**)?[A-Za-z]{3}|\#)(?<!\#{5})  # GSM8K's mark, but not a Markdown heading
      | ^[ \t]*A:(?![^\n]*\n[ \t]*B:)                     # and not the first of a list of choices
      | (?i:<answer>)
      | (?i:(?<!if[ ]the[ ])(?<!whether[ ]the[ ])\b(?:answer|correct[ ](?:option|choice))
            (?:(?:[ ](?:to|for)[ ](?:the|this)[ ]\w+)?[ ](?:is|(?:would|must|will|should)[ ]be)\b\**[ ]?:?
              | \**[ ]?[:=]))""",
    re.MULTILINE | re.VERBOSE,
)
BEFORE_ANSWER = re.compile(
    rf"\}}?(?:\n(?:>|\#+) |\n[-=]{{3,}}\n|[*\s]|{EMOJI}|\$\$|\\\[|(?:therefore|thus|then|simply|exactly|indeed)\b,?)*"
)
ANSWER_END = re.compile(
    r"(?<!\b(?i:mr|dr|rs|sq))(?<!\b[A-Z]\.[A-Z])\.\**(?:\s|$|<|\"\s*[,}])|\$\$|\\\]|</?[|a-z_]+>|\n|$"
    r"|[,;]? \(?(?:because|since|(?<!\b(?:at|in|by|of|on|to) )(?<!\bfor )which|as shown|i\.e)\b"
    r"|, (?:so|as|not|who|it|or (?:about|approximately|roughly))\b"
)
NOT_AN_ANSWER = re.compile(
    r"(?i)(?:not|(?:in)?correct|right$|wrong|reasonable|consistent|verified|valid|as follows|below)\b(?! [a-z]+$)"
)
RETRACTION = re.compile(r"(?i)\b(?:wait|actually|wrong|mistake|incorrect|correction)\b")
BOLD_NUMBER = re.compile(r"\*\*([^*]*\d[^*]*)\*\*")
PLAIN_NUMBER = re.compile(r"\$?-?\d[\d,./]*\$?")
NEXT_QUESTION = re.compile(
    r"\n[ \t#*]*(?:(?:Q|Question|Problem|Exercise)(?: ?\d+)?\**(?::|[ \t]*\n)|Q\. |\[Question\]|(?:User|Human):)"
    r"|\. (?:Q|Question): |<\|(?:endoftext|end_of_text|im_end|eot_id)\|>"
)
MAX_ANSWER_LENGTH, MAX_MARKERS = 10_000, 20


def extract_answer(text: str) -> str | None:
    """A model that has answered may go on to invent a question and answer that too, which does not count."""
    for number, question in enumerate(islice(NEXT_QUESTION.finditer("\n" + text), MAX_MARKERS)):
        before = text[: max(question.start() - 1, 0)]
        # A solution may also ask itself questions, and answer each after `A:`.
        if answer := _last_answer(re.sub(r"(?m)^[ \t*]*(?:A|Answer)\**:", "", before) if number else before):
            return answer
    return _last_answer(text)


def _last_answer(text: str) -> str | None:
    """The last box, or else what follows the last marker such as "The answer is"."""
    boxes = [box for box in BOX.finditer(text) if not text.startswith("}", box.end()) or box[1]]
    if not boxes:
        last_line = text.rstrip().rfind("\n") + 1  # The answer is nearly always there, so it is tried first.
        return _after_marker(text, last_line) or _after_marker(text)
    answer, end = _box_content(text, boxes[-1])
    if answer is None:
        return None
    # A solution may retract its boxed answer. Other words after a box mostly repeat it.
    later = _after_marker(text[end:])
    if later and (RETRACTION.search(text, end) or all(map(PLAIN_NUMBER.fullmatch, (later, answer)))):
        return later
    values, rest = [answer], text[end:]
    for box, following in zip(boxes[-2::-1], boxes[::-1], strict=False):
        value, end = _box_content(text[: following.start()], box)
        between = text[end : following.start()]
        # "A is 1, B is 2 and C is 3" has one "and" for all.
        if value is None or not _joins_boxes(between.replace(",", " and", 1) if len(values) > 1 else between):
            break
        values.insert(0, value)
    return with_option(", ".join(dict.fromkeys(values)), rest)


def _joins_boxes(between: str) -> bool:
    if BETWEEN_BOXES.fullmatch(between):
        return "\n" not in between or re.search("and|or|,", between) is not None
    return bool(NEXT_CLAUSE.fullmatch(between) or THE_OTHER.fullmatch(between)) and not INFERENCE.search(between)


def _after_marker(text: str, start: int = 0) -> str | None:
    markers = list(reversed(deque(MARKER.finditer(text, start), MAX_MARKERS)))
    if text.rstrip("` \n").endswith(('"}', '"\n}')):  # A JSON object's answer field beats text in its other fields.
        markers.sort(key=lambda marker: not marker["field"])
    for marker in markers:
        if marker["field"]:
            if answer := _field_value(text[marker.start() : marker.end() + MAX_ANSWER_LENGTH]):
                return answer
            continue
        rest = text[marker.end() : marker.end() + MAX_ANSWER_LENGTH]
        rest = rest[next(BEFORE_ANSWER.finditer(rest)).end() :]
        end = next(ANSWER_END.finditer(rest)).start()
        answer = rest[:end]
        if _is_power(answer):
            answer = answer.replace("**", "^")
        elif answer[:1].isalpha() and len(bold := BOLD_NUMBER.findall(answer)) == 1:
            [answer] = bold
        answer = answer.replace("**", "")
        if (answer := answer.strip("*`\"' \t\r")) and not NOT_AN_ANSWER.match(answer):
            return with_option(answer, rest[end:])
    return None


def _field_value(text: str) -> str:
    """No JSON parser would do: models seldom double LaTeX's backslashes, and may quote as Python does."""
    if (field := FIELD.match(text)) is None:
        return ""
    value = field["text"] or field["number"] or (field["list"] or "").replace('"', "")
    return re.sub(r"""\\([\\"'])""", r"\1", value).strip()


def _is_power(text: str) -> bool:
    return re.match(r"[^*\n]*[\w)]\*\*[\d(]", text) is not None


def _box_content(text: str, box: re.Match[str]) -> tuple[str | None, int]:
    """What a box holds, and the index at which it ends."""
    if box[1]:
        return box[1].rstrip(".,"), box.end()
    end = _closing_brace(text, box.end())
    return (None, len(text)) if end is None else (text[box.end() : end].strip() or None, end + 1)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def has_balanced_braces(answer: str) -> bool:
    return _closing_brace(answer + " }", 0) == len(answer) + 1


OPTION_AFTER_VALUE = re.compile(
    r"(?:[\s$*.,;:(\N{EM DASH}\N{EN DASH}-]|\\[)\]]){0,12}"
    r"(?i:(?:(?:which|that|this|it|so|i\.e\.),? )?(?:(?:is|corresponds to|corresponding to|matches|matching) )?"
    r"(?:(?:answer )?(?:option|choice) |(?<=is )answer |(?<=is )(?=\**\()))"
    r"[*(]{0,3}([A-J])\b(?![*)]{0,3},? (?:is|was|or|and|would)\b)"
)
OPTION_IN_ANSWER = re.compile(r"(?P<value>.*\S) \((?i:option |choice )?\(?(?P<letter>[A-J])\)?\)")


def with_option(answer: str, rest: str) -> str:
    """Adds the option's letter to `answer`, if `rest`, the text after it, names one."""
    named = OPTION_AFTER_VALUE.match(rest)
    return f"{answer} (option {named[1]})" if named and not re.search(rf"\b{named[1]}\b", answer) else answer


def named_option(answer: str) -> str | None:
    named = OPTION_IN_ANSWER.fullmatch(answer)
    return named["letter"] if named and not re.search(r"\b[A-J]\b|\b(?:or|not)\b", named["value"]) else None


def without_option(answer: str) -> str:
    return re.sub(r" \(option [A-J]\)$", "", answer)


SYMBOLS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{NON-BREAKING HYPHEN}", "-")
    | dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}", r"\times ")
    | {"\N{DIVISION SIGN}": "/", "±": r"\pm ", "π": r"\pi ", "∞": r"\infty ", "≥": r"\geq ", "≤": r"\leq "}
    | {"≠": r"\neq ", "∈": r"\in ", "\N{UNION}": r"\cup ", "√": r"\sqrt ", "\N{MASCULINE ORDINAL INDICATOR}": "°"}
    | {"∛": r"\sqrt[3] ", "∜": r"\sqrt[4] ", "∀": r"\forall ", "∃": r"\exists "}
)
SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹⁻]+")
VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
REPEATING = re.compile(r"(?<!\d)(\d{0,20})\.(\d{0,20})\\(?:overline|bar)\{(\d{1,20})\}")
GROUP = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\(?:[dtcs]|nice)frac", r"\\frac"),
        (r"\\(?:text)?color\{\w+\}\s*(?:\{([^{}]*)\})?|" + EMOJI, r"\1"),
        (r"\\langle", "("),
        (r"\\rangle", ")"),
        (r"(?<=\d) ?x ?(?=10\^)", r"\\times "),
        (r"\^(-\d+)", r"^{\1}"),
        (r"\{,\}|,\\!\s*", ","),
        (r"\\(?:displaystyle|left|right|[bB]igg?[lr]?|rm|bf)(?![a-zA-Z])", ""),
        # An upright e or i is no unit.
        (r"\\math(?:rm(?!\{\s*[ghklmsA-Z])|it|bf)\{\s*([a-zA-Z])\s*\}", r"{\1}"),
        *[(rf"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boxed|underline)\s*{GROUP}", r" \1 ")] * 2,
        (r"\\%|(?i:\bper ?cent\b)", "%"),
        (r"\^\s*\{?\s*\\circ\s*\}?|\\degree|°", " degrees "),
        (r"\\q?quad|~|(?<!\\)\\ ", " "),
        # Decoration: currency, math delimiters and spacing. A row break (\\) is kept.
        (r"(\\\\)|\(\\?[$€£]\)|\\?[$€£¥₹¢]|\b(?:USD|EUR|GBP|Rs)\b\.?|\\[()\[\]!,;:]", r"\1"),
        (r"\+/-|^\s*\+-", r"\\pm "),
        (r"(?<![\\a-zA-Z])(sqrt|pi)(?![a-zA-Z])", r"\\\1"),
        (r"(?<![\\a-zA-Z])cbrt(?![a-zA-Z])", r"\\sqrt[3]"),
        (r"(\\sqrt(?:\[\w+\])?)\s*\(([^()]*)\)", r"\1{\2}"),
        (r"\\sqrt +(\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
        (rf"(\\sqrt\[\w+\])\s*(-?\d+(?:\.\d+)?|[a-zA-Z]|\\pi|\\frac{GROUP}{GROUP})", r"\1{\2}"),
        (r"\\frac\s*(\d)", r"\\frac{\1}"),
        (r"(\\frac\{\d+\})\s*([\da-z])", r"\1{\2}"),
        (r"^\s*\{?\s*(-?\w+)\s*\\over\s*(\w+)\s*\}?\s*$", r"\\frac{\1}{\2}"),
        (r"^\s*(?:\\approx|≈|=)|^\s*\{([^{}]*)\}\s*$", r"\1"),
        (r"^\s*\\\{\s*[a-z]\s*(?:\\mid|\||:)(.*)\\\}\s*$", r"\1"),  # Set-builder notation.
        (r"\s+", " "),
    ]
]
SEPARATOR = re.compile(r"\\.|[(\[{]|[)\]}]|[,;]? \b(?:and|or)\b |[,;]")
OPENING, CLOSING = ("(", "[", "{", r"\{"), (")", "]", "}", r"\}")


@lru_cache(maxsize=4096)
def normalize(answer: str) -> str:
    answer = SUPERSCRIPT.sub(lambda power: f"^{{{unicodedata.normalize('NFKC', power[0])}}}", answer)
    answer = VULGAR_FRACTION.sub(_as_latex_fraction, answer)
    answer = REPEATING.sub(_as_fraction, answer)
    answer = unicodedata.normalize("NFKC", answer.translate(SYMBOLS)).translate(SYMBOLS)
    for pattern, replacement in REWRITES:
        answer = pattern.sub(replacement, answer)
    return answer.strip().removesuffix(".").strip()


def _as_latex_fraction(fraction: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", fraction[0]).split("\N{FRACTION SLASH}")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, fixed, period = decimal.groups()
    top = int(f"{whole}{fixed}{period}") - int(f"0{whole}{fixed}")
    return rf"\frac{{{top}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


def listed_values(answer: str) -> list[str]:
    """The unordered values in a normalised answer: `2, 3`, `8 and 27`, `x = 1 or x = 2`, `\\pm 3`, or a set."""
    parts, depth, start = [], 0, 0
    is_set = answer.startswith(r"\{") and answer.endswith(r"\}") and answer.count(r"\{") == 1
    if is_set and not re.search(r"[|:]|\\mid", answer):
        answer = answer[2:-2]
    for mark in SEPARATOR.finditer(answer):
        if mark[0] in OPENING:
            depth += 1
        if mark[0] in CLOSING:
            depth -= 1
        elif depth == 0 and not mark[0].startswith("\\"):
            parts.append(answer[start : mark.start()])
            start = mark.end()
    parts = [part.strip() for part in (*parts, answer[start:]) if part.strip()]
    return [each for part in parts for each in _both_signs(part)]


def _both_signs(value: str) -> list[str]:
    if value.count(r"\pm") != 1 or r"\pmatrix" in value or r"\pmod" in value:
        return [value]
    return [re.sub(r"(^|= ?)\+ ?", r"\1", value.replace(r"\pm", sign)) for sign in "+-"]
