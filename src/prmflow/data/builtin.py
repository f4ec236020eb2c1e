"""Word problems with known worked steps, for a run that has no data.

A generated problem is a story about one quantity: an opening, one to three events that change it, and a question.
Those share a few wordings, so a model also gets some that a language model wrote out one by one.
"""

import random
import re
from dataclasses import dataclass
from importlib.resources import files

from prmflow.core.problem import Problem
from prmflow.data import stories

EVENT_COUNTS = (1, 1, 1, 1, 2, 2, 2, 3)


@dataclass(frozen=True)
class Event:
    """One sentence of the story, the step that works it out, and the quantity after it."""

    sentence: str
    step: str | None
    total: int


def written_problems() -> list[Problem]:
    """Each line of the file has a question and its steps, of which the last holds the answer."""
    rows = (line.split(" | ") for line in (files("prmflow.data") / "word_problems.txt").read_text("utf-8").splitlines())
    return [Problem(question, re.findall(r"\d+", steps[-1])[-1], {"steps": steps}) for question, *steps in rows]


def builtin_problems(count: int) -> list[Problem]:
    """Each problem has a seed of its own, so a larger count keeps the problems of a smaller one."""
    problems: dict[str, Problem] = {}
    seed = 0
    while len(problems) < count:
        problem = _problem(random.Random(seed))
        problems.setdefault(problem.question, problem)
        seed += 1
    return list(problems.values())


def _problem(rng: random.Random) -> Problem:
    (name, pronoun), (friend, _) = rng.sample(stories.PEOPLE, 2)
    item, box, boxes, place = rng.choice(stories.THINGS)
    words = {"name": name, "friend": friend, "he": pronoun, "He": pronoun.title()}
    words |= {"item": item, "box": box, "boxes": boxes, "place": place}

    events = rng.choice(EVENT_COUNTS)
    # A single event needs an opening with arithmetic in it, or the problem would have one step.
    story = [_opening(rng, with_arithmetic=events == 1)]
    for _ in range(events):
        story.append(_next_event(rng, story[-1].total, used=[event.sentence for event in story]))
    question, total = rng.choice(stories.QUESTIONS), story[-1].total
    groups = [size for size in range(2, 10) if total % size == 0 and size < total]
    if groups and events < max(EVENT_COUNTS) and rng.random() < 0.15:
        size = rng.choice(groups)
        sentence, question, step = rng.choice(stories.DIVISIONS)
        story.append(_filled(sentence, step, total, size, total // size))

    steps = [event.step.format(**words) for event in story if event.step]
    text = " ".join([*(event.sentence for event in story), question]).format(**words)
    return Problem(text, str(story[-1].total), {"steps": [*steps, f"The answer is {story[-1].total}."]})


def _opening(rng: random.Random, with_arithmetic: bool) -> Event:
    if not with_arithmetic:
        total = rng.randint(10, 40)
        return _filled(rng.choice(stories.PLAIN_OPENINGS), None, total, 0, total)
    if rng.random() < 0.5:
        a, b = rng.randint(2, 9), rng.randint(3, 9)
        return _filled(rng.choice(stories.PRODUCT_OPENINGS), stories.PRODUCT_STEP, a, b, a * b)
    a, b = rng.randint(3, 20), rng.randint(2, 12)
    return _filled(rng.choice(stories.SUM_OPENINGS), stories.SUM_STEP, a, b, a + b)


def _next_event(rng: random.Random, total: int, used: list[str]) -> Event:
    while True:
        kind = rng.random()
        if kind < 0.5 and total > 4:
            b = rng.randint(2, min(total - 2, 12))
            event = _filled(rng.choice(stories.LOSSES), stories.LOSS_STEP, total, b, total - b)
        elif kind < 0.9 or total > 30:
            b = rng.randint(2, 12)
            event = _filled(rng.choice(stories.GAINS), stories.GAIN_STEP, total, b, total + b)
        else:
            event = _filled(rng.choice(stories.DOUBLINGS), stories.DOUBLING_STEP, total, 2, total * 2)
        if event.sentence not in used:
            return event


def _filled(sentence: str, step: str | None, a: int, b: int, total: int) -> Event:
    def fill(template: str) -> str:
        return template.replace("{a}", str(a)).replace("{b}", str(b)).replace("{total}", str(total))

    return Event(fill(sentence), step and fill(step), total)
