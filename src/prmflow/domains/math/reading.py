"""A worked solution that stands in an answer's place."""

import re

from prmflow.data.rows import UnusableRowError
from prmflow.domains import Domain
from prmflow.domains.math.domain import MathDomain
from prmflow.domains.math.grading.notation import tidy
from prmflow.domains.math.grading.quantities import quantity, stated_quantity

OF_SOLUTIONS = re.compile(r"solution|rationale|explanation|reasoning|working")
WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}")
CALCULATION = re.compile(
    r"\d\W{0,3}(?:[-+*/x\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}]|\\[a-z]+)\W{0,3}\d[\d.,]*\W{0,2}= ?\W?\d"
)
SENTENCE_END = re.compile(r"\n|[.!?] +[A-Z]")
FEW_WORDS = 3


def final_answer(text: str, column: str, domain: Domain) -> str | None:
    """None if `text` is an answer as it stands."""
    if stated := domain.extract(text):
        return stated
    is_working = isinstance(domain, MathDomain) and _is_working(text, column)
    if is_working and "\n" in text and quantity(tidy(last_line := text.rpartition("\n")[2].strip())):
        return last_line
    is_long = column in ("solution", "output") and len(text.split()) > FEW_WORDS
    if is_working or is_long or "\\boxed" in text or "####" in text:
        raise UnusableRowError("a solution that states no final answer")
    return None


def _is_working(text: str, column: str) -> bool:
    if len(text.split()) <= FEW_WORDS or stated_quantity(tidy(text.replace("\n", ". "))):
        return False
    words, has_parts = len(WORD.findall(text)), SENTENCE_END.search(text) is not None
    if CALCULATION.search(text):
        return has_parts or words > FEW_WORDS
    if OF_SOLUTIONS.search(column):
        return words > FEW_WORDS
    return has_parts and words > 3 * FEW_WORDS and re.search(r"\d", text) is not None
