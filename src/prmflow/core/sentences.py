"""Cutting text into sentences, which are the same whether they stand on one line or on many."""

import math
import re

from prmflow.core.steps import cut, split_into_spans

MAX_WORDS = 50
"""A longer sentence is cut between words, or leaving out the full stops would hide an error."""
MAX_FORMULA = 400
"""In characters. An opening mark that is not closed within these begins no formula."""

_BREAK = re.compile(
    rf"""
    (?P<unbroken>
        \\\[(?s:.{{,{MAX_FORMULA}}}?)\\\] | \$\$(?s:.{{,{MAX_FORMULA}}}?)\$\$
      | \b(?:Mrs?|Ms|Dr|St|vs|e\.g|i\.e|[ap]\.m)\.
      | (?m:^)[ \t]*+\d{{1,2}}\.(?=[ \t])   # The number of an item in a list.
      | :\s++                               # A colon leads on to what follows, also on the next line.
    )
    | (?:[.?]|(?<![\d)])!)["')*]*+(?=[ \t]++[\w$(\\*"\#])   # After a number, `!` is a factorial.
    | [\N{{IDEOGRAPHIC FULL STOP}}\N{{FULLWIDTH QUESTION MARK}}\N{{FULLWIDTH EXCLAMATION MARK}}](?!\n)
    | \n(?:[ \t]*+\n)*+
    """,
    re.VERBOSE,
)


def split_sentences(text: str) -> list[str]:
    """A line's end ends a sentence too. They join to the text, less any spaces at its end."""
    text, sentences = text.rstrip(" \t"), []
    for sentence in cut(text, [match.end() for match in _BREAK.finditer(text) if not match["unbroken"]]):
        words = len(sentence.split())
        if words <= MAX_WORDS:
            sentences.append(sentence)
        else:
            sentences += split_into_spans(sentence, math.ceil(words / math.ceil(words / MAX_WORDS)))
    return sentences


def is_overlong(step: str) -> bool:
    return len(step.split()) > MAX_WORDS
