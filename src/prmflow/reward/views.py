"""What the model sees of a step. The four views are those of Ma et al. (2024)."""

import re

from prmflow.core.steps import CALCULATOR_NOTE, EXPRESSION, THOUGHT

OPERAND = r"[($]*+-?(?:\d++(?:,\d{3})*+(?:\.\d+)?+[a-z]?\b|\b[b-z]\b)[%)]*+"
UNIT = r"(?: [a-z]{2,}+){0,2}"
OPERATOR = r" ?(?:[-+*/^=<>\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}]|x(?= ))=? ?"
ARITHMETIC = rf"(?<![\w.,($]){OPERAND}(?:{UNIT}{OPERATOR}{OPERAND})+"
MATH = re.compile(
    "|".join(
        [
            r"\$\$[^$]+\$\$",
            r"\\\[.{1,2000}?\\\]",
            r"\\\(.{1,2000}?\\\)",
            # A dollar sign opens a formula only if another closes it: "$5 and $6" are prices.
            r"\$(?!\s)[^$\n]+(?<![\s(=])\$(?!\d)",
            r"\\boxed\{[^\n]*\}",
            r"(?:(?i:the answer is)|####)[^\n]*",
            f"(?P<arithmetic>{ARITHMETIC})",
        ]
    ),
    re.DOTALL,
)
TWO_ROLES = re.compile(rf"\s*{THOUGHT}(?P<thought>[^\n]*)(?:\n{EXPRESSION}(?P<expression>.*))?\s*", re.DOTALL)


def thought_and_expression(step: str) -> tuple[str, str]:
    """A step that was sampled in two parts has them marked. From any other, the math is extracted."""
    if marked := TWO_ROLES.fullmatch(step):
        return marked["thought"].strip(), (marked["expression"] or "").strip()
    step = CALCULATOR_NOTE.sub("", step)
    expressions = [
        re.sub(r" [a-z]{2,}", "", match[0]) if match["arithmetic"] else match[0] for match in MATH.finditer(step)
    ]
    return " ".join(MATH.sub("...", step).split()), "; ".join(expressions)


def shown(step: str, view: str) -> tuple[str, str | None]:
    """The line that is scored, and a line that the model sees only after the score."""
    if view == "full":
        return step, None
    thought, expression = thought_and_expression(step)
    return (thought, expression) if view == "next_thought" else (expression, None)
