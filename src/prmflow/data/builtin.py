"""Word problems with known worked steps, for a run that has no data.

A problem is a story about one quantity: an opening, one to three events that change it, and a question.
"""

import random
from dataclasses import dataclass

from prmflow.core.problem import Problem
from prmflow.data import stories

EVENT_COUNTS = (1, 1, 1, 1, 2, 2, 2, 3)


@dataclass(frozen=True)
class Beat:
    """One sentence of the story, the step that works it out, and the quantity after it."""

    sentence: str
    step: str | None
    total: int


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
    beats = [_opening(rng, with_arithmetic=events == 1)]
    for _ in range(events):
        beats.append(_event(rng, beats[-1].total, used=[beat.sentence for beat in beats]))
    question, total = rng.choice(stories.QUESTIONS), beats[-1].total
    groups = [size for size in range(2, 10) if total % size == 0 and size < total]
    if groups and events < max(EVENT_COUNTS) and rng.random() < 0.15:
        size = rng.choice(groups)
        sentence, question, step = rng.choice(stories.DIVISIONS)
        beats.append(_beat(sentence, step, total, size, total // size))

    steps = [beat.step.format(**words) for beat in beats if beat.step]
    text = " ".join([*(beat.sentence for beat in beats), question]).format(**words)
    return Problem(text, str(beats[-1].total), {"steps": [*steps, f"The answer is {beats[-1].total}."]})


def _opening(rng: random.Random, with_arithmetic: bool) -> Beat:
    if not with_arithmetic:
        total = rng.randint(10, 40)
        return _beat(rng.choice(stories.PLAIN_OPENINGS), None, total, 0, total)
    if rng.random() < 0.5:
        a, b = rng.randint(2, 9), rng.randint(3, 9)
        return _beat(rng.choice(stories.PRODUCT_OPENINGS), stories.PRODUCT_STEP, a, b, a * b)
    a, b = rng.randint(3, 20), rng.randint(2, 12)
    return _beat(rng.choice(stories.SUM_OPENINGS), stories.SUM_STEP, a, b, a + b)


def _event(rng: random.Random, total: int, used: list[str]) -> Beat:
    while True:
        kind = rng.random()
        if kind < 0.5 and total > 4:
            b = rng.randint(2, min(total - 2, 12))
            beat = _beat(rng.choice(stories.LOSSES), stories.LOSS_STEP, total, b, total - b)
        elif kind < 0.9 or total > 30:
            b = rng.randint(2, 12)
            beat = _beat(rng.choice(stories.GAINS), stories.GAIN_STEP, total, b, total + b)
        else:
            beat = _beat(rng.choice(stories.DOUBLINGS), stories.DOUBLING_STEP, total, 2, total * 2)
        if beat.sentence not in used:
            return beat


def _beat(sentence: str, step: str | None, a: int, b: int, total: int) -> Beat:
    def fill(template: str) -> str:
        return template.replace("{a}", str(a)).replace("{b}", str(b)).replace("{total}", str(total))

    return Beat(fill(sentence), step and fill(step), total)
