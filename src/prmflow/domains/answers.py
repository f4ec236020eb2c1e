"""Finding the final answer in a solution. One that states no answer has none: no stray number stands in."""

import re
from collections import deque

BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{|\s+([^\s${]+))")
# Boxes with only this between them give one answer of several values.
BETWEEN_BOXES = re.compile(
    r"(?:[\s$,;]|\\[()\[\], ]|\\q?quad|\\text\{[\sandor,]*\}|\b(?:and|or)\b|\b[a-z](?:_\w)? ?=)*"
)
MARKER = re.compile(
    r"""\#\#\#\#(?![ \t]*(?:\d+\.[ ]\**)?[A-Za-z]{3}|\#)(?<!\#{5})  # GSM8K's mark, but not a Markdown heading
      | ^[ \t]*A:(?![^\n]*\n[ \t]*B:)                     # and not the first of a list of choices
      | (?i:^[\#*]{1,4}[ ]?(?:final[ ])?answer\**[ ]*$ | <answer>)
      | (?i:(?<!if[ ]the[ ])(?<!whether[ ]the[ ])\b(?:answer|correct[ ](?:option|choice))
            (?:(?:[ ](?:to|for)[ ](?:the|this)[ ]\w+)?[ ](?:is|(?:would|must|will|should)[ ]be)\b\**[ ]?:?
              | \**[ ]?[:=]))""",
    re.MULTILINE | re.VERBOSE,
)
BEFORE_ANSWER = re.compile(r"(?:[*\s]|\$\$|\\\[|(?:therefore|thus|then|simply|exactly|indeed)\b,?)*")
ANSWER_END = re.compile(
    r"(?<!\b(?i:mr|dr|rs|sq))(?<!\b[A-Z]\.[A-Z])\.\**(?:\s|$|<)|\$\$|\\\]|</?[|a-z_]+>|\n|$"
    r"|[,;]? \(?(?:because|since|which|as shown|i\.e)\b|, (?:so|as|not|who|it|or (?:about|approximately|roughly))\b"
)
REMARK = re.compile(
    r"(?i)(?:not|(?:in)?correct|right$|wrong|reasonable|consistent|verified|valid|as follows|below)\b(?! [a-z]+$)"
)
RETRACTION = re.compile(r"(?i)\b(?:wait|actually|wrong|mistake|incorrect|correction)\b")
BOLD_NUMBER = re.compile(r"\*\*([^*]*\d[^*]*)\*\*")
PLAIN_NUMBER = re.compile(r"\$?-?\d[\d,./]*\$?")
LONGEST_ANSWER, MOST_MARKERS = 10_000, 20


def extract_answer(text: str) -> str | None:
    """The last box, or else what follows the last marker such as "The answer is"."""
    boxes = [box for box in BOX.finditer(text) if not text.startswith("}", box.end()) or box[1]]
    if not boxes:
        return _marked(text, text.rstrip().rfind("\n") + 1) or _marked(text)  # It is nearly always on the last line.
    answer, end = _content(text, boxes[-1])
    if answer is None:
        return None
    # A solution may take its box back. Other words after a box mostly repeat it.
    later = _marked(text[end:])
    if later and (RETRACTION.search(text, end) or all(map(PLAIN_NUMBER.fullmatch, (later, answer)))):
        return later
    values = [answer]
    for box, following in zip(boxes[-2::-1], boxes[::-1], strict=False):
        value, end = _content(text[: following.start()], box)
        between = text[end : following.start()]
        is_new_line = "\n" in between and not re.search("and|or|,", between)
        if value is None or is_new_line or not BETWEEN_BOXES.fullmatch(between):
            break
        values.insert(0, value)
    return ", ".join(dict.fromkeys(values))


def has_balanced_braces(answer: str) -> bool:
    return _closing_brace(answer + " }", 0) == len(answer) + 1


def _marked(text: str, start: int = 0) -> str | None:
    for marker in reversed(deque(MARKER.finditer(text, start), MOST_MARKERS)):
        rest = text[marker.end() : marker.end() + LONGEST_ANSWER]
        rest = rest[next(BEFORE_ANSWER.finditer(rest)).end() :]
        answer = rest[: next(ANSWER_END.finditer(rest)).start()]
        if _is_power(answer):
            answer = answer.replace("**", "^")
        elif answer[:1].isalpha() and len(stressed := BOLD_NUMBER.findall(answer)) == 1:
            [answer] = stressed
        answer = answer.replace("**", "")
        if (answer := answer.strip("*`\"' \t\r")) and not REMARK.match(answer):
            return answer
    return None


def _is_power(text: str) -> bool:
    return re.match(r"[^*\n]*[\w)]\*\*[\d(]", text) is not None


def _content(text: str, box: re.Match[str]) -> tuple[str | None, int]:
    """With where the box ends."""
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
